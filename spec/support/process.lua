-- Runs scripts in processes of their own, and makes files for them.
local process = {}

local function quoted(word) return "'" .. word:gsub("'", [['\'']]) .. "'" end

-- Runs a shell script, whose $1, $2 and so on follow. Returns what it printed, and its exit status.
function process.shell(script, ...)
  local words = { "sh -c", quoted(script), "sh" }
  for _, word in ipairs { ... } do
    table.insert(words, quoted(word))
  end
  local pipe = assert(io.popen(table.concat(words, " ") .. [[ 2>&1; printf ':%d' "$?"]]))
  local output, status = pipe:read("*a"):match "^(.*):(%d+)$"
  pipe:close()
  return output, tonumber(status)
end

-- Runs luajit with these arguments, under a launcher if one is given as a list of words. Returns
-- what it printed, and its exit status.
function process.run(arguments, environment, launcher)
  local words = {}
  for name, value in pairs(environment or {}) do
    table.insert(words, name .. "=" .. value)
  end
  for _, list in ipairs { launcher or {}, { "luajit" }, arguments } do
    for _, word in ipairs(list) do
      table.insert(words, tostring(word))
    end
  end
  return process.shell('exec env "$@"', unpack(words))
end

-- Calls fn(path) with a file that holds these bytes, and then removes the file.
function process.with_file(bytes, fn)
  local path = os.tmpname()
  local file = assert(io.open(path, "wb"))
  file:write(bytes)
  file:close()
  local ok, result = pcall(fn, path)
  os.remove(path)
  if not ok then error(result, 0) end
  return result
end

return process
