-- Buffers, and views of them: a traced tensor's memory and layout, with no values.
local dtype = require "neap.base.dtype"

local view = {}

---@class Buffer
---@field device string
---@field dtype string
---@field count integer of elements
---@field tensor Tensor? its memory, if that outlives a call
---@field is_misaligned boolean? that memory does not suit packs
---@field is_input boolean? each call brings its memory
---@field is_result boolean?
---@field is_gradient boolean? a leaf holds it after the call
---@field host Buffer? whose memory it takes over
---@field slot integer? see src/runtime/program.h
---@field place integer? bytes from the start of the slot

---@class View
---@field buffer Buffer
---@field offset integer in elements
---@field dtype string
---@field shape integer[]
---@field stride integer[]
---@field is_written boolean? of a step's input
---@field is_complex boolean? of a result or a gradient: this is its real view

---A path through a view, slowest dimension first, with neighbours merged where they can be.
---@alias Walk { size: integer, stride: integer }[]

---@param buffer Buffer
---@return boolean
function view.is_outer(buffer) return buffer.tensor ~= nil or buffer.is_input == true end

---Whether only the steps can see it.
---@param buffer Buffer
---@return boolean
function view.is_private(buffer)
  return not (view.is_outer(buffer) or buffer.is_result or buffer.is_gradient)
end

---@param shape integer[]
---@return integer[] strides
---@return integer count
function view.row_major(shape)
  local stride, count = {}, 1
  for d = #shape, 1, -1 do
    stride[d], count = count, count * shape[d]
  end
  return stride, count
end

---The strides of a dense tensor whose dimensions lie in this order.
---@param shape integer[]
---@param order integer[]
---@return integer[]
function view.in_order(shape, order)
  local stride, count = {}, 1
  for i = #order, 1, -1 do
    stride[order[i]], count = count, count * shape[order[i]]
  end
  return stride
end

---A contiguous view of `buffer`.
---@param buffer Buffer
---@param shape integer[]? all of it, flat, by default
---@param offset integer?
---@return View
function view.of(buffer, shape, offset)
  shape = shape or { buffer.count }
  local stride = view.row_major(shape)
  return {
    buffer = buffer,
    offset = offset or 0,
    dtype = buffer.dtype,
    shape = shape,
    stride = stride,
  }
end

---A contiguous view of a new buffer.
---@param device string
---@param kind string a dtype
---@param shape integer[]
---@return View
function view.new(device, kind, shape)
  local _, count = view.row_major(shape)
  return view.of({ device = device, dtype = kind, count = count }, shape)
end

---Each use of a view has its own table, so that a pass can change it.
---@param v View
---@return View
function view.copy(v)
  return {
    buffer = v.buffer,
    offset = v.offset,
    dtype = v.dtype,
    shape = v.shape,
    stride = v.stride,
  }
end

---Another shape, which starts where `v` does.
---@param v View
---@param shape integer[]
---@param stride integer[]? contiguous, by default
---@return View
function view.shaped(v, shape, stride)
  local other = view.copy(v)
  other.shape, other.stride = shape, stride or view.row_major(shape)
  return other
end

---@param v View
---@param dim integer
---@param first integer from 0
---@param size integer
---@return View
function view.narrow(v, dim, first, size)
  local part = view.copy(v)
  part.offset, part.shape = v.offset + first * v.stride[dim], { unpack(v.shape) }
  part.shape[dim] = size
  return part
end

---@param v View
---@return integer
function view.count(v)
  local count = 1
  for _, size in ipairs(v.shape) do
    count = count * size
  end
  return count
end

---The elements from its first to just past its last.
---@param v View
---@return integer
function view.span(v)
  local span = 1
  for d, size in ipairs(v.shape) do
    if size == 0 then return 0 end
    span = span + (size - 1) * v.stride[d]
  end
  return span
end

---The strides of `v`, broadcast to `shape`.
---@param v { shape: integer[], stride: integer[] }
---@param shape integer[]
---@return integer[]
function view.broadcast(v, shape)
  local stride, missing = {}, #shape - #v.shape
  for d = 1, #shape do
    stride[d] = d > missing and v.shape[d - missing] ~= 1 and v.stride[d - missing] or 0
  end
  return stride
end

---The dimensions, from the largest stride to the smallest.
---@param stride integer[]
---@return integer[]
function view.order(stride)
  local order = {}
  for d = 1, #stride do
    local at = d
    while at > 1 and stride[order[at - 1]] < stride[d] do
      order[at], at = order[at - 1], at - 1
    end
    order[at] = d
  end
  return order
