-- The command line of `neap`, the examples and the benchmarks, and their one-line errors.
local core = require "neap.core"

local flags = {}

---@class neap.Parameter
---@field label string such as "--steps" or "<model>"
---@field kind string? of its value; a switch has none
---@field is_optional boolean
---@field is_list boolean

---@return string such as "neap train", where that started the script
local function command() return rawget(arg, "command") or arg[0]:match "[^/]*$" end

---Ends the program with a message.
---@param format string
---@param ... any
function flags.quit(format, ...)
  io.stdout:flush()
  io.stderr:write(command(), ": ", format:format(...), "\n")
  os.exit(1)
end

---@param ok boolean
---@param ... any
---@return any ...
local function conclude(ok, ...)
  if ok then return ... end
  local text = tostring((select(1, ...))):gsub("^.*(interrupted)!$", "%1")
  flags.quit("%s", text:match "^[^:]*:%d+: [%w_.]+: (.*)" or text:match "^[%w_.]+: (.*)" or text)
end

---Calls `fn(...)`. If that raises, ends the program with the message alone.
---@param fn function
---@param ... any
---@return any ...
function flags.try(fn, ...) return conclude(pcall(fn, ...)) end

---Writes at once, and ends the program if that fails, so that no long job runs for nothing.
---@param text string
function flags.write(text)
  local ok, cause = io.stdout:write(text)
  if ok then
    ok, cause = io.stdout:flush()
  end
  if not ok then flags.quit("cannot write the output: %s", cause) end
end

---@param usage string
---@return neap.Parameter[] named which is also keyed by label
---@return neap.Parameter[] placed
local function parameters_of(usage)
  local named, placed = {}, {}
  for at, word, after in usage:gmatch "()([^%s%[%]]+)()" do
    local parameter = {
      label = word,
      is_optional = usage:sub(1, at - 1):gsub("%b[]", ""):find "%[" ~= nil,
      is_list = usage:find("^[^%[%]]*%]%.%.%.", after) ~= nil,
    }
    if word:find "^%-%-?%w[%w-]*$" then
      parameter.kind = usage:match("^ (%w[%w|]*)", after)
      named[#named + 1], named[word] = parameter, parameter
    elseif word:find "^<.*>$" then
      parameter.kind, placed[#placed + 1] = word:sub(2, -2), parameter
    end
  end
  return named, placed
end

---@param parameter neap.Parameter
---@param text string
---@return string|number
local function value_of(parameter, text)
  local kind, label = assert(parameter.kind), parameter.label
  if kind == "N" and not (text:find "^%d+$" and #text < 16) then
    flags.quit("%s needs a whole number, not '%s'", label, text)
  elseif kind == "X" and not (text:find "^[%d.]" and (tonumber(text) or math.huge) < math.huge) then
    flags.quit("%s needs a number, 0 or more, not '%s'", label, text)
  elseif
    kind:find "|" and not (text:find "^[%w_]+$" and ("|" .. kind .. "|"):find("|" .. text .. "|"))
  then
    local subject = label:find "^<" and "an argument" or label
    flags.quit("%s must be %s, not '%s'", subject, kind:gsub("|", " or "), text)
  end
  return (kind == "N" or kind == "X") and tonumber(text) or text
end

---@param flag neap.Parameter
---@return string
local function key_of(flag) return (flag.label:gsub("^%-+", "")) end

---@param values table
---@param flag neap.Parameter
---@param text string?
local function set(values, flag, text)
  local key = key_of(flag)
  if flag.kind and not text then flags.quit("%s needs a value: %s", flag.label, flag.kind) end
  local value = not text or value_of(flag, text)
  if flag.is_list then
    values[key] = values[key] or {}
    table.insert(values[key], value)
  else
    values[key] = value
  end
end

---Reads `arg` as `usage` describes it. From then on, the program fails if its output is lost.
---
---`--name KIND` is given as `--name value` or `--name=value`, and with no KIND it is true if given.
---N is a whole number, X any number from 0 up, and a|b one of those words. `<kind>` is an argument
---with no name; the result lists these in order. Brackets make a part optional, and `]...` lets it
---repeat. If the last argument may repeat, the first one ends the flags, as `--` does.
---@param usage string such as "<eager|best> --text FILE [--steps N] [-e CODE]..."
---@param help string? what --help prints in place of the usage
---@param is_mixed boolean? whether flags may follow a repeated argument all the same
---@return table<string|integer, any>
function flags.read(usage, help, is_mixed)
  core.guard_output(command())
  local named, placed = parameters_of(usage)
  local rest = placed[1] and placed[#placed].is_list and placed[#placed]
  local values, i, has_ended = {}, 1, false
  local expected = usage == "" and "none" or usage
  while arg[i] do
    local word = arg[i]
    local label, attached = word:match "^(%-%-[%w-]+)=(.*)$"
    local is_flag, flag = not has_ended and word:find "^%-.", named[label or word]
    local place = not is_flag and (placed[#values + 1] or rest)
    if place then
      values[#values + 1], has_ended =
        value_of(place, word), has_ended or rest and not is_mixed or false
    elseif is_flag and (word == "--help" or word == "-h") then
      local name = rawget(arg, "command") or ("luajit " .. arg[0])
      print(help or (("usage: %s %s"):format(name, usage):gsub(" $", "")))
      os.exit(0)
    elseif is_flag and word == "--" and placed[1] then
      has_ended = true
    elseif not (is_flag and flag) or attached and not flag.kind then
      flags.quit("unknown argument '%s'; expected %s", word, expected)
    elseif flag.kind and not attached then
      i = i + 1
      set(values, flag, arg[i])
    else
      set(values, flag, attached)
    end
    i = i + 1
  end
  local missing = placed[#values + 1]
  for _, flag in ipairs(named) do
    if not (flag.is_optional or values[key_of(flag)]) then
      missing = flag
      break
    end
  end
  if missing and not missing.is_optional then
    flags.quit("%s is missing; expected %s", missing.label, usage)
  end
  return values
end

---The flags that were read, as a library's options: `--micro-batch` becomes `micro_batch`.
---@param values table
---@param sizes string the flags that may not be 0, apart by spaces
---@return table<string, any>
function flags.options(values, sizes)
  for key in sizes:gmatch "%S+" do
    if values[key] == 0 then flags.quit("--%s must be at least 1", key) end
  end
  local options = {}
  for key, value in pairs(values) do
    options[tostring(key):gsub("-", "_")] = value
  end
  return options
end

return flags
