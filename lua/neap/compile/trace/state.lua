-- The Lua state that a function reads and assigns while it is recorded. A place is a key of a holder:
-- a field of a table, an upvalue of a function, or an element of an FFI object.
--
-- What a place holds is pinned at first. Once it has been seen to change, a number becomes a symbol
-- that varies, a tensor becomes an input, and a table floats: any other that reads the same will do.
local check = require "neap.base.check"
local core = require "neap.core"
local modules = require "neap.base.modules"
local symbols = require "neap.compile.trace.symbols"
local tracing = require "neap.base.tracing"

local is_symbol, peek, pin = symbols.is_symbol, symbols.peek, symbols.pin

---What earlier recordings of a function found at a place.
---@class Past
---@field last any[]? the value, weakly held
---@field kind type?
---@field has_changed boolean?
---@field below table<any, Past>? the places in the table that floats there

---@class Holder
---@field object any a table, a function or an FFI object
---@field symbol Symbol? if it floats
---@field pasts table<any, Past>? nil if all that it holds is taken to change
---@field is_argument boolean?
---@field loads table<any, Symbol> by key
---@field cells table<any, { value: any, raw: any }> by key: what a twin sees, and what is there
---@field assignments table<any, Assignment>? the last for each key
---@field latest Assignment?
---@field moving Symbol[] the keys of assignments that another call may make elsewhere
---@field first_length Symbol?
---@field length Symbol|false|nil false after assignments that did more than append
---@field is_listed boolean? the recording depends on its keys
---@field has_metatable boolean? the recording depends on its metatable
---@field [function] Symbol see `depend`

---@class Assignment
---@field holder Holder
---@field key any
---@field value any
---@field id any what the key is in this call
---@field before any
---@field replaced table? the cell that was there
---@field is_append boolean?
---@field is_overwritten boolean?

---@class State
---@field graph Graph
---@field arguments table as `pack` makes, with the caller's `context`
---@field pasts table<any, table<any, Past>> by holder
---@field own table<any, "made"|"private"> what the function made, and the library's own tables
---@field holders table<any, Holder>
---@field origins table<Tensor, Symbol|true> the tensors that it read; a symbol for a traced one
---@field tensors table<Tensor, boolean> those that it uses as they are, and whether each was a leaf
---@field is_keyed table<table, boolean> whether an input has been a key of a table that it made
---@field assignments Assignment[]
---@field take_input fun(x: Tensor, symbol: Symbol, is_argument: boolean?): Tensor
---@field has_caught boolean? the function has caught an error that only a recording raises
---@field refusal string? why the function cannot be replayed
local State = {}
State.__index = State

local WEAK_KEYS, WEAK_VALUES = { __mode = "k" }, { __mode = "v" }
local LENGTH = {} -- a key for the past of a length

---For each type of holder, how to read a place and how to write one.
---@type table<string, fun(object: any, key: any): any>
State.readers = {
  table = rawget,
  ["function"] = function(fn, i) return (select(2, debug.getupvalue(fn, i))) end,
  cdata = function(object, key) return object[key] end,
}
State.writers = {
  table = rawset,
  ["function"] = debug.setupvalue,
  cdata = function(object, key, value) object[key] = value end,
}

local function has_type(value, name) return type(value) == name end
local function has_layout(value, layout) return core.layout(value) == layout end
local function length_of(t) return #t end
local function is_present(t, key) return rawget(t, key) ~= nil end

---@param object ffi.cdata*
---@param key any
---@param value number
---@return number what the element would hold
local function as_element(object, key, value)
  local before = object[key]
  object[key] = value
  value, object[key] = object[key], before
  return value
end

---@param t table
---@return integer
local function count_keys(t)
  local count = 0
  for _ in next, t do
    count = count + 1
  end
  return count
end

