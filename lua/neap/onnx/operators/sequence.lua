-- Sequences, which are lists of tensors that never change, and optional values, which may be nil.
local common = require "neap.onnx.operators.common"
local core = require "neap.core"
local neap = require "neap.ops"

local op = common.op

---@param position integer
---@param count integer
---@param last integer the highest that it may be
---@return integer from 1
local function place(position, count, last)
  if position < -count or position > last then
    common.fail("there is no position %.0f in a sequence of %d", position, count)
  end
  return (position < 0 and position + count or position) + 1
end

op("SequenceEmpty", 11, "", { dtype = "dtype?" }, function() return {} end)

-- A tensor enters under a handle of its own, as its slot's is freed.
op("SequenceConstruct", 11, "first rest*", {}, function(_, ...)
  local list = { ... }
  for i, x in ipairs(list) do
    list[i] = core.share(x)
  end
  return list
end)

op("SequenceInsert", 11, "list x position:number?", {}, function(_, list, x, position)
  list = common.join(list)
  table.insert(list, place(position or #list, #list, #list), core.share(x))
  return list
end)

op("SequenceErase", 11, "list position:number?", {}, function(_, list, position)
  list = common.join(list)
  table.remove(list, place(position or -1, #list, #list - 1))
  return list
end)

op(
  "SequenceAt",
  11,
  "list position:number",
  {},
  function(_, list, position) return list[place(position, #list, #list - 1)] end
)

op(
  "SequenceLength",
  11,
  "list:length",
  {},
  function(_, length) return neap.tensor(length, { dtype = "int64" }) end
)

op("ConcatFromSequence", 11, "list", { axis = "number", new_axis = { 0, 1 } }, function(a, list)
  if #list == 0 then common.fail "the sequence is empty" end
  local dim = common.dim(a.axis, list[1].ndim + a.new_axis)
  return (a.new_axis == 1 and neap.stack or neap.cat)(list, dim)
end)

op("SplitToSequence", 11, "x split:numbers?", { axis = 0, keepdims = 1 }, function(a, x, split)
  local dim = common.dim(a.axis, x.ndim)
  if not split and a.keepdims == 0 then return x:unbind(dim) end
  return { x:split(split or 1, dim) }
end)

op("Optional", 15, "x?", { type = "type?" }, function(_, x) return x end)
op(
  "OptionalHasElement",
  15,
  "x:length?",
  {},
  function(_, length) return neap.tensor(length ~= nil) end
)
op(
  "OptionalGetElement",
  15,
  "x",
  {},
  function(_, x) return x or common.fail "the optional is empty" end
)
