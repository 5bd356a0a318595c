-- A set of safetensors files, and the JSON index that says which one holds each tensor.
local check = require "neap.base.check"
local elements = require "neap.io.elements"
local file = require "neap.io.file"
local json = require "neap.io.json"
local safetensors = require "neap.io.safetensors"

local shards = {}

local DEFAULT_BYTES = 5e9

---@param path string
---@return table<string, table<string, boolean>> contents the tensors' names, by the shard's path
local function read_index(path)
  local index, folder, contents = json.read("load", path), path:match "^.*/" or "", {}
  if not (json.is_object(index) and json.is_object(index.weight_map)) then
    check.fail("load", "%s: it is not an index of shards: it has no weight_map", path)
  end
  for name, shard in pairs(index.weight_map) do
    if type(shard) ~= "string" or shard:find "/" then
      check.fail("load", "%s: shard %s is not a file beside it", path, check.describe(shard))
    end
    contents[folder .. shard] = contents[folder .. shard] or {}
    contents[folder .. shard][name] = true
  end
  return contents
end

---@param path string of the index
---@param loading neap.Loading
---@return table<string, Tensor> tensors
---@return table<string, string> metadata of all the shards
function shards.read(path, loading)
  local contents, tensors, metadata = read_index(path), {}, {}
  local paths = json.keys(contents)
  -- A missing or cut shard is found before the others take their time and memory.
  for _, shard in ipairs(paths) do
    local absent = setmetatable({}, { __index = contents[shard] })
    local function note(name) absent[name] = false end
    local _, own = file.read("load", shard, safetensors.read, { wants = note })
    for name in pairs(contents[shard]) do
      if absent[name] then
        check.fail("load", "%s: it lacks %s, which its index lists", shard, name)
      end
    end
    for key, value in pairs(own) do
      metadata[key] = value
    end
  end
  for _, shard in ipairs(paths) do
    local function wants(name) return contents[shard][name] and loading.wants(name) end
    local part = setmetatable({ wants = wants }, { __index = loading })
    for name, x in pairs((file.read("load", shard, safetensors.read, part))) do
      tensors[name] = x
    end
  end
  return tensors, metadata
end

---@param tensors table<string, Tensor>
---@param limit number
---@return table<string, Tensor>[] groups
---@return integer bytes in all
local function divide(tensors, limit)
  local groups, filled, total = {}, math.huge, 0
  for _, name in ipairs(json.keys(tensors)) do
    local bytes = elements.bytes(elements.of(tensors[name]), tensors[name].shape)
    if filled + bytes > limit then
      groups[#groups + 1], filled = {}, 0
    end
    groups[#groups][name], filled, total = tensors[name], filled + bytes, total + bytes
  end
  return groups, total
end

---The new shards avoid the names of the old, so that replacing the index switches all at once.
---@param path string of the index
---@param tensors table<string, Tensor>
---@param options { metadata: table<string, string>?, shard_bytes: integer? }
function shards.write(path, tensors, options)
  local has_old, old = pcall(read_index, path)
  if not has_old then old = {} end
  local stem = path:sub(1, -#".safetensors.index.json" - 1)
  local groups, total = divide(tensors, options.shard_bytes or DEFAULT_BYTES)
  local index, written = { metadata = { total_size = total }, weight_map = {} }, {}
  local ok, problem = pcall(function()
    for i, group in ipairs(groups) do
      local shard = ("%s-%05d-of-%05d"):format(stem, i, #groups)
      while old[shard .. ".safetensors"] do
        shard = shard .. "b"
      end
      shard = shard .. ".safetensors"
      file.write("save", shard, safetensors.write, group, options)
      written[shard] = true
      for name in pairs(group) do
        index.weight_map[name] = shard:match "[^/]*$"
      end
    end
    json.write("save", path, index)
  end)
  -- An old index may list files that are not its own to remove.
  for shard in pairs(ok and old or written) do
    local is_own = shard:sub(1, #stem) == stem
    if is_own and shard:find("^%-%d+%-of%-%d+b*%.safetensors$", #stem + 1) then os.remove(shard) end
  end
  if not ok then error(problem, 0) end
end

return shards
