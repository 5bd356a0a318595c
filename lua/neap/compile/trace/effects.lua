-- What a replay must do in Lua for the function: make its results, and repeat its assignments.
local State = require "neap.compile.trace.state"
local core = require "neap.core"
local modules = require "neap.base.modules"
local new_table = require "table.new"
local symbols = require "neap.compile.trace.symbols"

local is_symbol, peek = symbols.is_symbol, symbols.peek

---How to make a value: a scalar is itself, and the rest are symbols or one of these.
---@class Template
---@field made integer? its place among the tensors that the replay makes
---@field entries Template[]? of a new table: keys and values in turn
---@field length integer? of that table, which may have gaps
---@field meta Template?

---A number that stands alone, which the function adds 1 to and reads for nothing else. It counts runs of
---the Lua, as a `print` shows them. But if another recording reads it, it first gets what it is owed.
---@class Tally
---@field owed number
---@field left number? what the place held when it was last written
---@field is_read boolean?

---@class Effects
---@field results Template
---@field assignments { holder: Template, key: Template, value: Template, tally: Tally?, step: integer?, count: string? }[]
---@field scalars Scalar[]
---@field tallies Tally[] those that this recording keeps alive
---@field once { object: any, key: any, value: any, tally: Tally? }[]?
---@field omitted string? a count that the last replay left as it was
local Effects = {}
Effects.__index = Effects

---@type table<string, Tally>
local tallies = setmetatable({}, { __mode = "v" })

---@param object any
---@param key any
---@return string
local function place_name(object, key)
  if type(object) == "function" then return ("%p"):format(debug.upvalueid(object, key)) end
  return type(key) == "number" and ("%p %a"):format(object, key) or ("%p %p"):format(object, key)
end

local function itself(value) return value end

