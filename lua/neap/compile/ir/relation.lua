-- How two accesses to one buffer line up, which decides whether their nodes can share a kernel.
local index = require "neap.compile.ir.index"
local view = require "neap.compile.ir.view"

local relation = {}

---Both accesses split into `rows` equal runs, and a run of one meets only the same run of the other.
---@class Relation
---@field rows integer
---@field unit integer the ends of the runs lie at multiples of this from each other; 0 if they are the same
---@field is_broadcast boolean? the earlier has one element in each run

---@param a Walk
---@param b Walk
---@param length integer of `b`, to compare
---@return boolean
local function are_equal(a, b, length)
  for d = 1, #a == length and length or 0 do
    if a[d].size ~= b[d].size or a[d].stride ~= b[d].stride then return false end
  end
  return #a == length
end

---@param access Access
---@return integer length of its contiguous runs
local function run_of(access)
  local last = access.walk[#access.walk]
  return last and last.stride == 1 and last.size or 1
end

---The walk from each run of `width` elements to the next.
---@param access Access
---@param width integer
---@return Walk
local function between_runs(access, width)
  local shape, stride = {}, {}
  for d, part in ipairs(access.walk) do
    local is_cut = d == #access.walk and width > 1
    shape[d], stride[d] = is_cut and part.size / width or part.size, is_cut and width or part.stride
  end
  return view.walk(shape, stride)
end

---@param a Access
---@param b Access
---@return Relation?
local function as_slices(a, b)
  local rows = math.max(a.count / run_of(a), b.count / run_of(b))
  local a_width, b_width = a.count / rows, b.count / rows
  if
    a_width % 1 ~= 0
    or b_width % 1 ~= 0
    or run_of(a) % a_width ~= 0
    or run_of(b) % b_width ~= 0
  then
    return
  end
  local walk, other = between_runs(a, a_width), between_runs(b, b_width)
  if not are_equal(walk, other, #other) then return end
  local shift, period = b.view.offset - a.view.offset, 0
  for _, part in ipairs(walk) do
    period = index.gcd(period, part.stride)
  end
  if #walk > 0 and math.max(a_width, shift + b_width) - math.min(0, shift) > period then return end
  return { rows = rows, unit = index.gcd(index.gcd(a_width, b_width), math.abs(shift)) }
end

---@param a Access the earlier
---@param b Access
---@param may_broadcast boolean?
---@return Relation? relation none if they must be in different kernels
function relation.between(a, b, may_broadcast)
  if not (a.is_direct and b.is_direct) then return end
  local is_level, last = a.view.offset == b.view.offset, b.walk[#b.walk]
  if is_level and are_equal(a.walk, b.walk, #b.walk) then return { rows = a.count, unit = 0 } end
  if
    may_broadcast
    and is_level
    and last
    and last.stride == 0
    and are_equal(a.walk, b.walk, #b.walk - 1)
  then
    return { rows = a.count, unit = 0, is_broadcast = true }
  end
  return as_slices(a, b)
end

---Which of a write's elements a read sees at `flat`, if any.
---@param r Relation
---@param write Access
---@param read Access
---@param flat Index
---@return Index?
---@return boolean straddles it sees the write at some points of `flat`, and not at others
function relation.source(r, write, read, flat)
  if r.unit == 0 then return index.div(flat, read.count / r.rows), false end
  local width, read_width = write.count / r.rows, read.count / r.rows
  local place = index.shift(index.mod(flat, read_width), read.view.offset - write.view.offset)
  if place.high < 0 or place.constant >= width then return nil, false end
  if place.constant < 0 or place.high >= width then return nil, true end
  return index.add(index.scale(index.div(flat, read_width), width), place), false
end

---The same for any read of a write that covers its buffer.
---@param write Access
---@param read Access
---@param flat Index
---@return Index
function relation.source_in_whole(write, read, flat)
  local place = index.along(read.walk, read.view.offset, flat)
  if #write.walk == 1 then return place end
  local sum, below = index.constant(0), 1
  for d = #write.walk, 1, -1 do
    local part = write.walk[d]
    sum = index.add(sum, index.scale(index.mod(index.div(place, part.stride), part.size), below))
    below = below * part.size
  end
  return sum
end

return relation
