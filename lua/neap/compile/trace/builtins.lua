-- What a twin calls in place of the functions that look into tables, pass values on, or compute with
-- numbers. Any other that is not Lua pins its arguments.
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local follow = require "neap.compile.trace.follow"
local modules = require "neap.base.modules"
local neap = require "neap.ops"
local scope = require "neap.base.scope"
local symbols = require "neap.compile.trace.symbols"
local tracing = require "neap.base.tracing"

local callee, lower, pack = follow.callee, follow.lower, follow.pack
local is_symbol, peek, pin = symbols.is_symbol, symbols.peek, symbols.pin
local peek_all = symbols.peek_all

---@param value any
---@return boolean
local function is_table(value) return type(value) == "table" and not is_symbol(value) end

---Each takes a table first.
---@param state State
---@return table<function, function>
local function on_tables(state)
  local function following(t, i)
    local value = state:read(t, i + 1)
    if value ~= nil then return i + 1, value end
  end
  local function length(t) return pin(state:length(t)) end
  local function copy(t)
    local list = follow.new()
    for i = 1, length(t) do
      list[i] = state:read(t, i)
    end
    return list
  end
  local function iterator(step, event, first)
    return function(t)
      local method = follow.HAS_LUA52_EVENTS and follow.metamethod(t, event)
      if method then return callee(method)(t) end
      return step, t, first
    end
  end
  return {
    [next] = follow.next,
    [pairs] = iterator(next, "__pairs"),
    [ipairs] = iterator((ipairs {}), "__ipairs", 0),
    [ipairs {}] = following,
    [rawget] = function(t, key) return state:read(t, key) end,
    [rawset] = function(t, key, value)
      state:write(t, key, value)
      return t
    end,
    [getmetatable] = function(t)
      local meta = state:metatable(t)
      return meta and rawget(meta, "__metatable") or meta
    end,
    [setmetatable] = function(t, meta)
      if not state.own[t] and state:metatable(t) ~= meta then state:refuse "it sets a metatable" end
      return setmetatable(t, state:fix(meta))
    end,
    [unpack] = function(t, first, last)
      local list = {}
      first, last = pin(first) or 1, pin(last) or length(t)
      for i = first, last do
        list[i] = state:read(t, i)
      end
      return unpack(list, first, last)
    end,
    [table.insert] = function(t, ...)
      if select("#", ...) == 1 then
        return state:write(t, follow.operate("__add", state:length(t), 1), ...)
      end
      local at, value = select(1, ...)
      for i = length(t), pin(at), -1 do
        state:write(t, i + 1, state:read(t, i))
      end
      state:write(t, pin(at), value)
    end,
    [table.remove] = function(t, at)
      local last = length(t)
      at = pin(at) or last
      if at < 1 or at > last then return end
      local removed = state:read(t, at)
      for i = at, last do
        state:write(t, i, state:read(t, i + 1))
      end
      return removed
    end,
    [table.sort] = function(t, comes_first)
      local list = copy(t)
      table.sort(list, comes_first and callee(comes_first) or follow.less)
      for i, value in ipairs(list) do
        state:write(t, i, value)
      end
    end,
    [require "table.clear"] = function(t)
      for key in follow.next, t do
        state:write(t, key, nil)
      end
    end,
    [table.move] = function(t, first, last, at, to)
      local moved = {}
      first, last, at = pin(first), pin(last), pin(at)
      for i = first, last do
        moved[i] = state:read(t, i)
      end
      for i = first, last do
        state:write(to or t, at + i - first, moved[i])
      end
      return to or t
    end,
  }
end

local MOST_LOOKS, DEEPEST = 8, 3 -- into a plain table, for what a search would now find there

---For `tracing.search`: counts the entries of a table that lead to something that `accepts`.
---@param accepts fun(value: any): boolean?
---@return fun(t: table): integer
local function counter(accepts)
  local function leads(value, depth)
    if type(value) ~= "table" then return type(value) == "userdata" and accepts(value) end
    if getmetatable(value) then return modules.is_module(value) end
    local key, entry
    for _ = 1, depth < DEEPEST and MOST_LOOKS or 0 do
      key, entry = next(value, key)
      if key == nil then return false end
      if leads(entry, depth + 1) then return true end
    end
  end
  return function(t)
    local count = 0
    for _, value in next, t do
      count = count + (leads(value, 0) and 1 or 0)
    end
    return count
  end