---@param state State
---@param add_tensor fun(x: Tensor, is_assigned: boolean): integer
---@return fun(value: any, is_assigned: boolean): any
local function templates(state, add_tensor)
  local known = {}
  local function template(value, is_assigned)
    local kind = type(value)
    if kind == "nil" or kind == "boolean" or kind == "number" or kind == "string" then
      return value
    end
    if known[value] then return known[value] end
    local made = is_symbol(value) and value or state:origin(value) --[[@as any]]
    if made then
      made.is_used = true
    elseif state:is_new(value) and core.layout(value) then
      made = { made = add_tensor(value, is_assigned) }
    elseif state.own[value] ~= "made" then
      made = state.graph:add(value, itself, value)
      made.is_used = true
    elseif kind ~= "table" or modules.is_module(value) then
      state:refuse(
        ("it makes a %s that outlasts the call"):format(kind == "table" and "module" or kind)
      )
    else
      made = { entries = {}, length = #value }
      known[value] = made
      for key, entry in next, value do
        table.insert(made.entries, template(key, is_assigned))
        table.insert(made.entries, template(entry, is_assigned))
      end
      made.meta = template(debug.getmetatable(value), is_assigned)
    end
    known[value] = made
    return made
  end
  return template
end

---The load that an assignment only counts on from: that of an upvalue, of the one entry of a plain
---table, or of the length of a list that gets `true`.
---@param each Assignment
---@return Symbol? load
---@return integer? step how often it adds 1
local function counted(each)
  local holder, value, object = each.holder, each.value, each.holder.object
  local is_table = type(object) == "table"
  if holder.symbol or is_table and getmetatable(object) then return end
  if each.is_append then return value == true and holder.first_length or nil end
  if is_table and next(object, (next(object))) ~= nil then return end
  local step = 0
  while is_symbol(value) and value.fn == State.add and value.operands[2] == 1 do
    value, step = value.operands[1], step + 1
  end
  if step > 0 and value == holder.loads[each.key] then return value, step end
end

---@param each Assignment
---@return string
local function described(each)
  local object = each.holder.object
  if each.is_append then return "the `true` that it appends to a list" end
  local name = type(object) == "function" and debug.getupvalue(object, each.key) or each.key
  return ("the 1 that it adds to " .. (type(name) == "string" and "'%s'" or "entry %s")):format(
    name
  )
end

---@param object any
---@param key any
---@return Tally
function Effects:tally(object, key)
  local name = place_name(object, key)
  local tally = tallies[name] or { owed = 0 }
  tallies[name], self.tallies[#self.tallies + 1] = tally, tally
  return tally
end

---Brings up to date each tally that the recording has read.
---@param state State
---@return boolean was_behind
function Effects:collect_debts(state)
  local was_behind = false
  for object, holder in pairs(state.holders) do
    for key, load in pairs(holder.loads) do
      local is_read = type(load.value) == "number" and (load.is_pinned or load.is_used)
      if is_read and (load.varies or tallies[place_name(object, key)]) then
        local tally = self:tally(object, key)
        if tally.owed ~= 0 and tally.left == load.value then
          State.writers[type(object)](object, key, load.value + tally.owed)
          was_behind = true
        end
        tally.owed, tally.is_read = 0, true
      end
    end
  end
  return was_behind
end

---@param state State
---@param results table as `pack` makes
---@param scalars Scalar[]
---@param add_tensor fun(x: Tensor, is_assigned: boolean): integer
---@return Effects
function Effects.new(state, results, scalars, add_tensor)
  local self =
    setmetatable({ assignments = {}, scalars = scalars, tallies = {}, once = {} }, Effects)
  local template = templates(state, add_tensor)
  local function repeated(each)
    local holder, key = template(each.holder.object, true), template(each.key, true)
    return { holder = holder, key = key, value = template(each.value, true) }
  end
  local lasting = {}
  for _, each in ipairs(state.assignments) do
    if not each.is_overwritten then
      lasting[#lasting + 1] = { each, not counted(each) and repeated(each) }
    end
  end
  state.own[results] = "made"
  self.results = template(results, false)
  for _, scalar in ipairs(scalars) do
    template(scalar.symbol, false)
  end
  state.graph:settle()
  for _, pair in ipairs(lasting) do
    local each, assignment = pair[1], pair[2]
    local load, step = counted(each)
    if load and (load.is_pinned or load.is_used) then
      assignment = repeated(each)
    elseif load then
      local object = each.holder.object
      local tally = step and self:tally(object, each.key) or nil
      assignment = { holder = template(object, true), key = tally and template(each.key, true) }
      assignment.tally, assignment.step, assignment.count = tally, step, described(each)
      table.insert(
        self.once,
        { object = object, key = each.id, value = peek(each.value), tally = tally }
      )
    end
    table.insert(self.assignments, assignment)
  end
  state.graph:settle()
  return self
end

---Fills the tensors that stand for numbers.
---@param values any[] from the guards
function Effects:prepare(values)
  for _, scalar in ipairs(self.scalars) do
    local value = is_symbol(scalar.symbol) and values[scalar.symbol.at] or scalar.symbol
    if not symbols.are_same(value, scalar.last) then core.in_place.copy(scalar.tensor, value) end
    scalar.last = value
  end
end

---@param template any
---@param values any[]
---@param tensors Tensor[]
---@param tables table<Template, table>
---@return any
local function make(template, values, tensors, tables)
  if type(template) ~= "table" then return template end
  if template.at then return values[template.at] end
  if template.made then return tensors[template.made] end
  if not tables[template] then
    local t, entries = new_table(template.length, 0), template.entries
    tables[template] = t
    for i = 1, #entries, 2 do
      t[make(entries[i], values, tensors, tables)] = make(entries[i + 1], values, tensors, tables)
    end
    setmetatable(t, make(template.meta, values, tensors, tables))
  end
  return tables[template]
end

---@param object any
---@param key any
---@param step integer
---@param tally Tally
local function count_on(object, key, step, tally)
  local now = State.readers[type(object)](object, key)
  if tally.is_read then return State.writers[type(object)](object, key, now + step) end
  tally.owed, tally.left = (tally.left == now and tally.owed or 0) + step, now
end

---@param values any[] from the guards
---@param tensors Tensor[] from the replay
---@return table results as `pack` makes
function Effects:apply(values, tensors)
  local tables, made, once = {}, {}, self.once
  local results = make(self.results, values, tensors, tables)
  for i, each in ipairs(self.assignments) do -- all are made before any takes another's place
    made[3 * i - 2] = make(each.holder, values, tensors, tables)
    made[3 * i - 1] = make(each.key, values, tensors, tables)
    made[3 * i] = make(each.value, values, tensors, tables)
  end
  for i, each in ipairs(self.assignments) do
    local object, key = made[3 * i - 2], made[3 * i - 1]
    if not each.count then
      State.writers[type(object)](object, key, made[3 * i])
    elseif not once then
      if each.tally then count_on(object, key, each.step, each.tally) end
      if not (each.tally and each.tally.is_read) then self.omitted = each.count end
    end
  end
  if once then self:finish_recording() end
  return results
end

---Makes the assignments that no replay repeats.
function Effects:finish_recording()
  for _, each in ipairs(self.once) do
    local before = State.readers[type(each.object)](each.object, each.key)
    State.writers[type(each.object)](each.object, each.key, each.value)
    if each.tally and each.tally.left == before then each.tally.left = each.value end
  end
  self.once = nil
end

return Effects
