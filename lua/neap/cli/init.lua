-- The neap command: reads its arguments and starts the job that they name.
local core = require "neap.core"
local neap = require "neap"
local system = require "neap.system"

local USAGE = [[
usage: neap [-i] [-e CODE]... [SCRIPT [ARGUMENT]...]
       neap COMMAND [ARGUMENT]...

With no script or code, neap opens a prompt. neap, nn and optim are loaded.

  -e CODE        runs this Lua
  -i             opens the prompt afterward, with the script's locals in scope
  -              as SCRIPT, reads it from standard input
  -h, --help     prints this
  -v, --version  prints the version

Commands:
  train          trains a language model on a text file; see neap train --help
  generate       writes text with a model; see neap generate --help
  doctor         shows devices and libraries, and runs a quick test
  help NAME      prints the reference's entry for a name
  annotations    prints definitions for editors that use the Lua language server]]

---@param format string
---@param ... any
local function quit(format, ...)
  io.flush()
  io.stderr:write("neap: ", format:format(...), "\n")
  os.exit(1)
end

---@param chunk function
---@param ... string
local function run_or_quit(chunk, ...)
  local ok, message = xpcall(chunk, require "neap.repl.explain", ...)
  if not ok then quit("%s", message) end
end

---@param command string
---@param file string in examples/
---@return fun(...: string)
local function example(command, file)
  return function(...)
    local path = system.resource("examples/" .. file)
    local chunk, problem = loadfile(path)
    if not chunk then return quit("%s", problem) end
    _G.arg = { [0] = path, command = "neap " .. command, ... }
    local ok, message = pcall(chunk, ...)
    if not ok then quit("%s", tostring(message):gsub("^.*(interrupted)!$", "%1")) end
  end
end

---@type table<string, fun(...: string)>
local commands = {
  train = example("train", "train_gpt.lua"),
  generate = example("generate", "generate.lua"),
}

---@param surplus string?
function commands.doctor(surplus)
  if surplus then quit("doctor takes no arguments, not '%s'", surplus) end
  if not require "neap.cli.doctor"() then os.exit(1) end
end

---@param surplus string?
function commands.annotations(surplus)
  if surplus then quit("annotations takes no arguments, not '%s'", surplus) end
  io.write(require "neap.help.annotations"())
end

---@param name string?
---@param surplus string?
function commands.help(name, surplus)
  if surplus then quit("help takes one name; '%s' is one too many", surplus) end
  if not name then return print(USAGE) end
  local text, problem = require("neap.help").text(name)
  if not text then quit("%s", problem) end
  print(text)
end

---@param path string
---@return string source
---@return string name of the chunk
local function read_script(path)
  local source, problem
  if path == "-" then
    source, problem = io.stdin:read "*a"
  else
    source, problem = system.read(path)
  end
  if not source then
    local names = require("neap.base.check").key_list(commands)
    quit("cannot read %s; expected a Lua script, or a command (%s)", problem, names)
  end
  source = source:gsub("^\239\187\191", ""):gsub("^#[^\n]*", "")
  return source, path == "-" and "=stdin" or "@" .. path
end

---@param words string[]
---@return { [1]: string, [2]: string }[] pieces the source and the name of each chunk to run
---@return integer script its place among the words, or one past the last
---@return boolean wants_prompt
local function read_flags(words)
  local pieces, i, wants_prompt = {}, 1, false
  while words[i] and words[i]:find "^%-." do
    local flag = words[i]
    i = i + 1
    if flag == "--" then
      break
    elseif flag == "-i" then
      wants_prompt = true
    elseif flag == "-e" then
      if not words[i] then quit "-e needs Lua code after it" end
      pieces[#pieces + 1], i = { words[i], "=-e" }, i + 1
    elseif flag == "-h" or flag == "--help" then
      print(USAGE)
      os.exit(0)
    elseif flag == "-v" or flag == "--version" then
      print("neap " .. neap.version)
      os.exit(0)
    else
      quit("unknown flag '%s'; expected -e CODE, -i, --help or --version", flag)
    end
  end
  if words[i] then pieces[#pieces + 1] = { read_script(words[i]) } end
  return pieces, i, wants_prompt or #pieces == 0
end

---@param words string[] the command line, as in `arg`
return function(words)
  if commands[words[1]] then return commands[words[1]](unpack(words, 2)) end
  local pieces, script, wants_prompt = read_flags(words)
  _G.neap, _G.nn, _G.optim = neap, neap.nn, neap.optim
  _G.arg = { [0] = words[script] or words[0], unpack(words, script + 1) }
  if not wants_prompt then
    for _, piece in ipairs(pieces) do
      local chunk, problem = load(piece[1], piece[2])
      if not chunk then return quit("%s", problem) end
      run_or_quit(chunk, unpack(words, script + 1))
    end
    return
  end
  local repl, ok = require "neap.repl", true
  local session = require "neap.repl.session"(core.is_terminal(0))
  for _, piece in ipairs(pieces) do
    local chunk, problem = session:statements(piece[1], piece[2])
    if not chunk then return quit("%s", problem) end
    ok = ok and repl.attempt(session, chunk, unpack(words, script + 1))
  end
  if not (repl.run(session) and (ok or core.is_terminal(0))) then os.exit(1, true) end
end