end

---@param state State
---@return function
local function searcher(state)
  local counters = {}
  return function(find, root, accepts)
    local verdicts, seen = {}, {}
    local function leads(value)
      if modules.is_module(value) or accepts(value) then return true end
      if not is_table(value) or getmetatable(value) then return false end
      if verdicts[value] == nil then
        verdicts[value] = false
        for _, entry in next, value do
          verdicts[value] = verdicts[value] or leads(entry)
        end
      end
      return verdicts[value]
    end
    local function guard(t)
      seen[t], counters[accepts] = true, counters[accepts] or counter(accepts)
      if not state.own[t] then state:depend(t, counters[accepts]) end
      for key, value in next, t do
        if leads(value) then
          pin(state:origin(state:read(t, key)))
          if is_table(state:fix(value)) and not seen[value] then guard(value) end
        end
      end
    end
    local found = follow.adopt(find(root, accepts))
    guard(root)
    return found
  end
end

---@param state State
---@param models table<function, function>
local function add_formulas(state, models)
  local function formula(fn)
    return function(...)
      local given, has_symbol = pack(...), false
      for i = 1, given.n do
        local kind = type(peek(given[i]))
        local fits = kind == "number" or fn == string.format and kind == "string"
        if not fits then return fn(lower(...)) end
        has_symbol = has_symbol or is_symbol(given[i])
      end
      if not has_symbol or not pcall(fn, peek_all(...)) then return fn(lower(...)) end
      return state.graph:apply(fn, ...)
    end
  end
  for name in
    ("abs acos asin atan atan2 ceil cos cosh deg exp floor fmod ldexp log log10 max min pow rad sin sinh sqrt tan tanh"):gmatch "%S+"
  do
    models[math[name]] = formula(math[name])
  end
  for _, fn in pairs(bit) do
    models[fn] = formula(fn)
  end
  local format = formula(string.format)
  models[string.format] = function(pattern, ...) return format(pin(pattern), ...) end
  models[tonumber] = function(value, ...)
    if type(peek(value)) == "number" and select("#", ...) == 0 then return value end
    return tonumber(pin(value), lower(...))
  end
  models[tostring] = function(value)
    if is_symbol(value) then return state.graph:apply(tostring, value) end
    local method = follow.metamethod(value, "__tostring")
    if method then return callee(method)(value) end
    return tostring(is_table(value) and state:fix(value) or value)
  end
  for _, clock in ipairs { os.clock, os.time } do
    models[clock] = function(...)
      if select("#", ...) > 0 then return clock(lower(...)) end
      local now = state.graph:add(clock(), clock)
      now.varies = true
      return now
    end
  end
end