---@param arguments table as `pack` makes
---@param pasts table the function's, which this adds to
---@param take_input fun(x: Tensor, symbol: Symbol, is_argument: boolean?): Tensor gives a traced tensor
---@return State
function State.new(arguments, pasts, take_input)
  local self =
    { graph = symbols.graph(), arguments = arguments, pasts = pasts, take_input = take_input }
  self.own, self.holders, self.origins, self.tensors, self.assignments = {}, {}, {}, {}, {}
  self.is_keyed, self.own[tracing.current] = {}, "private"
  for name, module in pairs(package.loaded) do
    if name == "neap.core" or tostring(name):find "^neap%.base%." then
      self.own[module] = "private"
    end
  end
  pasts[State] = pasts[State] or {}
  local holder = setmetatable(self, State):holder(arguments)
  holder.symbol, holder.pasts, holder.is_argument = self.graph:add(arguments), pasts[State], true
  return self
end

---For a twin that other code has kept past its recording: it holds no place, and notes nothing.
State.IDLE = setmetatable({
  own = setmetatable(
    {},
    { __index = function() return "private" end, __newindex = function() end }
  ),
  graph = { apply = function(_, fn, ...) return fn(symbols.peek_all(...)) end },
  origins = {},
  holders = {},
  fix = function(_, value) return value end,
}, State)

State.IDLE.graph.decide = State.IDLE.graph.apply

---Stops the recording, as the function must run for real at each call.
---@param reason string
function State:refuse(reason)
  self.refusal = self.refusal or reason
  check.fail("compile", "%s", reason)
end

---@param object any
---@return Holder
function State:holder(object)
  if not self.holders[object] then
    self.pasts[object] = self.pasts[object] or setmetatable({}, WEAK_KEYS)
    self.holders[object] =
      { object = object, pasts = self.pasts[object], loads = {}, cells = {}, moving = {} }
  end
  return self.holders[object]
end

---The symbol for a traced tensor or a table that floats.
---@param value any
---@return Symbol?
function State:origin(value)
  local origin = self.origins[value] or self.holders[value] and self.holders[value].symbol
  return origin ~= true and origin or nil
end

---Notes that the function has reached this very object, and not one like it.
---@generic T
---@param value T
---@return T
function State:fix(value)
  if check.is_tensor(value) then
    self.origins[value] = self.origins[value] or true
    if self.tensors[value] == nil then
      self.tensors[value] = select(2, core.identity(value)) ~= 0
    end
  elseif type(value) == "table" and not self.own[value] then
    pin(self:holder(value).symbol)
  end
  return value
end

---@param holder Holder
---@param key any
---@param value any
---@return Past
local function remember(holder, key, value)
  local pasts = holder.pasts
  if not pasts then return { has_changed = true } end
  local past = pasts[key] or { last = setmetatable({}, WEAK_VALUES) }
  if past.kind == type(value) and not symbols.are_same(past.last[1], value) then
    past.has_changed = true
  end
  past.has_changed = past.has_changed or (tracing.varying[holder.object] or pasts)[key] == true
  pasts[key], past.kind, past.last[1] = past, type(value), value
  return past
end

---The traced tensor for a symbol whose value is a tensor.
---@param symbol Symbol
---@param is_argument boolean?
---@return Tensor
function State:input(symbol, is_argument)
  symbol.test, symbol.wanted = has_layout, core.layout(symbol.value)
  local traced = self.take_input(symbol.value, symbol, is_argument)
  self.origins[traced] = symbol
  return traced
end

---What a twin is to see for a value that it has read.
---@param holder Holder
---@param symbol Symbol
---@param past Past
---@return any
function State:admit(holder, symbol, past)
  local value, kind = symbol.value, type(symbol.value)
  symbol.past = past
  if kind == "number" then
    symbol.test, symbol.wanted, symbol.varies = has_type, kind, past.has_changed
    return symbol
  end
  if kind == "userdata" and core.layout(value) and (holder.symbol or past.has_changed) then
    if holder.is_argument or not core.leaf_number(value) then
      return self:input(symbol, holder.is_argument)
    end
  elseif kind == "table" and not self.own[value] and not modules.is_module(value) then
    local known = self.holders[value]
    if known and known.symbol and (holder.symbol or past.has_changed) then
      pin(self.graph:add(true, rawequal, symbol, known.symbol))
      return value
    elseif not known and (past.has_changed or holder.symbol and not getmetatable(value)) then
      local floating = self:holder(value)
      past.below = past.below or past.last and setmetatable({}, WEAK_KEYS)
      floating.symbol, floating.pasts, floating.is_argument = symbol, past.below, holder.is_argument
      symbol.test, symbol.wanted = has_type, kind
      return value
    end
  end
  return self:fix(pin(symbol))
