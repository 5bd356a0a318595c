-- Finds the settings of a model's preprocessor, where Transformers looks for them.
local check = require "neap.base.check"
local hub = require "neap.io.hub"
local json = require "neap.io.json"

local processor = {}

local OWN, JOINT = "preprocessor_config.json", "processor_config.json"

---@param object table
---@param key string
---@param default any
---@return any value or the default, for null too
function processor.field(object, key, default)
  if object[key] == nil or object[key] == json.null then return default end
  return object[key]
end

---@param caller string
---@param path string
---@return table
function processor.read_object(caller, path)
  local value = json.read(caller, path)
  return json.is_object(value) and value or check.fail(caller, "%s: it must hold an object", path)
end

---Gives what `build` makes of the settings. A section of the joint file comes first: Transformers 5
---saves only that, and may leave an older file of the other name beside it.
---@generic T
---@param caller string
---@param source string a folder, or a name on the hub
---@param revision string?
---@param sections string[] the names that the settings may have in the joint file
---@param build fun(path: string, config: table, find: fun(name: string): string?): T
---@return T
function processor.load(caller, source, revision, sections, build)
  local find, settle = hub.open(source, revision, OWN, JOINT)
  local path, config = find(JOINT), nil
  local joint = path and processor.read_object(caller, path) or {}
  for _, section in ipairs(sections) do
    config = config or json.is_object(joint[section]) and joint[section]
  end
  if not config then
    path = assert(find(OWN, true))
    config = processor.read_object(caller, path)
  end
  local result = build(assert(path), config, find)
  settle()
  return result
end

return processor
