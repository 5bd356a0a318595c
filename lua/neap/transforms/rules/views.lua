-- Batching rules for views, and for ops with a gradient of the user's.
local Batch = require "neap.transforms.batch"
local check = require "neap.base.check"
local core = require "neap.core"
local levels = require "neap.base.levels"

local ops = core.ops

---@type table<string, BatchRule>
local rules = {}

for name in ("view reshape"):gmatch "%S+" do
  rules[name] = function(b, x) return ops[name](b:all(x), b:shape(b.results[1].shape)) end
end

function rules.expand(b, x)
  local shape = b.results[1].shape
  return ops.expand(b:aligned(x, #shape), b:shape(shape))
end

function rules.permute(b, x, dims)
  for i, dim in ipairs(dims) do
    dims[i] = dim + 1
  end
  return ops.permute(b:all(x), 1, unpack(dims))
end

function rules.transpose(b, x, first, second) return ops.transpose(b:all(x), first + 1, second + 1) end

for name in ("select narrow split"):gmatch "%S+" do
  rules[name] = function(b, x, dim, ...) return ops[name](b:all(x), dim + 1, ...) end
end

-- The examples are vectors that follow each other in memory; see ops/in_place.lua.
function rules.restride(b, x, layout)
  local ndim = (#layout - 1) / 2
  table.insert(layout, 2 + ndim, #x)
  table.insert(layout, 2, b.size)
  return ops.restride(ops.view(b:all(x), b.size * #x), layout)
end

---The gradient of all the examples of `x`, from that of one, which may be broadcast.
---@param level Level
---@param grad Tensor
---@param x Tensor
---@return Tensor
local function for_examples(level, grad, x)
  grad = levels.examples(level, check.argument("backward", "a gradient", "tensor", grad))
  while grad.ndim > x.ndim + 1 do
    grad = grad:sum(2)
  end
  return grad
end

---Runs a rule that was written for one example, long after the vmap.
---@param level Level
---@param rule function
---@param is_batched boolean[] for each argument
---@param g Tensor
---@param out Tensor
---@param saved (Tensor|nil)[]
---@return Tensor? ...
local function backward(level, rule, is_batched, g, out, saved)
  local arguments = {}
  for i, has in ipairs(is_batched) do
    arguments[i] = has and Batch.batched(level, saved[i]) or saved[i]
  end
  local grads = { rule(Batch.batched(level, g), Batch.batched(level, out), arguments) }
  for i = 1, #is_batched do
    grads[i] = grads[i] and saved[i] and for_examples(level, grads[i], arguments[i])
  end
  return unpack(grads, 1, #is_batched)
end

function rules.custom(b, result, arguments, rule)
  local level, is_batched, flows = b.vmap, {}, false
  for i, x in ipairs(arguments) do
    is_batched[i] = b:has(x)
    arguments[i] = is_batched[i] and b:all(x) or x
    flows = flows or x and arguments[i].requires_grad
  end
  if not flows then return b:all(result) end
  local function for_all(...)
    return levels.run(levels.again(level), backward, level, rule, is_batched, ...)
  end
  return ops.custom(b:all(result), arguments, core.closure(for_all))
end

return rules
