-- Makes a kind of distribution from formulas in its parameters.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local distribution = require "neap.distributions.distribution"
local dtype = require "neap.base.dtype"
local levels = require "neap.base.levels"
local operands = require "neap.ops.operands"
local tracing = require "neap.base.tracing"

local ops, join = core.ops, distribution.join

---A distribution's parameters by name, as tensors of the working dtype. All but matrices have the
---batch's shape. One that is outside its domain is NaN.
---@class Parameters
---@field dtype string of the result
---@field tiny number its least normal number
---@field eps number the gap below 1 in it
---@field numbers table<string, number> those that were given as numbers
---@field batch integer[]
---@field event integer[]
---@field [string] Tensor

---@alias Parameter { [1]: string, [2]: Domain, [3]: number? } the last is a default

---@class Family
---@field name string
---@field parameters Parameter[] the arguments in order
---@field choices Parameter[]? of which one follows: the first as an argument, or any as an option
---@field holds? fun(p: Parameters): Tensor a condition on the parameters together
---@field condition string? that in words
---@field is_wide boolean? it works in float64, since its terms cancel
---@field is_discrete boolean?
---@field has_ids boolean? its values are positions in the last dimension of its parameter
---@field support Domain?
---@field draw fun(p: Parameters, lead: integer[]): Tensor
---@field log_prob fun(p: Parameters, x: Tensor): Tensor
---@field fields table<string, fun(p: Parameters): Tensor>?
---@field [string] function entropy, mean, variance, cdf, icdf and kl, where it has them

