-- Checks a schema's keywords, and takes apart those that combine schemas.
local json = require "neap.io.json"
local strings = require "neap.models.schema.strings"

local keywords = {}

local MOST_HOPS, MOST_BRANCHES = 64, 2048

---@param value any
---@return boolean
local function is_schema(value) return type(value) == "boolean" or json.is_object(value) end

---@param is_entry fun(entry: any): boolean
---@return fun(value: any): boolean
local function list_of(is_entry)
  return function(value)
    if not (json.is_list(value) or json.is_object(value) and not next(value)) then return false end
    for _, entry in ipairs(value) do
      if not is_entry(entry) then return false end
    end
    return true
  end
end

local function is_anything() return true end
local function is_string(value) return type(value) == "string" end
local function is_count(value) return type(value) == "number" and value >= 0 and value % 1 == 0 end
local function is_type(value)
  return is_string(value)
    and (" null boolean integer number string array object "):find(
        " " .. value:gsub("%L", "?") .. " ",
        1,
        true
      )
      ~= nil
end

local function is_schema_map(value)
  for _, entry in pairs(json.is_object(value) and value or { 0 }) do
    if not is_schema(entry) then return false end
  end
  return true
end

---What each keyword's value must be, and the test of that.
local RULES = {}
for names, rule in pairs {
  ["minLength maxLength minItems maxItems"] = { "a whole number, 0 or more", is_count },
  ["minimum maximum exclusiveMinimum exclusiveMaximum"] = {
    "a number",
    function(v) return type(v) == "number" end,
  },
  multipleOf = {
    "a whole number above 0",
    function(v) return is_count(v) and v > 0 and v < 2 ^ 32 end,
  },
  type = {
    "a type of JSON, or a list of them",
    function(v) return is_type(v) or list_of(is_type)(v) end,
  },
  ["items additionalProperties"] = { "a schema", is_schema },
  ["prefixItems anyOf oneOf allOf"] = { "a list of schemas", list_of(is_schema) },
  ["properties $defs definitions"] = { "an object of schemas", is_schema_map },
  required = { "a list of strings", list_of(is_string) },
  enum = { "a list", list_of(is_anything) },
  ["pattern $ref"] = { "a string", is_string },
  format = {
    "one of " .. table.concat(json.keys(strings.FORMATS), ", "),
    function(v) return strings.FORMATS[v] ~= nil end,
  },
  uniqueItems = { "false", function(v) return v == false end },
  ["const title description default examples deprecated readOnly writeOnly discriminator"] = {
    "",
    is_anything,
  },
  ["$schema $comment contentEncoding contentMediaType contentSchema"] = { "", is_anything },
} do
  for name in names:gmatch "%S+" do
    RULES[name] = rule
  end
end

---@param schema table
---@param job neap.SchemaJob
local function check_keywords(schema, job)
  for _, name in ipairs(json.keys(schema)) do
    local rule = RULES[name]
    if not rule and not (name == "$id" and schema == job.root) then
      job.fail("the keyword '%s' is not supported", name)
    elseif rule and not rule[2](schema[name]) then
      job.fail(
        "'%s' must be %s, not %s",
        name,
        rule[1],
        json.encode(schema[name]):match "^[ -~]*":sub(1, 40)
      )
    end
  end
end

---@param reference string
---@param job neap.SchemaJob
---@return table|boolean
local function resolve(reference, job)
  if reference ~= "#" and not reference:find "^#/" then
    job.fail("the $ref '%s' is not supported: it must be '#' or begin with '#/'", reference)
  end
  local path = reference:gsub("%%(%x%x)", function(hex) return string.char(tonumber(hex, 16)) end)
  local found = job.root ---@type any
  for part in path:gmatch "/([^/]*)" do
    local name = part:gsub("~1", "/"):gsub("~0", "~")
    if type(found) ~= "table" or found ~= job.root and is_string(found["$id"]) then
      found = nil
      break
    end
    found = found[json.is_list(found) and name:find "^%d+$" and tonumber(name) + 1 or name]
  end
  if not is_schema(found) then job.fail("the $ref '%s' leads to no schema", reference) end
  return found
end

