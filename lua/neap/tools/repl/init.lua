-- The prompt: reads entries, runs them and prints their values.
local core = require "neap.core"
local explain = require "neap.tools.repl.explain"
local neap = require "neap"
local system = require "neap.base.system"

local repl = {}

local SLOW_SECONDS = 0.5

---@param message string
local function complain(message)
  io.flush()
  io.stderr:write(system.paint(2, "31", message), "\n")
end

---Calls `fn(...)`, and reports an error. On a terminal, Ctrl-C is one.
---@param session neap.Session
---@param fn function
---@param ... any
---@return boolean ok
function repl.attempt(session, fn, ...)
  local is_terminal, recording, autocast, is_float8 = core.is_terminal(0), core.modes()
  if is_terminal then core.catch_interrupts(true) end
  local ok, message = xpcall(fn, function(problem)
    if is_terminal and core.catch_interrupts(false) > 0 then io.write "\n" end
    session:rescue()
    return explain(problem)
  end, ...)
  if is_terminal then core.catch_interrupts(false) end
  core.set_modes(recording, autocast, is_float8)
  if not ok then complain(tostring(message)) end
  return ok
end

---@param session neap.Session
---@param chunk function
local function evaluate(session, chunk)
  local started = neap.clock()
  local values = chunk()
  neap.synchronize()
  local seconds = neap.clock() - started
  if values.n > 0 then
    session:set_last(values[1])
    io.write(require "neap.tools.repl.show"(values), "\n")
  end
  if seconds >= SLOW_SECONDS and core.is_terminal(0) then
    io.write(system.paint(1, "2", ("(%.2f s)"):format(seconds)), "\n")
  end
end

---@param session neap.Session
---@param topic string
local function help(session, topic)
  local value = require("neap.tools.repl.complete").resolve(session, topic)
  local text, problem = require("neap.tools.help").text(topic, value)
  if not text then error(problem, 0) end
  io.write(text, "\n")
end

---@param session neap.Session
---@return fun(prompt: string): string?
local function reader(session)
  if not core.is_terminal(0) then
    return function() return io.stdin:read "*l" end
  end
  core.catch_interrupts(false)
  print(("neap %s. ? gives help, Tab completes, Ctrl-D leaves."):format(neap.version))
  local function complete(text) return require("neap.tools.repl.complete").line(session, text) end
  return require "neap.tools.repl.input"(complete)
end

---Runs until the input ends.
---@param session neap.Session
---@return boolean ok false if the input is no terminal, and an entry failed
function repl.run(session)
  local read, is_terminal = reader(session), core.is_terminal(0)
  local lines, count, ok, unfinished = {}, 0, true, nil
  while true do
    io.flush()
    local line = read(#lines == 0 and "neap> " or "  ... ")
    if not line then
      if is_terminal then io.write "\n" end
      if not is_terminal or (core.catch_interrupts(false) == 0 and #lines == 0) then break end
      lines = {}
    elseif #lines == 0 and line:find "^%s*%?" then
      count = count + 1
      ok = repl.attempt(session, help, session, line:match "^%s*%?%s*([^%s(]*)") and ok
    else
      count, lines[#lines + 1] = count + 1, line
      local first = is_terminal and 1 or count - #lines + 1
      local chunk, problem, is_unfinished = session:entry(table.concat(lines, "\n"), first)
      if chunk then
        ok = repl.attempt(session, evaluate, session, chunk) and ok
      elseif not is_unfinished then
        ok = false
        complain(tostring(problem))
      end
      lines, unfinished = is_unfinished and lines or {}, problem
    end
  end
  if #lines > 0 then complain(tostring(unfinished)) end
  return is_terminal or (ok and #lines == 0)
end

return repl
