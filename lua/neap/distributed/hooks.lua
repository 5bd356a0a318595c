-- Where `distributed.parallel` takes part in backward passes, optimizers' steps and checkpoints.
-- Until it is called in a job, all of these are empty.

---What an optimizer needs of the other ranks.
---@class Team
---@field check fun(weights: Tensor[]) raises unless the ranks share them all
---@field part fun(weight: Tensor, x: Tensor): Tensor the rows that this rank updates, of a tensor like `weight`
---@field whole fun(weight: Tensor, part: Tensor): Tensor a new tensor of every rank's part
---@field finish fun(updated: Tensor[]) follows each step

---@class neap.distributed.hooks
---@field backward? fun(y: Tensor, upstream: Tensor?, retain_graph: boolean, is_held: boolean?)
---@field agree? fun(text: string) raises unless every rank gives the same
---@field on_first? fun(what: string, fn: function, ...) calls it on the first rank, for them all
---@field teams table<Optimizer, Team>
return { teams = setmetatable({}, { __mode = "k" }) }