---The schema that only this value satisfies. `literal` is a keyword that users cannot give.
---@param value any
---@param job neap.SchemaJob
---@return table
local function schema_of(value, job)
  local schema ---@type table
  if json.is_list(value) then
    schema = { type = "array", prefixItems = {}, minItems = #value, maxItems = #value }
    for i, item in ipairs(value) do
      schema.prefixItems[i] = schema_of(item, job)
    end
  elseif json.is_object(value) then
    schema = {
      type = "object",
      properties = {},
      required = json.keys(value),
      additionalProperties = false,
    }
    for name, item in pairs(value) do
      schema.properties[name] = schema_of(item, job)
    end
  elseif type(value) == "number" and math.abs(value) >= 2 ^ 53 then
    job.fail "a number in 'enum' or 'const' must be under 2^53 in size"
  else
    schema = { type = value == json.null and "null" or type(value), literal = value }
  end
  job.branches[schema] = { { schema } }
  return schema
end

---@alias neap.Conjunction table[] schemas whose own keywords must all hold

---@param left neap.Conjunction[]
---@param right neap.Conjunction[]
---@param job neap.SchemaJob
---@return neap.Conjunction[] branches one for each pair
local function both(left, right, job)
  if #left * #right > MOST_BRANCHES then
    job.fail("a value has over the limit of %d alternatives", MOST_BRANCHES)
  end
  local branches = {}
  for _, one in ipairs(left) do
    for _, other in ipairs(right) do
      job.spend(1 + #one + #other)
      branches[#branches + 1] =
        table.move(other, 1, #other, #one + 1, table.move(one, 1, #one, 1, {}))
    end
  end
  return branches
end

---Notes the pairs in a `oneOf`. It is an `anyOf` if no value satisfies a pair.
---@param schema table
---@param job neap.SchemaJob
---@return table|boolean tagged a schema that requires the discriminator, as Pydantic does
local function note_rivals(schema, job)
  local name = json.is_object(schema.discriminator) and schema.discriminator.propertyName
  local tagged, choices = not is_string(name) or { required = { name } }, schema.oneOf
  for i = 1, #choices do
    job.spend(4 * i)
    for j = 1, i - 1 do
      job.rivals[#job.rivals + 1] = { choices[i], choices[j], tagged, { type = schema.type } }
    end
  end
  return tagged
end

local branches_of

---@param schemas (table|boolean)[]
---@param job neap.SchemaJob
---@param hops integer
---@return neap.Conjunction[]
local function either(schemas, job, hops)
  local branches = {}
  for _, schema in ipairs(schemas) do
    local more = branches_of(schema, job, hops)
    job.spend(#more)
    table.move(more, 1, #more, #branches + 1, branches)
  end
  return branches
end

---@param schema table|boolean
---@param job neap.SchemaJob
---@param hops integer references and combinations followed, with no value entered
---@return neap.Conjunction[] branches one of which a value must satisfy
function branches_of(schema, job, hops)
  if type(schema) == "boolean" then return { schema and {} or nil } end
  if job.branches[schema] then return job.branches[schema] end
  if hops > MOST_HOPS then
    job.fail("a $ref leads back to itself, or through over the limit of %d others", MOST_HOPS)
  end
  check_keywords(schema, job)
  local choices = { schema.anyOf } -- lists, with one schema of each to satisfy
  choices[#choices + 1] = schema["$ref"] and { resolve(schema["$ref"], job) }
  choices[#choices + 1] = schema.const ~= nil and { schema_of(schema.const, job) } or nil
  for _, part in ipairs(schema.allOf or {}) do
    choices[#choices + 1] = { part }
  end
  if schema.oneOf then
    table.insert(choices, schema.oneOf)
    table.insert(choices, { note_rivals(schema, job) })
  end
  choices[#choices + 1] = schema.enum and {}
  for i, value in ipairs(schema.enum or {}) do
    choices[#choices][i] = schema_of(value, job)
  end
  local branches = { { schema } }
  for _, schemas in ipairs(choices) do
    branches = both(branches, either(schemas, job, hops + 1), job)
  end
  job.branches[schema] = branches
  return branches
end

---@param schemas (table|boolean)[] all of which must hold
---@param job neap.SchemaJob
---@return neap.Conjunction[]
function keywords.branches(schemas, job)
  local branches = { {} }
  for _, schema in ipairs(schemas) do
    branches = both(branches, branches_of(schema, job, 0), job)
  end
  return branches
end

return keywords
