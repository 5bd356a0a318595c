-- Runs fixed shell scripts. Whatever varies goes in as an argument, and so stays text.
local check = require "neap.base.check"

local shell = {}

---@param word string
---@return string
local function quoted(word) return "'" .. word:gsub("'", [['\'']]) .. "'" end

---@param script string
---@param ... string its $1, $2 and so on
---@return integer status
---@return string output
function shell.run(script, ...)
  local words = { "sh -c", quoted(script), "neap" }
  for _, word in ipairs { ... } do
    if word:find "%z" then check.fail("neap", "%s holds a zero byte", check.describe(word)) end
    words[#words + 1] = quoted(word)
  end
  local pipe = assert(io.popen(table.concat(words, " ") .. [[; printf '\n%d' "$?"]]))
  local output, status = (pipe:read "*a" or ""):match "^(.-)%s*\n(%d+)$"
  pipe:close()
  return tonumber(status) or 130, output or "interrupted"
end

---Makes a folder, and those above it.
---@param caller string the public function at work
---@param path string
function shell.make_folder(caller, path)
  local status, output = shell.run('mkdir -p -- "$1" 2>&1', path)
  if status ~= 0 then check.fail(caller, "%s", output) end
end

return shell
