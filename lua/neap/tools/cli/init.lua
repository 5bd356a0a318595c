-- The neap command: reads its arguments and starts the job that they name.
local core = require "neap.core"
local flags = require "neap.tools.cli.flags"
local neap = require "neap"
local system = require "neap.base.system"

local FLAGS = "[-e CODE]... [-i] [-v] [--version] [<script>] [<argument>]..."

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
  train          trains a language model from nothing
  finetune       tunes a model on texts, chats, preferences or a reward
  generate       writes text with a model
  chat           talks with a model
  eval           measures a model on texts or multiple-choice questions
  quantize       writes a model as a small GGUF file
  embed          turns texts into vectors
  classify       gives labels to texts, pairs of texts or pictures
  transcribe     writes down what is said in sound files
  serve          answers OpenAI's API over HTTP with a model
  doctor         shows devices and libraries, and runs a quick test
  help NAME      prints the reference's entry for a name
  annotations    prints definitions for editors that use the Lua language server

Each command lists its flags with --help.]]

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
  local ok, message = xpcall(chunk, require "neap.tools.repl.explain", ...)
  if not ok then quit("%s", message) end
end

---Each reads its own arguments from `arg`.
---@type table<string, function>
local commands = {}

for name in
  ("train finetune generate chat eval quantize embed classify transcribe serve"):gmatch "%S+"
do
  commands[name] = function() flags.try(require("neap.tools.cli." .. name)) end
end

function commands.doctor()
  flags.read ""
  if not require "neap.tools.cli.doctor"() then os.exit(1) end
end

function commands.annotations()
  flags.read ""
  flags.write(require "neap.tools.help.annotations"())
end

function commands.help()
  local name = flags.read("[<name>]")[1]
  if not name then return print(USAGE) end
  local text, problem = require("neap.tools.help").text(name)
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

---@param words string[] the command line, as in `arg`
return function(words)
  if commands[words[1]] then
    _G.arg = { [0] = words[0], command = "neap " .. words[1], unpack(words, 2) }
    return commands[words[1]]()
  end
  _G.arg = { [0] = words[0], command = "neap", unpack(words) }
  local given = flags.read(FLAGS, USAGE)
  if given.v or given.version then return print("neap " .. neap.version) end
  local pieces = {} ---@type { [1]: string, [2]: string }[] the source and the name of each chunk
  for i, code in ipairs(given.e or {}) do
    pieces[i] = { code, "=-e" }
  end
  if given[1] then pieces[#pieces + 1] = { read_script(given[1]) } end
  _G.neap, _G.nn, _G.optim = neap, neap.nn, neap.optim
  _G.arg = { [0] = given[1] or words[0], unpack(given, 2) }
  if pieces[1] and not given.i then
    for _, piece in ipairs(pieces) do
      local chunk, problem = load(piece[1], piece[2])
      if not chunk then return quit("%s", problem) end
      run_or_quit(chunk, unpack(given, 2))
    end
    return
  end
  local repl, ok = require "neap.tools.repl", true
  local session = require "neap.tools.repl.session"(core.is_terminal(0))
  for _, piece in ipairs(pieces) do
    local chunk, problem = session:statements(piece[1], piece[2])
    if not chunk then return quit("%s", problem) end
    ok = ok and repl.attempt(session, chunk, unpack(given, 2))
  end
  if not (repl.run(session) and (ok or core.is_terminal(0))) then os.exit(1, true) end
end