end

---Whether the function made this key, so that no other call can have it.
---@param key any
---@return boolean
function State:is_new(key)
  return self.own[key] == "made" or check.is_tensor(key) and not self.origins[key]
end

---@param holder Holder
---@param kind type?
local function pin_moving(holder, kind)
  for _, key in ipairs(holder.moving) do
    if not kind or type(key.value) == kind then pin(key) end
  end
end

---Compares two tensors that the function read, as the ones that they stand for.
---@param compare fun(a: any, b: any): boolean
---@param a any
---@param b any
---@return boolean
function State:compare(compare, a, b)
  local first, second = self.origins[a], self.origins[b]
  if not (first and second) or first == true and second == true then return compare(a, b) end
  a, b = first == true and a or first, second == true and b or second
  return pin(self.graph:add(compare(peek(a), peek(b)), compare, a, b))
end

---The key under which a table of the function's own has this value. One tensor may be several inputs.
---@param t any
---@param key any
---@return any
function State:own_key(t, key)
  if self.own[t] ~= "made" or not self.origins[key] then return pin(key) end
  self.is_keyed[t] = self.is_keyed[t] or self.origins[key] ~= true
  for other in next, self.is_keyed[t] and rawget(t, key) == nil and t or {} do
    if self:compare(rawequal, key, other) then return other end
  end
  return key
end

---@param object table|function|ffi.cdata*
---@param key any
---@return any
function State:read(object, key)
  if self.own[object] then return State.readers[type(object)](object, self:own_key(object, key)) end
  local holder, reader = self:holder(object), State.readers[type(object)]
  if is_symbol(key) and holder.latest and holder.latest.key == key then
    return holder.cells[key.value].value
  end
  local chosen = symbols.varies(key) and key or self:origin(key)
  if chosen and holder.assignments then
    key, chosen = pin(chosen), nil
  elseif not chosen then
    key = pin(key)
  end
  local raw = reader(object, chosen and chosen.value or key)
  if key == nil or key ~= key then return raw end
  pin_moving(holder, type(key))
  local cell = holder.cells[chosen or key]
  if cell and not symbols.are_same(cell.raw, raw) then return raw end -- the library's own doing
  if cell then return cell.value end
  if self:is_new(key) then return raw end
  local symbol = self.graph:add(raw, reader, holder.symbol or object, chosen or key)
  local past = chosen and { has_changed = true } or remember(holder, key, raw)
  cell = { raw = raw, value = self:admit(holder, symbol, past) }
  holder.loads[chosen or key], holder.cells[chosen or key] = symbol, cell
  return cell.value
end

---Whether a table has this key, whatever its value.
---@param t table
---@param key any
---@return boolean
function State:has(t, key)
  if self.own[t] or type(key) ~= "string" or self:holder(t).cells[key] then
    return self:read(t, key) ~= nil
  end
  return pin(self.graph:add(is_present(t, key), is_present, self:holder(t).symbol or t, key))
end

