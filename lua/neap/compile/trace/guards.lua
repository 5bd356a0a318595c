-- The check that a call would read what its recording did. It also finds the values of the symbols.
-- It holds what it compares weakly, so a recording keeps no replaced layer alive, and knows when it
-- can never fit again.
local core = require "neap.core"
local new_table = require "table.new"
local symbols = require "neap.compile.trace.symbols"

local are_same, is_symbol = symbols.are_same, symbols.is_symbol

---Pinned places of known tables, with one type of key and of value, so that the loop over them is
---compiled tight.
---@class GuardBatch
---@field holds fun(list: any[], count: integer): boolean
---@field list any[] the table, the key and the value of each
---@field count integer
---@field may_lack boolean its values are nil

---@class Guards
---@field batches GuardBatch[]
---@field program { fn: function, operands: integer[], at: integer, pinned: integer?, test: function?, wanted: any }[]
---@field values any[] the program's constants, with gaps for the arguments and its results
---@field size integer of `values`
---@field floating integer[] the places in `values` of tables that float
---@field fixed table<any, boolean> the other holders
---@field objects integer[] the places in `values` of constants that can be collected
---@field tensors Tensor[]
---@field tensor_count integer
---@field fingerprint string?
---@field anchors table<any, boolean> objects that no guarded place leads to
local Guards = {}
Guards.__index = Guards

local WEAK = { __mode = "v" }
local IS_SCALAR = { ["nil"] = true, boolean = true, number = true, string = true }

-- A table that has been collected is nil, which fails each of these.
local HOLDS = {}

function HOLDS.object(list, count)
  for i = 1, count, 3 do
    local t, key, value = list[i], list[i + 1], list[i + 2]
    if t == nil or value == nil or not rawequal(rawget(t, key), value) then return false end
  end
  return true
end

HOLDS["nil"] = function(list, count)
  for i = 1, count, 3 do
    local t, key = list[i], list[i + 1]
    if t == nil or key == nil or rawget(t, key) ~= nil then return false end
  end
  return true
end

function HOLDS.number(list, count)
  for i = 1, count, 3 do
    if list[i] == nil or not are_same(rawget(list[i], list[i + 1]), list[i + 2]) then
      return false
    end
  end
  return true
end

function HOLDS.metatable(list, count)
  for i = 1, count, 3 do
    local t, meta = list[i], list[i + 2]
    if t == nil or meta == nil or not rawequal(getmetatable(t) or false, meta) then return false end
  end
  return true
end

---@param symbol Symbol
---@param named table<string, GuardBatch>
---@return boolean was_added
function Guards:add_to_batch(symbol, named)
  local t, key, value = symbol.operands[1], symbol.operands[2], symbol.value
  local is_meta = symbol.fn == debug.getmetatable
  if not symbol.is_pinned or symbol.is_used or is_symbol(t) or is_symbol(key) then return false end
  if symbol.fn ~= rawget and not (is_meta and getmetatable(t) == value) then return false end
  if is_meta then
    key, value = false, value or false
  end
  local name = type(key) .. type(value) .. tostring(is_meta)
  if not named[name] then
    local holds = HOLDS[is_meta and "metatable" or type(value)] or HOLDS.object
    named[name] =
      { holds = holds, list = setmetatable({}, WEAK), count = 0, may_lack = value == nil }
    table.insert(self.batches, named[name])
  end
  local batch = named[name]
  local list, count = batch.list, batch.count
  list[count + 1], list[count + 2], list[count + 3], batch.count = t, key, value, count + 3
  return true
end

---@param value any
---@return integer its place in `values`
function Guards:add_value(value)
  self.size = self.size + 1
  self.values[self.size] = value
  if not IS_SCALAR[type(value)] then table.insert(self.objects, self.size) end
  return self.size
end

---@param symbol Symbol
function Guards:add_to_program(symbol)
  local operands = {}
  for k = 1, symbol.operands.n do
    local operand = symbol.operands[k]
    operands[k] = is_symbol(operand) and operand.at or self:add_value(operand)
  end
  symbol.at = self:add_value(nil)
  table.insert(self.program, {
    fn = symbol.fn,
    operands = operands,
    at = symbol.at,
    pinned = symbol.is_pinned and self:add_value(symbol.value),
    test = symbol.test,
    wanted = symbol.wanted,
  })
