-- The rotary positions in a config.json. Transformers 4 wrote rope_theta and rope_scaling, and 5
-- writes rope_parameters. Both read the older spelling.
local check = require "neap.base.check"
local fields = require "neap.models.config.fields"
local json = require "neap.io.json"
local rotary = require "neap.nn.rotary"

local check_fixed, filled, given, read =
  fields.check_fixed, fields.filled, fields.given, fields.read

local rope = {}

local ORIGINAL, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
local PHI_CONTEXT = 4096 -- unless its config says

---@param stretch number
---@param original integer
---@return number attention_factor of longrope, unless it is given
local function usual_gain(stretch, original)
  return stretch > 1 and math.sqrt(1 + math.log(stretch) / math.log(original)) or 1
end

---From each rope_type to `rope_scaling`.
---@type table<string, fun(path: string, own: table, published: table, context: integer): table?>
local READERS = { default = function() return nil end }

function READERS.linear(path, own) return { linear = read(path, "factor", "amount", own.factor) } end

function READERS.llama3(path, own, published, context)
  local scaling = { [ORIGINAL] = given(published[ORIGINAL]) or own[ORIGINAL] or context }
  for _, key in ipairs(rotary.SCALING) do
    scaling[key] = read(path, key, "amount", scaling[key] or own[key])
  end
  return scaling
end

function READERS.longrope(path, own, published, context)
  local original = read(path, ORIGINAL, "size", published[ORIGINAL] or PHI_CONTEXT)
  local stretch = read(path, "factor", "amount", given(own.factor) or context / original)
  local gain = given(own.attention_factor) or usual_gain(stretch, original)
  return {
    factors = read(path, "short_factor", "numbers", own.short_factor),
    long_factors = read(path, "long_factor", "numbers", own.long_factor),
    attention_factor = read(path, "attention_factor", "amount", gain),
    [ORIGINAL] = original,
  }
end
READERS.su = READERS.longrope

---@param path string
---@param published table
---@param kinds string[] the rope_types that the family has
---@param options table which gains rope_base, rope_scaling, and with longrope among those, rope_dim
function rope.read(path, published, kinds, options)
  local field = filled(published.rope_scaling) and "rope_scaling" or "rope_parameters"
  local own = read(path, field, "table", filled(published[field]) or {})
  for key, value in pairs(own) do
    if json.is_object(value) then check_fixed(path, field .. "." .. key, value, {}) end
  end
  local kind = given(own.rope_type) or given(own.type)
  check_fixed(path, field .. ".rope_type", kind, { "default", unpack(kinds) })
  local base = given(own.rope_theta) or given(published.rope_theta) or 1e4
  if type(base) ~= "number" or base <= 0 then
    check.fail("load", "%s: rope_theta must be a number above 0", path)
  end
  options.rope_base = base
  options.rope_scaling = READERS[filled(kind) or "default"](path, own, published, options.context)
  if kinds[1] ~= "longrope" then return check_fixed(path, PARTIAL, own[PARTIAL], { 1 }) end
  local head = options.head_dim or options.width / options.heads
  local share = read(path, PARTIAL, "share", given(own[PARTIAL]) or given(published[PARTIAL]) or 1)
  local turned, scaling = math.floor(head * share), options.rope_scaling
  if turned % 2 ~= 0 or turned == 0 then check_fixed(path, PARTIAL, share, { 1 }) end
  if scaling and (#scaling.factors ~= turned / 2 or #scaling.long_factors ~= turned / 2) then
    check.fail("load", "%s: short_factor and long_factor need %d numbers each", path, turned / 2)
  end
  options.rope_dim = share < 1 and turned or nil
end

---@param c table<string, any> a model's options
---@param published table
---@return table
local function write_longrope(c, published)
  local scaling = c.rope_scaling
  local own =
    { type = "longrope", short_factor = scaling.factors, long_factor = scaling.long_factors }
  local original, gain = scaling[ORIGINAL], scaling.attention_factor or 1
  if gain ~= usual_gain((c.context or PHI_CONTEXT) / original, original) then
    own.attention_factor = json.float(gain)
  end
  published[ORIGINAL] = original
  return own
end

---@param class string
---@param c table<string, any> a model's options
---@param kinds string[] the rope_types that its family has
---@param published table
function rope.write(class, c, kinds, published)
  local scaling, head = c.rope_scaling, c.head_dim
  published.rope_theta, published.rope_scaling = json.float(c.rope_base), nil
  if c.rope_dim or published[PARTIAL] then -- Transformers rounds the product down
    local share = (c.rope_dim or head) / head
    published[PARTIAL] = json.float(head * share < (c.rope_dim or head) and share + 1e-9 or share)
  end
  if not scaling then return end
  local kind = scaling.linear and "linear" or scaling.long_factors and "longrope" or "llama3"
  if scaling.factors and not scaling.long_factors then
    check.fail("save", "Transformers has no place for the factors of rope_scaling")
  elseif kind ~= kinds[1] and kind ~= kinds[2] then
    check.fail("save", "neap writes no %s with a rope_scaling of the kind %s", class, kind)
  elseif kind == "longrope" then
    published.rope_scaling = write_longrope(c, published)
    return
  end
  published.rope_scaling = { rope_type = kind }
  for key, value in pairs(scaling.linear and { factor = scaling.linear } or scaling) do
    published.rope_scaling[key] = key:find "factor$" and json.float(value) or value
  end
end

return rope
