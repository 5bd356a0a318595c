-- Follows a function as it is recorded: runs twins in place of it and of what it calls, with hooks that
-- give Lua's operators their meaning on symbols and tell a `State` what is read and assigned.
local State = require "neap.compile.trace.state"
local check = require "neap.base.check"
local new_table = require "table.new"
local symbols = require "neap.compile.trace.symbols"
local translate = require "neap.compile.trace.translate"
local util = require "jit.util"

local is_symbol, peek, pin = symbols.is_symbol, symbols.peek, symbols.pin

local follow = {}

follow.LIBRARY = debug.getinfo(1, "S").source:match "^(.*)compile.trace.follow%.lua$"

---How a function of the library runs, by its file or its folder. The rest are followed, like a user's.
---An op's own state is no input, so it is followed only to carry what its arguments bring.
local MANNERS = {
  ["ops/autograd.lua"] = "followed",
  ["ops/hooks.lua"] = "followed",
  ["base/hooks.lua"] = "followed",
  ["compile/cache.lua"] = "followed",
  ["compile/trace/formulas.lua"] = "followed",
  ["compile/init.lua"] = "op",
  base = "op",
  ops = "op",
  fft = "op",
  ["sparse/pattern.lua"] = "opaque",
  compile = "opaque",
  cuda = "opaque",
  distributed = "opaque",
  io = "opaque",
  tokenizer = "opaque",
  tools = "opaque",
}

---@type State
local state
---@type table<function, function> what runs for each function
local callees
---@type table<userdata, table> the cell for each upvalue
local cells
---@type table<function, function> what stands in for a builtin, or for an op that takes symbols
local models

local IGNORED = setmetatable({}, { __newindex = function() end })

local hooks = { unpack = unpack }

---@param ... any
---@return table
function hooks.pack(...) return { n = select("#", ...), ... } end

---@param ... any
---@return any ...
function hooks.results(...) return ... end

