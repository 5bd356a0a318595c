-- Command-line flags and one-line errors, for the examples.
local flags = {}

local command = rawget(arg, "command") -- such as "neap train", where that started the script

---Ends the program with a message.
---@param format string
---@param ... any
function flags.quit(format, ...)
  io.stderr:write(command or arg[0]:match "[^/]*$", ": ", format:format(...), "\n")
  os.exit(1)
end

---Calls `fn(...)`. If that raises, ends the program with the message alone.
---@param fn function
---@param ... any
---@return any
function flags.try(fn, ...)
  local ok, result = pcall(fn, ...)
  if not ok then flags.quit("%s", (tostring(result):gsub("^.-:%d+: [%w_.]+: ", ""))) end
  return result
end

---Reads `--name value` or `--name=value` for each flag in `usage`. A value shown as N is a whole
---number, X any number from 0 up, and one shown as a|b is one of those words. A flag shown
---with no value is true if it is given.
---@param usage string such as "--text FILE [--steps N]"
---@return table<string, any>
function flags.read(usage)
  local values, i = {}, 1
  while arg[i] do
    if arg[i] == "--help" or arg[i] == "-h" then
      print(("usage: %s %s"):format(command or ("luajit " .. arg[0]), usage))
      os.exit(0)
    end
    local name, equals, value = arg[i]:match "^%-%-([%w-]+)(=?)(.*)$"
    local is_switch = name and usage:find("[" .. arg[i] .. "]", 1, true) and not arg[i]:find " "
    local kind = is_switch and ""
      or name
        and (equals ~= "" or value == "")
        and usage:match("%-%-" .. name:gsub("%-", "%%-") .. " ([%w|]+)")
    if not kind then flags.quit("unknown argument '%s'; expected %s", arg[i], usage) end
    if is_switch then
      value = true
    elseif equals == "" then
      value, i = arg[i + 1], i + 1
    end
    if not value then flags.quit("--%s needs a value: %s", name, kind) end
    if kind == "N" and not (value:find "^%d+$" and #value < 16) then
      flags.quit("--%s needs a whole number, not '%s'", name, value)
    elseif
      kind == "X" and not (value:find "^[%d.]" and (tonumber(value) or math.huge) < math.huge)
    then
      flags.quit("--%s needs a number, 0 or more, not '%s'", name, value)
    elseif
      kind:find "|" and not (value:find "^%w+$" and ("|" .. kind .. "|"):find("|" .. value .. "|"))
    then
      flags.quit("--%s must be %s, not '%s'", name, kind:gsub("|", " or "), value)
    end
    values[name], i = (kind == "N" or kind == "X") and tonumber(value) or value, i + 1
  end
  for name in usage:gsub("%b[]", ""):gmatch "%-%-(%w+)" do
    if not values[name] then flags.quit("--%s is missing; expected %s", name, usage) end
  end
  return values
end

return flags
