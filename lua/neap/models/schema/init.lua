-- Compiles a JSON schema into rules, each a list of the shapes that a value may have.
local Parser = require "neap.models.schema.parser"
local check = require "neap.base.check"
local json = require "neap.io.json"
local keywords = require "neap.models.schema.keywords"
local shapes = require "neap.models.schema.shapes"

local MOST_BYTES, MOST_DEPTH, MOST_WORK = 2 ^ 18, 128, 2 ^ 20
local MOST_KEPT = 8 -- compiled schemas

---@class neap.Rule
---@field [integer] neap.Shape
---@field has table<neap.Shape, boolean>
---@field schemas (table|boolean)[] all of which a value satisfies
---@field height number the least of its shapes'
---@field id integer

---@class neap.SchemaJob
---@field root table|boolean
---@field branches table<table, neap.Conjunction[]> of each schema met so far
---@field rivals (table|boolean)[][] lists of schemas, which no value may satisfy together
---@field rules neap.Rule[]
---@field rule fun(schemas: (table|boolean)[]): neap.Rule whose shapes come later, for recursion's sake
---@field once fun(key: string, make: function): any
---@field spend fun(work: number)
---@field fail fun(format: string, ...): any

---@param root table|boolean
---@param fail fun(format: string, ...): any
---@return neap.SchemaJob
local function new_job(root, fail)
  local job, made, work =
    { root = root, branches = {}, rivals = {}, rules = {}, fail = fail }, {}, 0
  function job.spend(more)
    work = work + more
    if work > MOST_WORK then
      fail "it is too complex: compiling it takes over the limit of 2^20 steps"
    end
  end
  function job.once(key, make)
    if made[key] == nil then made[key] = make() end
    return made[key]
  end
  function job.rule(given)
    local by_name, schemas = {}, {}
    for _, schema in ipairs(given) do
      by_name[tostring(schema)] = schema
    end
    by_name["true"] = nil
    local names = check.sorted_keys(by_name)
    for i, name in ipairs(names) do
      schemas[i] = by_name[name]
    end
    return job.once("rule " .. table.concat(names), function()
      job.spend(16)
      local rule = { schemas = schemas, has = {}, height = math.huge, id = #job.rules + 1 }
      job.rules[rule.id] = rule
      return rule
    end)
  end
  return job
end

---@param shape neap.Shape an array or an object
---@return number height by what is known of its rules
local function height_of(shape)
  local inner = 0
  for _, property in ipairs(shape.properties or {}) do
    if property.is_required then inner = math.max(inner, property.rule.height) end
  end
  for i = 1, shape.prefix and math.min(shape.least, #shape.prefix + 1) or 0 do
    inner = math.max(inner, (shape.prefix[i] or shape.rest).height)
  end
  return inner < Parser.MOST_DEPTH and inner + 1 or math.huge
end

---@param rules neap.Rule[]
local function measure(rules)
  repeat
    local has_changed = false
    for i = #rules, 1, -1 do
      local rule = rules[i]
      for _, shape in ipairs(rule) do
        if not shape.start then shape.height = height_of(shape) end
        if shape.height < rule.height then
          rule.height, has_changed = shape.height, true
        end
      end
    end
  until not has_changed
end

---@param job neap.SchemaJob
---@return neap.Rule
local function compile(job)
  local root, overlaps = job.rule { job.root }, {}
  for _, rule in ipairs(job.rules) do -- which grows meanwhile
    for _, branch in ipairs(keywords.branches(rule.schemas, job)) do
      job.spend(4 * #branch)
      for _, shape in ipairs(shapes.of(branch, job)) do
        rule[#rule + 1], rule.has[shape] = not rule.has[shape] and shape or nil, true
      end
    end
    for i = #overlaps + 1, #job.rivals do
      overlaps[i] = job.rule(job.rivals[i])
    end
  end
  measure(job.rules)
  for _, rule in ipairs(overlaps) do
    if rule.height < math.huge then
      job.fail "'oneOf' is supported only where no value fits two of its schemas; use 'anyOf'"
    end
  end
  if root.height == math.huge then job.fail "no document within the limits satisfies it" end
  return root
end

---@param value any
---@param depth integer
---@param room integer
---@return integer room that is left, at a byte for each value; below 0 if it is too large or deep
local function room_after(value, depth, room)
  if depth > MOST_DEPTH then return -1 end
  room = room - (type(value) == "string" and #value or 1)
  for key, item in pairs(type(value) == "table" and value or {}) do
    if room < 0 then break end
    room = room_after(item, depth + 1, room - (type(key) == "string" and #key or 0))
  end
  return room
end

---@type { text: string, parser: neap.Parser }[] the latest first
local kept = {}

---@param caller string
---@param schema table|string
---@return neap.Parser
return function(caller, schema)
  local function fail(format, ...) return check.fail(caller, "the schema: " .. format, ...) end
  local function check_size(value)
    if room_after(value, 0, MOST_BYTES) < 0 then
      fail("it is over the limit of 256 KiB, or of %d levels", MOST_DEPTH)
    end
    return value
  end
  local text = type(check_size(schema)) == "string" and schema or json.encode(schema)
  for i, entry in ipairs(kept) do
    if entry.text == text then
      table.insert(kept, 1, table.remove(kept, i))
      return entry.parser
    end
  end
  local root, cause = json.decode(check_size(text))
  if root == nil then fail("it is not JSON: %s", cause) end
  if type(root) ~= "boolean" and not json.is_object(root) then fail "it must be an object" end
  table.insert(
    kept,
    1,
    { text = text, parser = Parser.new(compile(new_job(check_size(root), fail))) }
  )
  kept[MOST_KEPT + 1] = nil
  return kept[1].parser
end
