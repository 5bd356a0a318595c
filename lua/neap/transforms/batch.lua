-- One call of a primitive that has batched operands, as its batching rule sees it.
local check = require "neap.base.check"
local core = require "neap.core"
local levels = require "neap.base.levels"

local ops = core.ops

---@class BatchedCall
---@field name string of the primitive
---@field kind "view"|"elementwise"|"other"
---@field compute string the dtype that it computes in
---@field results { dtype: string, shape: integer[], stride: integer[] }[] for one example
---@field into Tensor? where an op that works in place writes
---@field level integer
---@field vmap Level
---@field size integer how many examples
local Batch = {}
Batch.__index = Batch

---A view with dimension `from` at place `to`.
---@param x Tensor
---@param from integer
---@param to integer
---@return Tensor
function Batch.moved(x, from, to)
  local order = {}
  for d = 1, x.ndim do
    if d ~= from then order[#order + 1] = d end
  end
  table.insert(order, to, from)
  return ops.permute(x, order)
end

---A tensor that stands for each slice of `examples`. A gradient that is taken inside the vmap may go on
---through it: for the ith example, to the ith slice.
---@param level Level
---@param examples Tensor
---@return Tensor
function Batch.batched(level, examples)
  local x = core.batch(examples, level.id)
  if not examples.requires_grad then return x end
  return core.link(x, { examples }, function(g)
    local places, column = ops.ramp(1, 1, "int64", g.device, level.size), { level.size }
    for d = 1, g.ndim do
      column[d + 1] = 1
    end
    return ops.where(places:view(column):eq(core.batch(places, level.id)), g, 0)
  end)
end

---Whether `x` differs between these examples.
---@param x any
---@return boolean
function Batch:has(x) return core.level(x) == self.level end

---Every example of `x`, along a new first dimension. Any other value stays as it is.
---@generic T
---@param x T
---@return T
function Batch:all(x)
  if type(x) ~= "userdata" then return x end
  return levels.examples(self.vmap, x --[[@as Tensor]])
end

---The examples of a tensor that is to be written to.
---@param x Tensor
---@return Tensor
function Batch:destination(x)
  if self:has(x) then return core.examples(x) end
  return check.fail(
    self.name,
    "under vmap, values that differ between the examples cannot be written into a tensor that they "
      .. "share; work out of place, or make the tensor from a mapped one, as by zeros_like"
  )
end

---The shape of all the examples.
---@param shape integer[] of one
---@return integer[]
function Batch:shape(shape) return { self.size, unpack(shape) } end

---`x` as it must broadcast with all the examples of a tensor of `ndim` dimensions.
---@generic T
---@param x T
---@param ndim integer
---@return T
function Batch:aligned(x, ndim)
  if not self:has(x) then return x end
  local examples = core.examples(x)
  local shape = core.shape(examples)
  if #shape > ndim then return examples end
  for _ = #shape, ndim do
    table.insert(shape, 2, 1)
  end
  return ops.view(examples, shape)
end

---The examples of `x`, joined along its first dimension.
---@param x Tensor
---@return Tensor
function Batch:joined(x)
  local shape = x.shape
  shape[1] = shape[1] * self.size
  return ops.reshape(self:all(x), shape)
end

return Batch
