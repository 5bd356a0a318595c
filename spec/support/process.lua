-- Runs scripts in processes of their own, and makes files for them.
local process = {}

local function quoted(word) return "'" .. word:gsub("'", [['\'']]) .. "'" end

-- Runs luajit with these arguments, under a launcher if one is given as a list of words. Returns
-- what it printed, and its exit status.
function process.run(arguments, environment, launcher)
  local words = { "env" }
  for name, value in pairs(environment or {}) do
    table.insert(words, quoted(name .. "=" .. value))
  end
  for _, word in ipairs(launcher or {}) do
    table.insert(words, quoted(word))
  end
  table.insert(words, "luajit")
  for _, argument in ipairs(arguments) do
    table.insert(words, quoted(argument))
  end
  local pipe = assert(io.popen(table.concat(words, " ") .. ' 2>&1; echo "$?"'))
  local output, status = pipe:read("*a"):match "^(.-)(%d+)\n$"
  pipe:close()
  return output, tonumber(status)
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
