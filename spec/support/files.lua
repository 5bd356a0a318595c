-- Folders and files for specs.
local lfs = require "lfs"

local files = {}

function files.read(path)
  local file = assert(io.open(path, "rb"))
  local bytes = file:read "*a"
  file:close()
  return bytes
end

function files.write(path, bytes)
  local file = assert(io.open(path, "wb"))
  file:write(bytes)
  file:close()
  return path
end

function files.write_jsonl(path, records)
  local json = require "neap.io.json" -- here, since the mock hub runs without neap
  local lines = {}
  for i, record in ipairs(records) do
    lines[i] = json.encode(record)
  end
  return files.write(path, table.concat(lines, "\n"))
end

function files.list(folder)
  local names = {}
  for name in lfs.dir(folder) do
    if name ~= "." and name ~= ".." then table.insert(names, name) end
  end
  table.sort(names)
  return names
end

-- A new folder, whose path ends in a slash.
function files.make_folder()
  local path = os.tmpname()
  assert(os.remove(path) and lfs.mkdir(path))
  return path .. "/"
end

function files.remove_folder(folder)
  for _, name in ipairs(files.list(folder)) do
    local is_folder = lfs.symlinkattributes(folder .. name, "mode") == "directory"
    if is_folder then files.remove_folder(folder .. name .. "/") end
    os.remove(folder .. name)
  end
  assert(lfs.rmdir(folder))
end

-- Calls fn(folder) with a new folder, and then removes it.
function files.with_folder(fn)
  local folder = files.make_folder()
  local ok, problem = pcall(fn, folder)
  files.remove_folder(folder)
  if not ok then error(problem, 0) end
end

return files
