-- Reads Torch7's files. The whole file is parsed and checked first, and then the storages that are
-- wanted are read, each once, so that tensors share them as they did.
local core = require "neap.core"
local parse = require "neap.io.t7.parse"
local sources = require "neap.io.t7.sources"

local t7 = {}

---@param source neap.T7Source
---@return { value: any, cause: string?, reached: integer? }
local function attempt(source)
  local ok, result = pcall(parse.file, source)
  if ok then return { value = result } end
  return type(result) == "table" and result or error(result, 0)
end

---Nothing in a file gives the size of a long, so it is the one with which the whole file parses.
---@param reader neap.Reader
---@return any value
---@return neap.T7Source
local function parse_file(reader)
  local is_ascii = reader:range(0, 1):string(1):find "%d" ~= nil
  local source = is_ascii and sources.ascii(reader) or sources.binary(reader, 8)
  local result = attempt(source)
  if result.cause and source.longs > 0 then
    local narrow = sources.binary(reader, 4)
    local other = attempt(narrow)
    -- A lone storage that has lost its last 4 bytes would parse too, with the wrong elements.
    if narrow.is_surely_narrow and (not other.cause or other.reached > result.reached) then
      source, result = narrow, other
    end
  end
  if result.cause then reader:fail("%s", result.cause) end
  return result.value, source
end

---@param value any
---@param path string keys with dots between them; a key may hold dots too
---@return any
local function follow(value, path)
  local first = 1
  for after in (path .. "."):gmatch "()%." do
    if type(value) ~= "table" or parse.is_view(value) then return nil end
    local key = path:sub(first, after - 1)
    local whole, inner = value[path:sub(first)], value[key]
    if whole ~= nil then return whole end
    if inner == nil then inner = value[tonumber(key)] end
    if inner ~= nil then
      value, first = inner, after + 1
    end
  end
  if first > #path + 1 then return value end
end

---Replaces the views among the keys and values of a table, and of all that it reaches.
---@param root table
---@param make fun(view: neap.T7View): Tensor
local function fill(root, make)
  local pending, made = { root }, { [root] = root }
  local function visit(value)
    if type(value) ~= "table" then return value end
    if not made[value] then
      made[value] = parse.is_view(value) and make(value) or value
      if made[value] == value then pending[#pending + 1] = value end
    end
    return made[value]
  end
  while #pending > 0 do
    local holder, moved = table.remove(pending), {}
    for key, value in pairs(holder) do
      holder[key] = visit(value)
      if visit(key) ~= key then moved[#moved + 1] = key end
    end
    for _, key in ipairs(moved) do
      holder[made[key]], holder[key] = holder[key], nil
    end
  end
end

---@param reader neap.Reader
---@param loading neap.Loading
---@return any
function t7.read(reader, loading)
  local value, source = parse_file(reader)
  local root = { value }
  if loading.names then
    root[1] = {}
    for _, name in pairs(loading.names) do
      root[1][name] = follow(value, name)
    end
  end
  local mark, vectors = core.mark(), {}
  local function read(storage)
    if storage.count == 0 then return core.ops.empty(storage.dtype, "cpu", 0) end
    return source:vector(storage, loading.may_map)
  end
  fill(root, function(view)
    vectors[view.storage] = vectors[view.storage] or loading.place(read, view.storage)
    local x = core.ops.restride(vectors[view.storage], view.layout)
    local own = core.detach(x) -- so that autograd takes it for a tensor in its own right
    core.free(x)
    return own
  end)
  for _, vector in pairs(vectors) do
    core.free(vector)
  end
  -- The tensors lie deeper than a public function looks for its results.
  return core.spare(mark, root[1])
end

return t7
