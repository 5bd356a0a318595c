-- How an optimizer works with its copies on other ranks.
local replicas = {}

---@class Replicas
---@field check fun(weights: Tensor[]) raises unless the ranks share them all
---@field part fun(weight: Tensor, x: Tensor): Tensor the rows that this rank updates, of a tensor like `weight`
---@field whole fun(weight: Tensor, part: Tensor): Tensor a new tensor of every rank's part
---@field finish fun(updated: Tensor[]) follows each step

---@type Replicas
replicas.ALONE = {
  check = function() end,
  part = function(_, x) return x end,
  whole = function(_, part) return part:clone() end,
  finish = function() end,
}

---@type table<Optimizer, Replicas>
local attached = setmetatable({}, { __mode = "k" })

---@param opt Optimizer
---@param ranks Replicas
function replicas.attach(opt, ranks) attached[opt] = ranks end

---@param opt Optimizer
---@return Replicas
function replicas.of(opt) return attached[opt] or replicas.ALONE end

return replicas