---@param family Family
---@param given Given
---@return integer[] batch
---@return integer[] vector the size of the last dimension, if a parameter has one
local function shapes_of(family, given)
  local batches, vectors = {}, {}
  for i, value in ipairs(given.values) do
    local name, dims = given.parameters[i][1], given.parameters[i][2].dims or 0
    local shape = check.is_tensor(value) and value.shape or {}
    vectors[1] = dims > 0 and (vectors[1] or shape[#shape]) or vectors[1]
    for _ = 1, dims do
      if table.remove(shape) ~= (vectors[1] or 0) or vectors[1] == 0 then
        local format = "%s has shape %s; its last %d dimension(s) must have one size%s"
        local text = check.shape_text(check.is_tensor(value) and value.shape or {})
        check.fail(
          family.name,
          format,
          name,
          text,
          dims,
          i > 1 and ", that of the event" or " above 0"
        )
      end
    end
    batches[i] = shape
  end
  return operands.shape(family.name, batches), vectors
end

---@param family Family
---@param given Given
---@param others (Tensor|number)[]? that share in the choice of dtype and device
---@param lead integer[]? in place of the batch's shape
---@return Parameters
local function prepare(family, given, others, lead)
  local result, device = operands.result(family.name, join(given.values, others or {}))
  result, device = given.dtype or result, given.device or device
  local batch, vector = shapes_of(family, given)
  local p = { dtype = result, batch = lead or batch, event = family.has_ids and {} or vector }
  p.numbers, p.eps, p.tiny = {}, dtype.spacing(result)
  local working = family.is_wide and "float64" or dtype.compute(result)
  for i, x in ipairs(given.values) do
    local name, domain = given.parameters[i][1], given.parameters[i][2]
    if not check.is_tensor(x) then
      p.numbers[name], x = x, ops.full(x, working, device)
    elseif domain.is_wide then
      x = x:to(working)
    else
      x = ops.where(domain.holds(x:to(working)), x:to(working), 0 / 0)
    end
    p[name] = domain.dims == 2 and x or x:expand(join(p.batch, domain.dims and vector or {}))
  end
  if family.holds then
    local first = given.parameters[1][1]
    p[first] = ops.where(family.holds(p), p[first], 0 / 0)
  end
  return p
end

---The parameters, and a value to go with them.
---@param family Family
---@param given Given
---@param value Tensor|number
---@return Parameters
---@return Tensor
local function prepare_with(family, given, value)
  local p = prepare(family, given, { value })
  local like = p[given.parameters[1][1]]
  local kind = family.has_ids and "int64" or like.dtype
  if not check.is_tensor(value) then
    check.argument(family.name, "the value", family.has_ids and "whole" or "number", value)
    value = ops.full(value, kind, like.device)
  end
  ---@cast value Tensor
  local shape = distribution.check_event(family.name, value, p.event)
  value = value:expand(join(operands.shape(family.name, { shape, p.batch }), p.event))
  return p, family.has_ids and value or value:to(kind)
end

---It is -inf outside the support, where the formula sees a harmless value and gives no gradient.
---@param family Family
---@param p Parameters
---@param x Tensor
---@return Tensor
local function log_prob(family, p, x)
  if not family.support then return family.log_prob(p, x) end
  local is_kept = family.support.holds(x, p)
  local y =
    family.log_prob(p, ops.where(is_kept:logical_or(x:isnan()), x, family.is_discrete and 0 or 0.5))
  return ops.where(is_kept:reshape(y.shape):logical_or(y:isnan()), y, -math.huge)
end

---@param family Family
---@return table<string, fun(given: Given): any>
local function fields_of(family)
  local formulas = { mean = family.mean, variance = family.variance }
  for _, parameter in ipairs(join(family.parameters, family.choices or {})) do
    formulas[parameter[1]] = function(p) return p[parameter[1]] end
  end
  for name, formula in pairs(family.fields or {}) do
    formulas[name] = formula
  end
  local fields = {
    batch_shape = function(given) return (shapes_of(family, given)) end,
    event_shape = function(given)
      return family.has_ids and {} or select(2, shapes_of(family, given))
    end,
    has_rsample = function() return not family.is_discrete end,
  }
  for name, formula in pairs(formulas) do
    fields[name] = function(given)
      local p = prepare(family, given)
      return formula(p):to(p.dtype)
    end
  end
  return fields
end

---@param family Family
---@return Law
local function law_of(family)
  local law = { name = family.name, fields = fields_of(family) } ---@type table<string, any>
  function law.draw(given, lead)
    local p = prepare(family, given, nil, not family.has_ids and lead or nil)
    return family.draw(p, lead):to(family.has_ids and "int64" or p.dtype)
  end
  function law.log_prob(given, value)
    local p, x = prepare_with(family, given, value)
    return log_prob(family, p, x):to(p.dtype)
  end
  for _, name in ipairs { "cdf", "icdf" } do
    law[name] = family[name]
      and function(given, value)
        local p, x = prepare_with(family, given, value)
        if name == "icdf" then x = ops.where(x:ge(0):logical_and(x:le(1)), x, 0 / 0) end
        return family[name](p, x):to(p.dtype)
      end
  end
  law.entropy = family.entropy
    and function(given)
      local p = prepare(family, given)
      return family.entropy(p):to(p.dtype)
    end
  law.kl = family.kl
    and function(first, second)
      local batches = { shapes_of(family, first), (shapes_of(family, second)) }
      local lead = operands.shape(family.name, batches)
      local a, b = select(2, shapes_of(family, first))[1], select(2, shapes_of(family, second))[1]
      if a ~= b then check.fail(family.name, "the distributions have %d and %d classes", a, b) end
      local p = prepare(family, first, second.values, lead)
      return family.kl(p, prepare(family, second, first.values, lead)):to(p.dtype)
    end
  return law
end

---Raises if a parameter is outside its domain. Tensors are read only where that is possible.
---@param family Family
---@param given Given
---@param reads boolean
local function validate(family, given, reads)
  shapes_of(family, given)
  for i, value in ipairs(given.values) do
    local name, domain = given.parameters[i][1], given.parameters[i][2]
    if not check.is_tensor(value) and not domain.takes(value) then
      check.fail(family.name, "%s is %.14g; it must be %s", name, value, domain.text)
    elseif reads and check.is_tensor(value) and not domain.holds(value:detach()):all():item() then
      check.fail(family.name, "the elements of %s must be %s", name, domain.text)
    end
  end
  if reads and family.holds and not family.holds(prepare(family, given)):all():item() then
    check.fail(family.name, "%s", family.condition)
  end
end

---Sorts a constructor's arguments.
---@param family Family
---@param values any[]
---@param options table<string, any>
---@return Given
local function gather(family, values, options)
  local given = { parameters = join(family.parameters), values = {} } ---@type Given
  local names, last = {}, #family.parameters + 1
  for i, parameter in ipairs(family.parameters) do
    values[i] = values[i] or parameter[3]
  end
  if family.choices and values[last] ~= nil then given.parameters[last] = family.choices[1] end
  for i, choice in ipairs(family.choices or {}) do
    names[i] = choice[1]
    if options[choice[1]] ~= nil then
      table.insert(given.parameters, choice)
      values[last] = options[choice[1]]
    end
  end
  if family.choices and #given.parameters ~= last then
    check.fail(family.name, "give exactly one of %s", table.concat(names, ", "))
  end
  local result, device = operands.result(family.name, { unpack(values, 1, #given.parameters) })
  for i, parameter in ipairs(given.parameters) do
    local value = values[i]
    if type(value) == "table" then
      value = core.from_table(value, options.dtype or result):to(options.device or device)
    elseif not check.is_tensor(value) then
      check.argument(family.name, parameter[1], "number", value)
    elseif options.dtype or options.device then
      check.fail(family.name, "dtype and device are for numbers and lists; a tensor has its own")
    end
    given.values[i] = value
  end
  if options.dtype and not dtype.spacing(options.dtype) then
    check.fail(family.name, "dtype is '%s'; it must be a float of 16 bits or more", options.dtype)
  end
  given.dtype, given.device = options.dtype, options.device and core.describe(options.device)
  return given
end

---@param family Family
---@return fun(...: Tensor|number|table): Distribution
return function(family)
  local law, signature = law_of(family), ""
  local options = { dtype = { "string" }, device = { "string" }, validate_args = true }
  for _, parameter in ipairs(family.parameters) do
    signature = ("%s%s:several%s "):format(signature, parameter[1], parameter[3] and "?" or "")
  end
  for i, choice in ipairs(family.choices or {}) do
    signature = i == 1 and signature .. choice[1] .. ":several?" or signature
    options[choice[1]] = { "several" }
  end
  local read = check.signature("distributions." .. family.name, signature, options)
  local verify = define(
    "distributions." .. family.name,
    "d:table reads:boolean",
    {},
    function(d, reads) validate(family, d.given, reads) end
  )
  local function make(...)
    local values = { read(...) }
    local chosen = values[#family.parameters + (family.choices and 2 or 1)]
    local d = distribution.new(law, gather(family, values, chosen))
    verify(d, chosen.validate_args and not (tracing.current or levels.are_open "vmap"))
    return d
  end
  core.name_function(make, "distributions." .. family.name)
  return make
end