end

---Tables that float were all different, from each other and from the others that were read.
---@param state State
function Guards:add_tables(state)
  self.floating, self.fixed = {}, setmetatable({}, { __mode = "k" })
  for object, holder in pairs(state.holders) do
    local symbol = holder.symbol
    if not symbol then self.fixed[object] = true end
    if symbol and symbol.fn then table.insert(self.floating, symbol.at) end
  end
end

---@param state State after its assignments were undone. Its symbols lose all but their places.
---@return Guards
---@return any[] values as `check` would give for the recorded call
function Guards.new(state)
  local self =
    setmetatable({ batches = {}, program = {}, objects = {}, anchors = {}, size = 1 }, Guards)
  self.values, self.tensors, self.tensor_count = setmetatable({}, WEAK), setmetatable({}, WEAK), 0
  local graph, named, is_reached = state.graph, {}, {}
  graph:settle()
  graph[1].at = 1
  for _, symbol in ipairs(graph) do
    if symbol.is_pinned and not IS_SCALAR[type(symbol.value)] then
      is_reached[symbol.value] = true
    end
  end
  for _, symbol in ipairs(graph) do
    if symbol.fn and (symbol.is_pinned or symbol.is_used or symbol.test) then
      if not self:add_to_batch(symbol, named) then self:add_to_program(symbol) end
      for k = 1, symbol.operands.n do
        local operand = symbol.operands[k]
        if operand and not IS_SCALAR[type(operand)] and not is_symbol(operand) then
          self.anchors[operand] = not is_reached[operand] or nil
        end
      end
    end
  end
  self:add_tables(state)
  local is_settled = true
  for x, was_leaf in pairs(state.refusal and {} or state.tensors) do
    self.tensor_count = self.tensor_count + 1
    self.tensors[self.tensor_count], self.anchors[x] = x, not is_reached[x] or nil
    is_settled = is_settled and was_leaf == (select(2, core.identity(x)) ~= 0)
  end
  self.fingerprint = is_settled and core.fingerprint(self.tensors, self.tensor_count) or nil
  local values = {}
  for _, symbol in ipairs(graph) do
    if symbol.at then values[symbol.at] = symbol.value end
    if not IS_SCALAR[type(symbol.value)] then symbol.value = nil end
    symbol.operands, symbol.past, symbol.subject = nil, nil, nil
  end
  return self, values
end

---@param values any[]
---@param operands integer[]
---@param first integer
---@return any ...
local function operands_from(values, operands, first)
  if operands[first] then
    return values[operands[first]], operands_from(values, operands, first + 1)
  end
end

---@param values any[]
---@return boolean
function Guards:run_program(values)
  local program = self.program
  for i = 1, #program do
    local each = program[i]
    local operands = each.operands
    local value
    if #operands == 2 then
      value = each.fn(values[operands[1]], values[operands[2]])
    else
      value = each.fn(operands_from(values, operands, 1))
    end
    if each.test and not each.test(value, each.wanted) then return false end
    if each.pinned and not are_same(value, values[each.pinned]) then return false end
    values[each.at] = value
  end
  local seen = self.floating[2] and {}
  for _, at in ipairs(self.floating) do
    if self.fixed[values[at]] or seen and seen[values[at]] then return false end
    if seen then seen[values[at]] = true end
  end
  return true
end

---@param arguments table as `pack` makes
---@return any[]? values of the symbols, by their `at`, if the call fits
function Guards:check(arguments)
  local values, constants = new_table(self.size, 0), self.values
  for at = 2, self.size do
    values[at] = constants[at]
  end
  values[1] = arguments
  for _, at in ipairs(self.objects) do
    if values[at] == nil then return end
  end
  if not self:run_program(values) then return end
  for _, batch in ipairs(self.batches) do
    if not batch.holds(batch.list, batch.count) then return end
  end
  return core.fingerprint(self.tensors, self.tensor_count) == self.fingerprint and values or nil
end

---Whether something that it compares has been collected.
---@return boolean
function Guards:is_dead()
  for _, at in ipairs(self.objects) do
    if self.values[at] == nil then return true end
  end
  for _, batch in ipairs(self.batches) do
    for i = 1, batch.count do
      if batch.list[i] == nil and not (batch.may_lack and i % 3 == 0) then return true end
    end
  end
  return false
end

return Guards
