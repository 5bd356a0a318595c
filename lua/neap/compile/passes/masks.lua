-- Has attention's kernels compute a mask that elementwise ops make, so that it is never stored.
local fused = require "neap.ops.fused_attention"
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local lower = require "neap.compile.passes.lower"
local simplify = require "neap.compile.passes.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---Which input is the mask, by kernel.
local MASK_AT = { attention_squares = 1, attention = 5, attention_backward = 5 }
local AXES, QUERY, KEY, OTHER = { "batch", "head", "query", "key" }, 1, 2, 4 -- bits of `varies`
local MOST_VALUES = 96
local STORED_PER_QUERY_ELEMENT = 4

---A mask as code.
---@class Hole
---@field body Kernel over the axes batch, head, query and key. It stores the mask, to no memory.
---@field sizes table<string, integer> of those axes
---@field inputs View[] what it loads, which follow the step's own inputs, and then its store's
---@field inputs_before integer

---@class Inlining
---@field k Kernel
---@field at integer the place of the step that takes the mask
---@field uses table<Buffer, Use[]>
---@field target_of fun(s: Step): Target?
---@field known table<Buffer, table<string, Value>> by index
---@field has_inlined boolean?
local Inlining = {}
Inlining.__index = Inlining

---@param uses Use[] of a buffer
---@param first integer
---@param last integer
---@return boolean
local function is_unchanged(uses, first, last)
  for _, use in ipairs(uses) do
    if use.writes and use.at >= first and use.at <= last then return false end
  end
  return true
end

---The node that makes all of a buffer, if it could do so again where the mask is used.
---@param buffer Buffer
---@return Node?
function Inlining:maker(buffer)
  local uses = self.uses[buffer]
  if not simplify.is_written_once(uses) then return end
  local nodes = lower({ uses[1].step }, self.target_of)
  if #nodes > 1 or not nodes[1].work then return end
  for _, read in ipairs(nodes[1].reads) do
    if not (read.is_direct and is_unchanged(self.uses[read.view.buffer], uses[1].at, self.at)) then
      return
    end
  end
  return nodes[1]
end

---Which of a node's elements it writes at a place in its buffer.
---@param node Node
---@param place Index
---@return Index
local function element_at(node, place)
  local flat = index.constant(0)
  for _, part in ipairs(node.writes[1].walk) do
    flat =
      index.add(index.scale(flat, part.size), index.mod(index.div(place, part.stride), part.size))
  end
  return flat
end

---What varies along only one of queries and keys is small, and cheaper to load.
---@param buffer Buffer
---@param place Index
---@return Value
function Inlining:value(buffer, place)
  self.known[buffer] = self.known[buffer] or {}
  local k, known = self.k, self.known[buffer]
  if known[place.key] then return known[place.key] end
  local node = #k.values < MOST_VALUES and self:maker(buffer)
  local is_large = bit.band(place.varies, QUERY + KEY) == QUERY + KEY
  if node and (is_large or #node.reads == 0) then
    local flat, operands = element_at(node, place), {}
    k:constant(#k.values, "int64") -- counts towards the limit, which bounds the depth
    for i, read in ipairs(node.reads) do
      operands[i] = self:value(read.view.buffer, index.along(read.walk, read.view.offset, flat))
    end
    known[place.key], self.has_inlined =
      k:cast(node.make(k, flat, unpack(operands)), buffer.dtype), true
  end
  known[place.key] = known[place.key] or k:load(buffer, buffer.dtype, place)
  return known[place.key]
end

---@param mask View
---@return Index
local function place_in(mask)
  local place = index.constant(mask.offset)
  for d, name in ipairs(AXES) do
    local axis = index.axis(name, mask.shape[d], d == 3 and QUERY or d == 4 and KEY or OTHER)
    place = index.add(place, index.scale(axis, mask.stride[d]))
  end
  return place
end

---@param s Step
---@param k Kernel
---@param value Value
local function fill_hole(s, k, value)
  local nowhere = view.new(s.device, "float64", { 1 }).buffer
  k:store { buffer = nowhere, dtype = "float64", index = index.constant(0), value = value }
  local inputs = generated.step(k, { s }).inputs
  local operands = s.inputs --[[@as (View|false)[] ]]
  local squares = s.kernel == "attention_squares" and s.outputs[1] or s.inputs[7]
  local sizes =
    { batch = squares.shape[1], head = squares.shape[2], query = s.attrs[1], key = s.attrs[2] }
  s.hole = { body = k, sizes = sizes, inputs = inputs, inputs_before = #operands }
  operands[MASK_AT[s.kernel]] = false
  for _, v in ipairs(inputs) do
    operands[#operands + 1] = v.buffer ~= nowhere and v
  end
end

---Whether the step at `second` would make the same squares as that at `first`.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param first integer
---@param second integer
---@return boolean
local function repeats(steps, uses, first, second)
  local a, b = steps[first], steps[second]
  for i = 1, 2 do
    local x, y = a.inputs[i], b.inputs[i]
    local is_same = x and y and view.are_same(x, y) and is_unchanged(uses[x.buffer], first, second)
    if (x or y) and not is_same then return false end
  end
  return true
end

---Has the layers that share a mask and documents share their squares.
---@param steps Step[]
---@return Step[]
local function share_squares(steps)
  local uses, latest, gone = step.uses_on_demand(steps), {}, {}
  for at, s in ipairs(steps) do
    local key = s.kernel == "attention_squares" and table.concat(s.attrs, " ", 1, fused.MASKING)
    if key and latest[key] and repeats(steps, uses, latest[key], at) then
      step.move_uses(uses[s.outputs[1].buffer], steps[latest[key]].outputs[1].buffer)
      gone[s] = true
    elseif key then
      latest[key] = at
    end
  end
  return step.without(steps, gone)
end

---A small mask is read faster than every head can compute it. Memory stays linear in the length.
---@param s Step
---@param uses table<Buffer, Use[]>
---@param target Target
---@return number elements
local function largest_stored(s, uses, target)
  if target.largest_stored_mask == 0 then return 0 end
  local attention = s.kernel == "attention_squares" and uses[s.outputs[1].buffer][2].step or s
  local in_proportion = STORED_PER_QUERY_ELEMENT * view.count(attention.inputs[1])
  return math.max(target.largest_stored_mask, in_proportion)
end

---On a GPU, a stored mask becomes code too, which knows its dtype and strides.
---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  steps = share_squares(steps)
  local uses, has_inlined = step.uses_on_demand(steps), false
  for at, s in ipairs(steps) do
    local mask = MASK_AT[s.kernel] and s.inputs[MASK_AT[s.kernel]]
    local target = mask and target_of(s)
    if mask and target and mask.buffer.count > largest_stored(s, uses, target) then
      local self = { k = kernel.new(1, 1), at = at, uses = uses, target_of = target_of, known = {} }
      local value = setmetatable(self, Inlining):value(mask.buffer, place_in(mask))
      if self.has_inlined or target.dialect then fill_hole(s, self.k, value) end
      has_inlined = has_inlined or self.has_inlined
    end
  end
  return has_inlined and simplify.prune(steps) or steps
end
