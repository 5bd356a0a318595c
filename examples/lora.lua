-- The shortest use of neap.lora: a change of one rank to each matrix of a model's blocks.
local neap = require "neap"

local lora = { merge = neap.lora.merge }

---@param model Module
---@param rank integer
function lora.attach(model, rank)
  neap.lora.attach(model, { rank = rank, targets = { "qkv", "out", "up", "down" } })
end

return lora