end

---@param shape integer[]
---@param stride integer[]
---@param order integer[]? of the dimensions; as they come, by default
---@return Walk
function view.walk(shape, stride, order)
  local walk = {}
  for i = 1, #shape do
    local d, last = order and order[i] or i, walk[#walk]
    if last and last.stride == shape[d] * stride[d] then
      last.size, last.stride = last.size * shape[d], stride[d]
    elseif shape[d] ~= 1 then
      walk[#walk + 1] = { size = shape[d], stride = stride[d] }
    end
  end
  return walk
end

---@param walk Walk
---@return boolean
local function is_run(walk) return #walk == 0 or #walk == 1 and walk[1].stride == 1 end

---@param v View
---@return boolean
function view.is_contiguous(v)
  local below = 1
  for d = #v.shape, 1, -1 do
    if v.shape[d] ~= 1 and v.stride[d] ~= below then return false end
    below = below * v.shape[d]
  end
  return true
end

---Whether it is contiguous in some order of its dimensions.
---@param v View
---@return boolean
function view.is_dense(v)
  return view.is_contiguous(v) or is_run(view.walk(v.shape, v.stride, view.order(v.stride)))
end

---Whether it shows each element of its buffer once.
---@param v View
---@return boolean
function view.covers(v)
  return view.count(v) == v.buffer.count and v.dtype == v.buffer.dtype and view.is_dense(v)
end

---Whether two views have the same shape and strides.
---@param a View
---@param b View
---@return boolean
function view.are_alike(a, b)
  for d = 1, math.max(#a.shape, #b.shape) do
    if a.shape[d] ~= b.shape[d] or a.shape[d] ~= 1 and a.stride[d] ~= b.stride[d] then
      return false
    end
  end
  return true
end

---@param a View
---@param b View
---@return boolean
function view.are_same(a, b)
  return a.buffer == b.buffer
    and a.offset == b.offset
    and a.dtype == b.dtype
    and view.are_alike(a, b)
end

---Whether every part of a view keeps to one row, if its buffer has rows this long.
---@param v View
---@param width integer
---@return boolean
function view.keeps_to_rows(v, width)
  local last = v.offset % width
  for d, size in ipairs(v.shape) do
    if v.stride[d] % width ~= 0 then last = last + (size - 1) * v.stride[d] end
  end
  return last < width and v.dtype == v.buffer.dtype
end

---Where a view lies in every stretch of `period` elements, if it keeps to one part of them.
---@param v View
---@param period number
---@return number? first
---@return number? past
local function reach(v, period)
  local first = period == math.huge and v.offset or v.offset % period
  local past = first + 1
  for d, size in ipairs(v.shape) do
    if v.stride[d] < period or v.stride[d] % period ~= 0 then
      past = past + (size - 1) * v.stride[d]
    end
  end
  if past <= period then return first, past end
end

---False only if two views of one buffer surely share no element.
---@param a View
---@param b View
---@return boolean
function view.overlap(a, b)
  local a_size, b_size = dtype.size[a.dtype], dtype.size[b.dtype]
  for d = 0, a_size == b_size and #a.shape or 0 do
    local period = d == 0 and math.huge or math.max(a.stride[d], 1)
    local a_first, a_past = reach(a, period)
    local b_first, b_past = reach(b, period)
    if a_first and b_first then
      if a_past * a_size <= b_first * b_size or b_past * b_size <= a_first * a_size then
        return false
      end
    end
  end
  return true
end

---If the elements of the dense view `from` lay where those of `to` do, what `v` would be. It must
---show the same elements as `from`.
---@param v View
---@param from View
---@param to View
---@return View?
function view.moved(v, from, to)
  if v.offset ~= from.offset or view.count(v) ~= view.count(from) or not view.is_dense(v) then
    return
  end
  local walk, moved = view.walk(to.shape, to.stride, view.order(from.stride)), view.copy(to)
  moved.shape, moved.stride = v.shape, {}
  for d, size in ipairs(v.shape) do
    local below = 1
    moved.stride[d] = size == 1 and v.stride[d] or nil
    for i = #walk, 1, -1 do
      local above = below * walk[i].size
      if size > 1 and v.stride[d] % below == 0 and above % (v.stride[d] * size) == 0 then
        moved.stride[d] = v.stride[d] / below * walk[i].stride
      end
      below = above
    end
    if not moved.stride[d] then return end
  end
  return moved
end

return view
