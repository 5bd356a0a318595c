-- Gives aligned rows to half-precision matrices that GEMMs make or read, as logits over 50257 tokens.
-- Tensor cores and packs both need rows that start at multiples of 16 bytes.
local dtype = require "neap.base.dtype"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local ALIGNMENT = 8 -- elements

---@class Padding
---@field is_carried table<Buffer, boolean>
---@field counts table<Buffer, integer> of those that have grown, before they did
---@field zeros table<Step, View[]> to fill just before a GEMM, whose sums they are part of
local Padding = {}
Padding.__index = Padding

---Whether a view is all of a buffer that the plan allocates, and could grow along its slowest dimension.
---@param v View
---@param dim integer
---@return boolean
function Padding:can_grow(v, dim)
  local buffer = v.buffer
  local is_ours = self.is_carried[buffer] or not (view.is_outer(buffer) or buffer.is_result)
  local count = self.counts[buffer] or buffer.count
  return is_ours
    and #v.shape <= 2
    and v.offset == 0
    and view.count(v) == count
    and v.shape[dim] * v.stride[dim] == count
end

---@param v View
---@param dim integer
---@param size integer
---@return View added
function Padding:grow(v, dim, size)
  local added = view.narrow(v, dim, v.shape[dim], size - v.shape[dim])
  self.counts[v.buffer] = self.counts[v.buffer] or v.buffer.count
  v.buffer.count, v.shape = math.max(v.buffer.count, size * v.stride[dim]), { unpack(v.shape) }
  v.shape[dim] = size
  return added
end

---@param s Step
---@return integer dim of b, that the GEMM sums over
local function summed_dim(s) return s.op == "linear" and 2 or 1 end

---@param use Use
---@param width integer
---@return boolean
function Padding:can_pad(use, width)
  local s, v = use.step, use.view
  if s.kernel ~= "matmul" then
    return s.kernel ~= "attention_backward" and step.takes_longer_rows(use, width)
  end
  local b, bias, has_rows =
    s.inputs[2], s.inputs[3], v.shape[#v.shape] == width and v.stride[#v.shape] == 1
  if #b.shape ~= 2 or not view.covers(v) or not view.keeps_to_rows(v, width) then return false end
  if use.writes then
    return has_rows and self:can_grow(b, 3 - summed_dim(s)) and (not bias or self:can_grow(bias, 1))
  end
  if v ~= s.inputs[1] then return false end
  if has_rows then return self:can_grow(b, summed_dim(s)) end
  return #v.shape == 2
    and v.shape[1] == width
    and v.stride[1] == 1
    and self:can_grow(s.outputs[1], 1)
end

---Has a GEMM work on whole padded rows. What it makes of the padding is never read.
---@param use Use
---@param width integer
---@param padded integer
function Padding:widen(use, width, padded)
  local s, v = use.step, use.view
  local dim = v.stride[#v.shape] == 1 and #v.shape or 1
  local added = view.narrow(v, dim, width, padded - width)
  v.shape = { unpack(v.shape) }
  v.shape[dim] = padded
  if use.writes then
    s.padding = padded - width
    self:grow(s.inputs[2], 3 - summed_dim(s), padded)
    if s.inputs[3] then self:grow(s.inputs[3], 1, padded) end
  elseif dim == 1 then
    self:grow(s.outputs[1], 1, padded)
  else
    self.zeros[s] = { added, self:grow(s.inputs[2], summed_dim(s), padded) }
  end
end

---@param buffer Buffer
---@param uses Use[]
---@param width integer
function Padding:pad(buffer, uses, width)
  local padded = math.ceil(width / ALIGNMENT) * ALIGNMENT
  buffer.count = buffer.count / width * padded
  for _, use in ipairs(uses) do
    step.lengthen_rows(use, width, padded)
    if use.step.kernel == "matmul" then self:widen(use, width, padded) end
  end
  self.counts[buffer] = 0 -- so that it never grows again
end

---Adds the steps that clear padding: one for all the GEMMs of a weight that does not change.
---@param steps Step[]
---@return Step[]
function Padding:with_zeros(steps)
  local result, cleared = {}, {}
  local function forget(v, _, writes)
    if writes then cleared[v.buffer] = nil end
  end
  for _, s in ipairs(steps) do
    for _, added in ipairs(self.zeros[s] or {}) do
      if not (cleared[added.buffer] and view.are_same(cleared[added.buffer], added)) then
        result[#result + 1] = step.elementwise("full", "float32", added, 0)
        result[#result].lines, cleared[added.buffer] = s.lines, added
      end
    end
    result[#result + 1] = s
    if next(cleared) then step.each_view(s, forget) end
  end
  return result
end

---@param steps Step[]
---@param casts Step[] whose outputs the plan allocates; see `defer.casts`
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, casts, target_of)
  local self = setmetatable({ is_carried = {}, counts = {}, zeros = {} }, Padding)
  local uses = step.uses_on_demand(steps)
  for _, cast in ipairs(casts) do
    self.is_carried[cast.outputs[1].buffer] = true
  end
  for _, s in ipairs(steps) do
    local is_on_gpu = s.kernel == "matmul" and (target_of(s) or {}).dialect
    for _, v in ipairs(is_on_gpu and { s.inputs[1], s.outputs[1] } or {}) do
      local width = v.stride[#v.shape] == 1 and v.shape[#v.shape] or v.stride[#v.shape]
      local fits = dtype.is_half[v.dtype]
        and width > ALIGNMENT
        and width % ALIGNMENT ~= 0
        and not self.counts[v.buffer]
      fits = fits
        and view.is_private(v.buffer)
        and v.buffer.count % width == 0
        and v.buffer.count >= 16 * width
      for _, use in ipairs(fits and uses[v.buffer] or {}) do
        fits = fits and target_of(use.step) ~= nil and self:can_pad(use, width)
      end
      if fits then self:pad(v.buffer, uses[v.buffer], width) end
    end
  end
  return self:with_zeros(steps)
end