---@param holder Holder
---@return Symbol
function State:first_length(holder)
  if not holder.first_length then
    local length = self.graph:add(#holder.object, length_of, holder.symbol or holder.object)
    length.past = remember(holder, LENGTH, length.value)
    holder.first_length, length.varies = length, length.past.has_changed
  end
  return holder.first_length
end

---@param t table
---@return integer|Symbol
function State:length(t)
  if self.own[t] then return #t end
  local holder = self:holder(t)
  if holder.length ~= false then return holder.length or self:first_length(holder) end
  pin(holder.first_length)
  self:depend(t, count_keys)
  pin_moving(holder)
  return #t
end

---@param a number
---@param b number
---@return number
function State.add(a, b) return a + b end

---@param object table|function|ffi.cdata*
---@param key any
---@param value any
function State:write(object, key, value)
  local meta = type(object) == "table" and debug.getmetatable(object)
  if self.own[object] or meta and rawget(meta, "__mode") and self:is_new(key) then
    State.writers[type(object)](object, self:own_key(object, key), value)
    return
  end
  local holder, kind = self:holder(object), type(object)
  if self:origin(key) then key = pin(self:origin(key)) end
  local id = peek(key)
  local new = { holder = holder, key = key, id = id, value = value, replaced = holder.cells[id] }
  new.before = State.readers[kind](object, id)
  if kind == "table" and type(id) == "number" then
    local length = holder.length ~= false and (holder.length or self:first_length(holder))
    new.is_append = length and value ~= nil and key == self.graph:apply(State.add, length, 1)
    holder.length = new.is_append and key
  end
  State.writers[kind](object, id, peek(value))
  holder.assignments = holder.assignments or {}
  if holder.assignments[key] then holder.assignments[key].is_overwritten = true end
  if is_symbol(key) then table.insert(holder.moving, key) end
  local raw = State.readers[kind](object, id)
  if kind == "cdata" then
    value = is_symbol(value) and self.graph:apply(as_element, object, key, value) or raw
  end
  holder.cells[id], holder.latest = { value = value, raw = raw }, new
  holder.assignments[key], self.assignments[#self.assignments + 1] = new, new
end

---Makes the recording depend on `fn(t)`, as it is before the function's own assignments.
---@param t table
---@param fn fun(t: table): any
function State:depend(t, fn)
  local holder = self:holder(t)
  holder[fn] = holder[fn] or self.graph:add(nil, fn, holder.symbol or t)
  holder[fn].is_pinned, holder[fn].subject = true, t
end

---`next`, after which the recording depends on all the keys.
---@param t table
---@param key any
---@return any key
---@return any value
function State:next(t, key)
  if self.own[t] then return next(t, pin(key)) end
  local holder = self:holder(t)
  if not holder.is_listed then
    holder.is_listed = true
    self:depend(t, count_keys)
    for each in next, t do
      self:read(t, self:fix(each))
    end
  end
  pin_moving(holder)
  key = next(t, pin(key))
  if key == nil then return nil end
  return key, self:read(t, key)
end

---@param t table
---@return table? metatable
function State:metatable(t)
  local meta = debug.getmetatable(t)
  if self.own[t] then return meta end
  local holder = self:holder(t)
  if not holder.has_metatable then
    holder.has_metatable = true
    self:fix(pin(self.graph:add(meta, debug.getmetatable, holder.symbol or t)))
  end
  return meta
end

---Takes back the assignments.
function State:undo()
  for i = #self.assignments, 1, -1 do
    local each = self.assignments[i]
    local object, id = each.holder.object, each.id
    State.writers[type(object)](object, id, each.before)
  end
  for _, each in ipairs(self.assignments) do -- whether the key was there counts towards the list
    local holder, id = each.holder, each.id
    if holder.is_listed and not holder.loads[id] and not self:is_new(id) then
      local load = self.graph:add(nil, rawget, holder.symbol or holder.object, id)
      load.test, load.wanted = has_type, type(State.readers.table(holder.object, id))
    end
  end
  for _, symbol in ipairs(self.graph) do
    if symbol.subject then symbol.value = symbol.fn(symbol.subject) end
  end
end

---Notes which pinned places the function changes itself, as the next call would find.
---@return boolean is_news so another recording may last longer
function State:foresee()
  local is_news = false
  for _, each in ipairs(self.assignments) do
    local load = each.is_append and each.holder.first_length or each.holder.loads[each.id]
    local after = each.is_append and each.key or each.value
    if load and load.is_pinned and not load.past.has_changed and not each.is_overwritten then
      local kind, value = type(load.value), peek(after)
      local can_vary = kind == "number" or kind == "table" or kind == "userdata"
      if can_vary and kind == type(value) and not symbols.are_same(load.value, value) then
        load.past.has_changed, is_news = true, true
      end
    end
  end
  return is_news
end

return State