---Whether a tail call keeps its caller's frame, so that the launches of a layer or an op have its line.
---@param fn any
---@return boolean
function hooks.keeps_line(fn)
  if type(fn) ~= "function" then return true end
  local source = util.funcinfo(fn).source
  return source ~= nil and not state.own[fn] and source:sub(1, #follow.LIBRARY) == follow.LIBRARY
end

---@param value any
---@param name string? where it came from
---@return string
local function described(value, name)
  return (name and name .. " (a %s value)" or "a %s value"):format(type(peek(value)))
end

---@param value any
---@param event string
---@return any
local function metamethod(value, event)
  if type(value) ~= "table" or is_symbol(value) then
    local meta = debug.getmetatable(peek(value))
    return meta and rawget(meta, event)
  end
  local meta = state:metatable(value)
  return meta and state:read(meta, event)
end

---@param t table
---@param key any
---@return any key
---@return any value
function follow.next(t, key) return state:next(t, key) end

---A value as code that is not followed must see it, which is taken to read all of a plain table.
---@param value any
---@param copies table<table, table>?
---@return any
local function lowered(value, copies)
  if type(value) == "function" then return follow.callback(value) end
  if type(value) ~= "table" or is_symbol(value) then return pin(value) end
  if state.own[value] == "private" then return value end
  if state:metatable(value) then
    for key, each in next, state.own[value] and value or {} do
      rawset(value, key, pin(each))
    end
    return state:fix(value)
  end
  copies = copies or {}
  if copies[value] then return copies[value] end
  local copy, is_same = {}, true
  copies[value] = copy
  for key, each in follow.next, value do
    copy[key] = lowered(each, copies)
    is_same = is_same and symbols.are_same(copy[key], rawget(value, key))
  end
  return is_same and value or copy
end

---@param ... any
---@return any ...
function follow.lower(...)
  local list, count = { ... }, select("#", ...)
  for i = 1, count do
    list[i] = lowered(list[i])
  end
  return unpack(list, 1, count)
end

---Takes a plain table that the function has not read, and those within it, to hold no places.
---@param kind "made"|"private"
---@param t any
local function claim(kind, t)
  if type(t) ~= "table" or getmetatable(t) or state.own[t] or state.holders[t] then return end
  state.own[t] = kind
  for _, each in next, t do
    claim(kind, each)
  end
end

---Notes that these results of the library's are new.
---@param ... any
---@return any ...
function follow.adopt(...)
  for i = 1, select("#", ...) do
    claim("made", (select(i, ...)))
  end
  return ...
end

---A function that any code can call, and that is followed.
---@param twin function
---@return function
local function wrapped(twin)
  local function outer(...) return follow.lower(twin(follow.adopt(...))) end
  callees[outer], state.own[outer] = twin, "made"
  return outer
end

---@param fn function
---@return function
function follow.callback(fn) return state.own[fn] and fn or wrapped(hooks.callee(fn)) end

---Whether an op can run on this argument without being followed, and lose nothing.
---@param value any
---@param depth integer
---@return boolean
local function is_simple(value, depth)
  if is_symbol(value) then return not value.varies end
  if type(value) ~= "table" then return type(value) ~= "function" end
  if not state.own[value] or getmetatable(value) or depth > 8 then return false end
  for _, each in next, value do
    if not is_simple(each, depth + 1) then return false end
  end
  return true
end

---@param prototype Prototype
---@param captured table[]
---@param globals table
---@return function
local function translated(prototype, captured, globals)
  local twin = translate.twin(prototype, hooks, captured, globals)
  if not twin then state:refuse "it calls a function that is too long to follow" end
  return assert(twin)
end

---@param fn function
---@param manner string? nil for a user's
---@return function
local function twin_of(fn, manner)
  local prototype, own = translate.prototype(fn), {}
  for i = 1, #prototype.captures do
    local id = debug.upvalueid(fn, i)
    cells[id] = cells[id] or { owner = fn, index = i, manner = manner }
    own[i] = cells[id]
  end
  if not manner then pin(state.graph:add(getfenv(fn), getfenv, fn)) end
  return translated(prototype, own, state:fix(getfenv(fn)))
end

---The builtins that keep a position of their own, and why a call of an older one cannot be replayed.
local ITERATORS = {
  [util.funcinfo(coroutine.wrap(error)).ffid] = "it resumes a coroutine",
  [util.funcinfo((""):gmatch "").ffid] = "it steps through an older string",
  [util.funcinfo((io.stdin:lines())).addr] = "it reads a file",
}

---@param fn function
---@return function
local function callee_of(fn)
  local info = util.funcinfo(fn)
  local reason = ITERATORS[info.ffid or info.addr]
  if reason and not state.own[fn] then
    state:refuse(reason)
  elseif not info.bytecodes or info.linedefined < 0 then
    return function(...) return fn(follow.lower(...)) end
  elseif info.source:sub(1, #follow.LIBRARY) ~= follow.LIBRARY then
    return twin_of(fn)
  end
  local path = info.source:sub(#follow.LIBRARY + 1)
  local manner, twin = MANNERS[path] or MANNERS[path:match "^%w+"] or "followed", nil
  if manner == "followed" then return twin_of(fn, manner) end
  return function(...)
    for i = 1, manner == "op" and select("#", ...) or 0 do
      if not is_simple(select(i, ...), 0) then
        twin = twin or twin_of(fn, manner)
        return twin(...)
      end
    end
    return follow.adopt(fn(follow.lower(...)))
  end
end

---What a twin would call in place of `fn`, if that had no model.
---@param fn function
---@return function
function follow.plain(fn)
  callees[models[fn]] = callees[models[fn]] or callee_of(fn)
  return callees[models[fn]]
end

---What a twin calls in place of `fn`.
---@param fn any
---@param name string?
---@return function
function hooks.callee(fn, name)
  if type(fn) == "function" then
    if state == State.IDLE then return fn end
    callees[fn] = callees[fn] or models[fn] or callee_of(fn)
    return callees[fn]
  end
  if type(fn) == "cdata" and state ~= State.IDLE then state:refuse "it calls into the FFI" end
  local call = metamethod(fn, "__call")
  if not call then error("attempt to call " .. described(fn, name), 2) end
  return function(...) return hooks.callee(call)(fn, ...) end
end

---Whether it is a number or a boolean in an FFI object, which is then a place like any other.
---@param object any
---@param key any
---@return boolean
local function is_element(object, key)
  if type(object) ~= "cdata" then return false end
  local ok, value = pcall(State.readers.cdata, object, peek(key))
  if type(value) == "cdata" and state ~= State.IDLE then
    state:refuse "it uses a pointer, a struct or a 64-bit integer in an FFI object"
  end
  return ok and (type(value) == "number" or type(value) == "boolean")
end

---@param object any
---@param key any
---@param name string?
---@return any
function hooks.get(object, key, name)
  if is_symbol(object) and type(object.value) == "string" then object = "" end
  if type(key) == "string" and check.is_tensor(object) then return follow.adopt(object[key]) end
  local is_table = type(object) == "table" and not is_symbol(object)
  if is_table or is_element(object, key) then
    local value = state:read(object, is_table and key or pin(key))
    if value ~= nil then return value end
  end
  local index = metamethod(object, "__index")
  if type(index) == "function" then return (hooks.callee(index)(object, key)) end
  if index then return hooks.get(index, key) end
  if not is_table then error("attempt to index " .. described(object, name), 2) end
end

---@param object any
---@param key any
---@param value any
---@param name string?
function hooks.set(object, key, value, name)
  local is_table = type(object) == "table" and not is_symbol(object)
  if is_element(object, key) then return state:write(object, pin(key), value) end
  local assign = metamethod(object, "__newindex")
  if is_table and (not assign or state:has(object, key)) then
    local id = peek(key)
    if id == nil or id ~= id then error("table index is " .. (id and "NaN" or "nil"), 2) end
    if state.own[object] == "private" then value = pin(value) end
    return state:write(object, key, value)
  end
  if type(assign) == "function" then return hooks.callee(assign)(object, key, value) end
  if assign then return hooks.set(assign, key, value) end
  error("attempt to index " .. described(object, name), 2)
end

---The library never rebinds a table or a function that a recording has used.
---@param cell table
---@return any
function hooks.get_upvalue(cell)
  if not cell.owner then return cell[1] end
  local value = State.readers["function"](cell.owner, cell.index)
  local is_constant = cell.manner and (type(value) == "table" or type(value) == "function")
  if cell.manner == "op" then claim("private", value) end
  if cell.manner == "op" or is_constant and not cell.is_assigned then return state:fix(value) end
  return state:read(cell.owner, cell.index)
end

---@param cell table
---@param value any
function hooks.set_upvalue(cell, value)
  if not cell.owner then
    cell[1] = value
  elseif cell.manner == "op" then
    debug.setupvalue(
      cell.owner,
      cell.index,
      type(value) == "table" and lowered(value) or pin(value)
    )
  else
    cell.is_assigned = true
    state:write(cell.owner, cell.index, value)
  end
end

---@type table<string, fun(a: any, b: any): any>
local OPERATORS = {
  __add = State.add,
  __sub = function(a, b) return a - b end,
  __mul = function(a, b) return a * b end,
  __div = function(a, b) return a / b end,
  __mod = function(a, b) return a % b end,
  __pow = function(a, b) return a ^ b end,
  __unm = function(a) return -a end,
  __concat = function(a, b) return a .. b end,
  __lt = function(a, b) return a < b end,
  __le = function(a, b) return a <= b end,
  __eq = function(a, b) return a == b end,
}

---@param value any
---@return boolean
local function is_scalar(value)
  return type(peek(value)) == "number" or type(peek(value)) == "string"
end

---@param event string
---@param a any
---@param b any
---@return any
function hooks.operate(event, a, b)
  local operator = OPERATORS[event]
  if type(a) == "number" and type(b) == "number" then return operator(a, b) end
  if is_scalar(a) and is_scalar(b) and event ~= "__concat" then
    a = type(peek(a)) == "string" and tonumber(pin(a)) or a
    b = type(peek(b)) == "string" and tonumber(pin(b)) or b
  end
  local are_numbers = type(peek(a)) == "number" and type(peek(b)) == "number"
  if are_numbers or event == "__concat" and is_scalar(a) and is_scalar(b) then
    if is_symbol(a) or is_symbol(b) then return state.graph:apply(operator, a, b) end
    return operator(a, b)
  end
  local method = metamethod(a, event) or metamethod(b, event)
  if method then return (hooks.callee(method)(a, b)) end
  local culprit, verb = a, event == "__concat" and "concatenate" or "perform arithmetic on"
  if type(peek(a)) == "number" or event == "__concat" and is_scalar(a) then culprit = b end
  error(("attempt to %s %s"):format(verb, described(culprit)), 2)
end

---@param a any
---@param b any
---@param ... any
---@return any
function hooks.concatenate(a, b, ...)
  if select("#", ...) > 0 then b = hooks.concatenate(b, ...) end
  return hooks.operate("__concat", a, b)
end

---@param event string
---@return fun(a: any, b: any): boolean
local function comparison(event)
  return function(a, b)
    if is_scalar(a) and type(peek(a)) == type(peek(b)) then
      if is_symbol(a) or is_symbol(b) then return state.graph:decide(OPERATORS[event], a, b) end
      return OPERATORS[event](a, b)
    end
    if type(a) == "cdata" or type(b) == "cdata" then return OPERATORS[event](pin(a), pin(b)) end
    local kind, other = type(peek(a)), type(peek(b))
    local method = kind == other and metamethod(a, event)
    if method then return not not hooks.callee(method)(a, b) end
    local less = kind == other and metamethod(a, "__lt")
    if less then return not hooks.callee(less)(b, a) end
    error(("attempt to compare %s with %s"):format(kind, other), 2)
  end
end

hooks.less, hooks.at_most = comparison "__lt", comparison "__le"

---Compares two values as the ones that they stand for.
---@param compare fun(a: any, b: any): boolean
---@param a any
---@param b any
---@return boolean
function follow.compare(compare, a, b)
  if is_symbol(a) or is_symbol(b) then
    return type(peek(a)) == type(peek(b)) and state.graph:decide(compare, a, b)
  end
  return state:compare(compare, a, b)
end

---@param a any
---@param b any
---@return boolean
function hooks.equal(a, b)
  if type(a) == "cdata" or type(b) == "cdata" then return pin(a) == pin(b) end
  if type(a) ~= "table" or type(b) ~= "table" or is_symbol(a) or is_symbol(b) then
    return follow.compare(OPERATORS.__eq, a, b)
  end
  if rawequal(a, b) then return true end
  local method = metamethod(a, "__eq")
  return method ~= nil and method == metamethod(b, "__eq") and not not hooks.callee(method)(a, b)
end

---Whether this LuaJIT was built to use `__len`, `__pairs` and `__ipairs` on tables.
follow.HAS_LUA52_EVENTS = #setmetatable({}, { __len = function() return 1 end }) == 1

---@param value any
---@return any
function hooks.length(value)
  if type(peek(value)) == "string" then return #pin(value) end
  local is_table = type(peek(value)) == "table"
  local method = (follow.HAS_LUA52_EVENTS or not is_table) and metamethod(value, "__len")
  if method then return (hooks.callee(method)(value)) end
  if not is_table then error("attempt to get length of " .. described(value), 2) end
  return state:length(value)
end

---@param first any
---@param last any
---@param step any
---@return number first
---@return number last
---@return number step
function hooks.bounds(first, last, step)
  first, last, step = tonumber(pin(first)), tonumber(pin(last)), tonumber(pin(step))
  if first and last and step then return first, last, step end
  local what = not first and "initial value" or not last and "limit" or "step"
  error(("'for' %s must be a number"):format(what), 2)
end

---@param template table?
---@param length integer?
---@return table
function hooks.new(template, length)
  local t = new_table(length or 0, 8) -- with room for names, as growing would shrink the list
  for key, value in next, template or t do
    if value ~= template then t[key] = value end -- which marks a key that is set later
  end
  state.own[t] = "made"
  return t
end

---@param prototype Prototype
---@param captured table[]
---@param globals table
---@return function
function hooks.closure(prototype, captured, globals)
  return wrapped(translated(prototype, captured, globals))
end

follow.callee, follow.new, follow.pack = hooks.callee, hooks.new, hooks.pack
follow.operate, follow.less, follow.metamethod = hooks.operate, hooks.less, metamethod

---@param ok boolean
---@param ... any
---@return any ...
local function finish(ok, ...)
  local problem = not ok and lowered((select(1, ...)))
  state, callees, cells, models = State.IDLE, IGNORED, IGNORED, IGNORED
  if problem then return check.conclude(ok, problem) end
  return check.conclude(ok, ...)
end

---@param fn function|table
---@param arguments table
---@return any ...
local function start(fn, arguments)
  local given, count = {}, pin(state:read(arguments, "n"))
  for i = 1, count do
    given[i] = state:read(arguments, i)
  end
  return hooks.callee(state:fix(fn))(unpack(given, 1, count))
end

---Gives `fn(unpack(arguments))`, with symbols among the results.
---@param new_state State
---@param new_models table<function, function>
---@param fn function|table
---@param arguments table
---@return any ...
function follow.run(new_state, new_models, fn, arguments)
  state, callees, cells, models = new_state, {}, {}, new_models
  return finish(pcall(start, fn, arguments))
end

return follow
