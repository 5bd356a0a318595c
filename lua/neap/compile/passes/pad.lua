-- Gives aligned rows to half-precision matrices that GEMMs make or read, as logits over 50257 tokens.
-- Tensor cores and packs both need rows that start at multiples of 16 bytes.
local dtype = require "neap.base.dtype"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local ALIGNMENT = 8 -- elements
local TAKES_ANY_STRIDES = { sum = true, mean = true, max = true, min = true }

---Whether every part of a view keeps to one row, of rows this long.
---@param v View
---@param width integer
---@return boolean
local function keeps_to_rows(v, width)
  local last = v.offset % width
  for d, size in ipairs(v.shape) do
    if v.stride[d] % width ~= 0 then last = last + (size - 1) * v.stride[d] end
  end
  return last < width and v.dtype == v.buffer.dtype
end

---Whether a GEMM can make a few more columns, from whatever lies past the ends of its operands.
---@param s Step
---@param is_ours fun(buffer: Buffer): boolean
---@return boolean
local function can_widen(s, is_ours)
  local b, bias, across = s.inputs[2], s.inputs[3], s.op == "linear" and 2 or 1
  return #b.shape == 2 and b.stride[across] == 1 and is_ours(b.buffer) and (not bias or is_ours(bias.buffer))
end

---@param use Use
---@param width integer
---@param is_ours fun(buffer: Buffer): boolean
---@return boolean
local function can_pad(use, width, is_ours)
  local s, v = use.step, use.view
  if not keeps_to_rows(v, width) then return false end
  if s.kernel == "matmul" and use.writes then
    return view.covers(v) and v.shape[#v.shape] == width and can_widen(s, is_ours)
  end
  if s.kernel == "matmul" then return v == s.inputs[1] and (v.shape[#v.shape] == width or #v.shape == 2) end
  return s.kernel == "elementwise" and s.compute ~= "int64" or TAKES_ANY_STRIDES[s.op] and not use.writes
end

---@param v View
---@param dim integer
---@param size integer
local function lengthen(v, dim, size)
  v.shape = { unpack(v.shape) }
  v.buffer.spare, v.shape[dim] = math.max(v.buffer.spare or 0, ALIGNMENT * v.stride[dim]), size
end

---@param buffer Buffer
---@param uses Use[]
---@param width integer
local function pad(buffer, uses, width)
  local padded = math.ceil(width / ALIGNMENT) * ALIGNMENT
  buffer.count = buffer.count / width * padded
  for _, use in ipairs(uses) do
    local s, v = use.step, use.view
    v.offset, v.stride = math.floor(v.offset / width) * padded + v.offset % width, { unpack(v.stride) }
    for d, stride in ipairs(v.stride) do
      v.stride[d] = stride % width == 0 and stride / width * padded or stride
    end
    if s.kernel ~= "matmul" then
      s.origin = s.origin or s -- its own kernel may not take these strides
    elseif use.writes then
      v.shape = { unpack(v.shape) }
      v.shape[#v.shape] = padded
      lengthen(s.inputs[2], s.op == "linear" and 1 or 2, padded)
      if s.inputs[3] then lengthen(s.inputs[3], 1, padded) end
    end
  end
end

---@param steps Step[]
---@param casts Step[] whose outputs the plan allocates; see `defer.casts`
---@param target_of fun(s: Step): Target?
return function(steps, casts, target_of)
  local uses, is_carried = step.uses(steps), {}
  for _, cast in ipairs(casts) do
    is_carried[cast.outputs[1].buffer] = true
  end
  local function is_ours(buffer) return view.is_private(buffer) or is_carried[buffer] end
  for _, s in ipairs(steps) do
    local is_on_gpu = s.kernel == "matmul" and (target_of(s) or {}).capability
    for _, v in ipairs(is_on_gpu and { s.inputs[1], s.outputs[1] } or {}) do
      local width = v.stride[#v.shape] == 1 and v.shape[#v.shape] or v.stride[#v.shape]
      local fits = dtype.is_half[v.dtype] and width > ALIGNMENT and width % ALIGNMENT ~= 0
      fits = fits and view.is_private(v.buffer) and view.covers(v) and v.buffer.count % width == 0
      for _, use in ipairs(fits and v.buffer.count >= 16 * width and uses[v.buffer] or { false }) do
        fits = fits and use and target_of(use.step) and can_pad(use, width, is_ours)
      end
      if fits then pad(v.buffer, uses[v.buffer], width) end
    end
  end
end
