-- Turns a branch of a schema into shapes: one for each type of value that it allows.
local dfa = require "neap.models.schema.dfa"
local json = require "neap.io.json"
local number_automaton = require "neap.models.schema.numbers"
local strings = require "neap.models.schema.strings"

---@class neap.Shape
---@field kind "bare"|"string"|"array"|"object" numbers, true, false and null are bare
---@field id integer
---@field start neap.DfaNode of a bare value's or a string's characters
---@field least number characters or items
---@field most number
---@field prefix neap.Rule[] for an array's first items
---@field rest neap.Rule for its other items, or an object's other properties
---@field properties { key: neap.Shape, rule: neap.Rule, is_required: boolean }[]
---@field height number the fewest levels of arrays and objects in such a value; infinite if none fits

local count = 0

---@param shape table
---@return neap.Shape
local function new(shape)
  count = count + 1
  shape.id, shape.least, shape.most = count, shape.least or 0, shape.most or math.huge
  shape.height = shape.start and 0 or math.huge
  return shape
end

---@param kind string
---@param text string
---@param job neap.SchemaJob
---@return neap.Shape
local function literal(kind, text, job)
  return job.once(kind .. " " .. text, function()
    job.spend(#text)
    return new { kind = kind, start = dfa.literal(text) }
  end)
end

---@param branch neap.Conjunction
---@param keyword string
---@param pick fun(a: number, b: number): number
---@param found number if no schema has it
---@return number
local function tightest(branch, keyword, pick, found)
  for _, schema in ipairs(branch) do
    found = pick(found, schema[keyword] or found)
  end
  return found
end

---@param branch neap.Conjunction
---@param name string of a type
---@return boolean
local function allows(branch, name)
  for _, schema in ipairs(branch) do
    local is_listed = schema.type == nil
    for _, own in ipairs(type(schema.type) == "table" and schema.type or { schema.type }) do
      is_listed = is_listed or own == name or own == "number" and name == "integer"
    end
    if not is_listed then return false end
  end
  return true
end

---@param branch neap.Conjunction
---@param sign 1|-1 for the lower bound, or the upper
---@param inclusive string its keywords
---@param exclusive string
---@return number bound that is itself allowed
local function bound_of(branch, sign, inclusive, exclusive)
  local pick = sign == 1 and math.max or math.min
  local function inward(bound)
    if math.abs(bound) == math.huge then return bound end
    return bound
      + sign * math.max(2 ^ (select(2, math.frexp(bound)) - 53) * (bound == 0 and 0 or 1), 1e-300)
  end
  local bound = tightest(branch, inclusive, pick, -sign * math.huge)
  if math.abs(bound) >= 2 ^ 53 then bound = inward(bound) end -- it may have been rounded outward
  return pick(bound, inward(tightest(branch, exclusive, pick, -sign * math.huge)))
end

---Each takes a branch, the one value that it allows if there is one, and the job. It gives shapes.
---@type table<string, fun(branch: neap.Conjunction, value: any, job: neap.SchemaJob): neap.Shape[]>
local MAKERS = {}

function MAKERS.null(_, _, job) return { literal("bare", "null", job) } end

function MAKERS.boolean(_, value, job)
  if value ~= nil then return { literal("bare", tostring(value), job) } end
  return { literal("bare", "true", job), literal("bare", "false", job) }
end

function MAKERS.integer(branch, value, job)
  local rule = { is_whole = not allows(branch, "number"), unit = 1 }
  rule.low = bound_of(branch, 1, "minimum", "exclusiveMinimum")
  rule.high = bound_of(branch, -1, "maximum", "exclusiveMaximum")
  for _, schema in ipairs(branch) do
    local unit = schema.multipleOf
    rule.is_whole = rule.is_whole or unit ~= nil
    local last = rule.unit
    while unit and rule.unit % unit ~= 0 do
      job.spend(1)
      rule.unit = rule.unit + last
    end
  end
  if value then
    if value < rule.low or value > rule.high or rule.is_whole and value % rule.unit ~= 0 then
      return {}
    end
    local text = value % 1 == 0 and ("%.0f"):format(value) or json.encode(value)
    local as_float = value % 1 == 0 and not rule.is_whole and literal("bare", text .. ".0", job)
    return { literal("bare", text, job), as_float or nil }
  end
  return job.once(("%a %a %s %d"):format(rule.low, rule.high, rule.is_whole, rule.unit), function()
    local start = number_automaton(rule, job.spend)
    return { start and new { kind = "bare", start = start } }
  end)
end

function MAKERS.string(branch, value, job)
  local least, most =
    tightest(branch, "minLength", math.max, 0), tightest(branch, "maxLength", math.min, math.huge)
  local patterns = json.list {}
  for _, schema in ipairs(branch) do
    patterns[#patterns + 1] = schema.pattern
    patterns[#patterns + 1] = schema.format and "^(" .. strings.FORMATS[schema.format] .. ")$"
  end
  local shape = job.once(("%a %a %s"):format(least, most, json.encode(patterns)), function()
    if #patterns == 0 then
      return least <= most and new { kind = "string", start = dfa.ANY, least = least, most = most }
    end
    local start = strings.automaton(patterns, least, most, job)
    return start and new { kind = "string", start = start } or false
  end)
  if not (shape and value) then return { shape or nil } end
  job.spend(#value / 4)
  local length = #dfa.codes(value)
  local fits = length >= least and length <= most and dfa.accepts(shape.start, value)
  return { fits and literal("string", value, job) or nil }
end

---@param branch neap.Conjunction
---@param list string a keyword with a schema for some keys
---@param key any
---@param others string the keyword for all other keys
---@param job neap.SchemaJob
---@return neap.Rule
local function rule_at(branch, list, key, others, job)
  local schemas = {}
  for _, schema in ipairs(branch) do
    local own = (schema[list] or {})[key]
    if own == nil then own = schema[others] end
    schemas[#schemas + 1] = own
  end
  job.spend(#branch)
  return job.rule(schemas)
end

function MAKERS.array(branch, _, job)
  local shape = new {
    kind = "array",
    least = tightest(branch, "minItems", math.max, 0),
    most = tightest(branch, "maxItems", math.min, math.huge),
    prefix = {},
    rest = rule_at(branch, "prefixItems", 0, "items", job),
  }
  for _, schema in ipairs(branch) do
    for i = #shape.prefix + 1, #(schema.prefixItems or {}) do
      shape.prefix[i] = rule_at(branch, "prefixItems", i, "items", job)
    end
  end
  return { shape.least <= shape.most and shape or nil }
end

function MAKERS.object(branch, _, job)
  local is_required, properties = {}, {}
  for _, schema in ipairs(branch) do
    for name in pairs(schema.properties or {}) do
      is_required[name] = is_required[name] or false
    end
    for _, name in ipairs(schema.required or {}) do
      is_required[name] = true
    end
  end
  for i, name in ipairs(json.keys(is_required)) do
    local rule = rule_at(branch, "properties", name, "additionalProperties", job)
    properties[i] =
      { key = literal("string", name, job), rule = rule, is_required = is_required[name] }
  end
  local rest = rule_at(branch, "properties", 0, "additionalProperties", job)
  return { new { kind = "object", properties = properties, rest = rest } }
end

local shapes = { ANY_STRING = new { kind = "string", start = dfa.ANY } }

---@param branch neap.Conjunction
---@param job neap.SchemaJob
---@return neap.Shape[]
function shapes.of(branch, job)
  local value, found = nil, {}
  for _, schema in ipairs(branch) do
    if schema.literal ~= nil then
      if value ~= nil and value ~= schema.literal then return found end
      value = schema.literal
    end
  end
  for _, name in ipairs { "null", "boolean", "integer", "string", "array", "object" } do
    local more = allows(branch, name) and MAKERS[name](branch, value, job) or {}
    table.move(more, 1, #more, #found + 1, found)
  end
  return found
end

return shapes
