-- Reading single fields of a config.json.
local check = require "neap.base.check"
local json = require "neap.io.json"

---@param value any
---@return any
local function given(value)
  if value ~= json.null then return value end
end

---@param value any
---@return any value nil where Python would take it as false for being empty
local function filled(value)
  return value ~= json.null and (type(value) ~= "table" or next(value)) and value or nil
end

---@param path string
---@param field string
---@param value any
---@param allowed any[]
local function check_fixed(path, field, value, allowed)
  for _, each in ipairs(allowed) do
    if value == each then return end
  end
  if given(value) == nil or type(value) == "table" and not filled(value) then return end
  local shown = type(value) == "table" and "" or " = " .. check.describe(value)
  check.fail("load", "%s: %s%s is not supported", path, field, shown)
end

---@param path string
---@param field string
---@param kind string see `check.argument`
---@param value any
---@return any
local function read(path, field, kind, value)
  return (check.argument("load", path .. ": " .. field, kind, given(value)))
end

---The values that these fields may have, if they are given, in any model's config.json.
local FIXED = {
  configuration_files = {},
  pruned_heads = {},
  quantization_config = {},
  transformers_weights = { "model.safetensors", "model.safetensors.index.json" },
}

return { FIXED = FIXED, given = given, filled = filled, check_fixed = check_fixed, read = read }