---@param state State
---@return table<function, function>
return function(state)
  local function caught(ok, ...)
    state.has_caught = state.has_caught
      or not ok
        and type((select(1, ...))) == "string"
        and (select(1, ...)):find "given to compile" ~= nil
    return ok, ...
  end
  local models = {
    [type] = function(value) return type(peek(value)) end,
    [rawequal] = function(a, b) return follow.compare(rawequal, a, b) end,
    [select] = function(which, ...) return select(pin(which), ...) end,
    [error] = function(problem, level) return error(pin(problem), pin(level)) end,
    [assert] = function(...)
      if select(1, ...) then return ... end
      return assert(peek_all(...))
    end,
    [pcall] = function(fn, ...)
      return caught(pcall(function(...) return callee(fn)(...) end, ...))
    end,
    [xpcall] = function(fn, handler, ...) return caught(xpcall(callee(fn), callee(handler), ...)) end,
    [string.gmatch] = function(...)
      local iterator = string.gmatch(lower(...))
      state.own[iterator] = "made"
      return iterator
    end,
    [check.is_tensor] = check.is_tensor,
    [modules.is_module] = modules.is_module,
    [check.signature] = check.signature, -- an op keeps what this makes
    [core.keep] = core.keep,
    [core.spare] = core.spare,
    [tracing.search] = searcher(state),
    [core.backward] = function(...) return follow.adopt(core.backward(lower(...))) end,
    [require "table.new"] = function() return follow.new() end,
  }
  local table_pack = rawget(table, "pack") -- which only some builds of LuaJIT have
  if table_pack then models[table_pack] = function(...) return follow.new(pack(...)) end end
  for fn, model in pairs(on_tables(state)) do
    models[fn] = function(t, ...)
      if is_table(t) then return model(t, ...) end
      return fn(peek_all(t, ...))
    end
  end
  add_formulas(state, models)

  -- These call the function that they are given.
  for fn, at in pairs {
    [neap.no_grad] = 1,
    [neap.detect_nan] = 1,
    [scope] = 1,
    [neap.autocast] = 2,
    [context.run] = 2,
  } do
    models[fn] = function(...)
      local given = pack(...)
      if type(given[at]) == "function" or follow.metamethod(given[at], "__call") then
        given[at] = callee(given[at])
      end
      given[1] = pin(given[1])
      return fn(unpack(given, 1, given.n))
    end
  end
  models[context.get] = function()
    local value = context.get()
    if value == state.arguments.context then return state:read(state.arguments, "context") end
    return value
  end
  models[debug.getinfo] = function(subject, ...)
    return follow.adopt(debug.getinfo(pin(subject), lower(...)))
  end
  for _, fn in ipairs { coroutine.create, coroutine.wrap } do
    models[fn] = function(body)
      local twin = callee(body)
      local made = fn(function(...)
        state.own[coroutine.running()] = "made"
        return twin(...)
      end) --[[@as any]]
      state.own[made] = "made"
      if fn == coroutine.wrap then models[made] = made end
      return made
    end
  end
  models[coroutine.yield] = function(...)
    if not state.own[coroutine.running()] then state:refuse "it yields" end
    return coroutine.yield(...)
  end
  models[coroutine.resume] = function(thread, ...)
    if not state.own[thread] then state:refuse "it resumes a coroutine" end
    return coroutine.resume(thread, ...)
  end

  -- What is printed is no part of a recording.
  models[print] = function(...)
    local given = pack(...)
    for i = 1, given.n do
      if is_table(given[i]) then given[i] = models[tostring](given[i]) end
    end
    print(peek_all(unpack(given, 1, given.n)))
  end
  for _, fn in ipairs { io.write, io.stdout.write } do
    models[fn] = function(...) return fn(peek_all(...)) end
  end
  for fn, reason in pairs {
    [math.random] = "it calls math.random",
    [math.randomseed] = "it calls math.randomseed",
    [setfenv] = "it calls setfenv",
    [io.read] = "it reads a file",
    [io.stdin.read] = "it reads a file",
    [io.lines] = "it reads a file",
    [io.stdin.lines] = "it reads a file",
  } do
    models[fn] = function() state:refuse(reason) end
  end
  for name in ("new cast copy fill string"):gmatch "%S+" do
    local fn = package.loaded.ffi and package.loaded.ffi[name]
    if fn then models[fn] = function() state:refuse "it calls into the FFI" end end
  end
  -- What a module makes as it loads must last, so the call that loads one runs for real.
  models[require] = function(name)
    name = pin(name)
    if type(name) ~= "string" or name:find "^neap%." then return require(name) end
    local loaded = state:read(package.loaded, name)
    for _, search in ipairs(loaded and {} or package.loaders) do
      if type(search(name)) == "function" then state:refuse "it loads a module" end
    end
    return loaded or require(name)
  end

  -- What runs outside the trace keeps the library's own state.
  models[core.untraced] = function(fn, ...)
    local given = pack(...)
    for i = 1, given.n do
      given[i] = is_table(given[i]) and state:fix(given[i]) or pin(given[i])
    end
    local result = core.untraced(fn, unpack(given, 1, given.n))
    if is_table(result) then state.own[result] = "private" end
    return result
  end
  return models
end
