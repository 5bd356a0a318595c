-- What all distributions share: their methods and fields, which hand over to a `Law`.
local check = require "neap.base.check"
local define = require "neap.base.define"
local neap = require "neap.ops"

local M = {}

---@alias Given table<string, any> what a distribution was made from

---One kind of distribution. All its functions compute from what was given, and keep nothing, so a
---distribution follows parameters that are changed in place.
---@class Law
---@field name string
---@field fields table<string, fun(given: Given): any> with batch_shape, event_shape and has_rsample
---@field draw fun(given: Given, lead: integer[]): Tensor the batch's shape broadcasts to `lead`
---@field log_prob fun(given: Given, value: Tensor|number): Tensor
---@field entropy? fun(given: Given): Tensor
---@field cdf? fun(given: Given, value: Tensor|number): Tensor
---@field icdf? fun(given: Given, value: Tensor|number): Tensor
---@field kl? fun(p: Given, q: Given): Tensor

---@class Distribution
---@field law Law
---@field given Given
---@field batch_shape integer[]
---@field event_shape integer[]
---@field has_rsample boolean
---@field mean Tensor
---@field variance Tensor
---@field stddev Tensor
---@field log_prob fun(self: Distribution, value: Tensor|number): Tensor
---@field cdf fun(self: Distribution, value: Tensor|number): Tensor
---@field icdf fun(self: Distribution, value: Tensor|number): Tensor
---@field entropy fun(self: Distribution): Tensor
---@field [string] any
local Distribution = {}

local metatable = {}

---@param law Law
---@param given Given
---@return Distribution
function M.new(law, given) return setmetatable({ law = law, given = given }, metatable) end

---@param name string of the function
---@param what string the argument
---@param value any
---@return Distribution
function M.argument(name, what, value)
  if getmetatable(value) == metatable then return value end
  return check.fail(name, "%s must be a distribution, not %s", what, check.describe(value))
end

---@param ... any[] such as shapes
---@return any[]
function M.join(...)
  local all = {}
  for _, shape in ipairs { ... } do
    for _, size in ipairs(shape) do
      all[#all + 1] = size
    end
  end
  return all
end

---Raises unless a value's shape ends with the event's.
---@param name string
---@param value Tensor|number
---@param event integer[]
---@return integer[] the dimensions before those
function M.check_event(name, value, event)
  local shape = check.is_tensor(value) and (value --[[@as Tensor]]).shape or {}
  local text = check.shape_text(shape)
  for d = #event, 1, -1 do
    if table.remove(shape) ~= event[d] then
      check.fail(name, "the value has shape %s; it must end with %s", text, check.shape_text(event))
    end
  end
  return shape
end

---@param name string
---@param d any
---@return Law
local function law_of(name, d)
  if getmetatable(d) == metatable then return d.law end
  return check.fail(name, "call it with a colon, as in d:%s(...)", name)
end

---@param name string
---@param d Distribution
---@param shape integer[]?
---@return Tensor
local function draw(name, d, shape)
  local law = law_of(name, d)
  for _, size in ipairs(shape or {}) do
    if size < 0 then check.fail(name, "the shape has the negative size %.14g", size) end
  end
  return law.draw(d.given, M.join(shape or {}, d.batch_shape))
end

---@type fun(d: Distribution, shape: integer[]|integer?, ...: integer): Tensor
Distribution.sample = define(
  "sample",
  "d:table shape:shape?",
  {},
  function(d, shape) return neap.no_grad(draw, "sample", d, shape) end
)

---A sample through which gradients reach the parameters.
---@type fun(d: Distribution, shape: integer[]|integer?, ...: integer): Tensor
Distribution.rsample = define("rsample", "d:table shape:shape?", {}, function(d, shape)
  local law = law_of("rsample", d)
  if not d.has_rsample then check.fail("rsample", "this %s has none; use sample", law.name) end
  return draw("rsample", d, shape)
end)

for name, signature in pairs {
  log_prob = "value:value",
  cdf = "value:value",
  icdf = "value:value",
  entropy = "",
} do
  Distribution[name] = define(name, "d:table " .. signature, {}, function(d, value)
    local law = law_of(name, d)
    if not law[name] then check.fail(name, "%s has none", law.name) end
    return law[name](d.given, signature ~= "" and (value == true and 1 or value or 0) or nil)
  end)
end

local MOMENTS = { mean = true, variance = true, stddev = true }

---@type fun(d: Distribution, key: string): any
local field = define("distribution", "d:table key:string", {}, function(d, key)
  local get = d.law.fields[key == "stddev" and "variance" or key]
  if not get then check.fail("distribution", "%s has no %s", d.law.name, key) end
  return key == "stddev" and get(d.given):sqrt() or get(d.given)
end)

---@param d Distribution
---@param key any
---@return any
function metatable.__index(d, key)
  if d.law.fields[key] or MOMENTS[key] then return field(d, key) end
  return Distribution[key]
end

---@param d Distribution
---@param key any
function metatable.__newindex(d, key)
  check.fail(d.law.name, "cannot set %s; make another distribution", check.describe(key))
end

---@param d Distribution
---@return string
function metatable.__tostring(d)
  local batch, event = check.shape_text(d.batch_shape), check.shape_text(d.event_shape)
  return ("%s with batch %s and event %s"):format(d.law.name, batch, event)
end

---@type fun(p: Distribution, q: Distribution): Tensor
M.kl_divergence = define("distributions.kl_divergence", "p:table q:table", {}, function(p, q)
  local name = "distributions.kl_divergence"
  local law, other = M.argument(name, "p", p).law, M.argument(name, "q", q).law
  if law ~= other or not law.kl then
    check.fail(name, "there is no formula for %s and %s", law.name, other.name)
  end
  local a, b = check.shape_text(p.event_shape), check.shape_text(q.event_shape)
  if a ~= b then check.fail(name, "the events have shapes %s and %s", a, b) end
  return law.kl(p.given, q.given)
end)

return M
