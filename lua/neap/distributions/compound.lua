-- Distributions that are made of others.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local distribution = require "neap.distributions.distribution"
local operands = require "neap.ops.operands"
local transforms = require "neap.distributions.transforms"

local ops, join = core.ops, distribution.join
local where = ops.where

local M = {}

---@param x Tensor
---@param count integer
---@return Tensor
local function sum_last(x, count)
  if count == 0 then return x end
  return x:flatten(-count, -1):sum(-1)
end

---@param d Distribution
---@param lead integer[]
---@return Tensor
local function draw_from(d, lead) return d.law.draw(d.given, lead) end

---@param name string
---@return fun(given: Given): any
local function of_base(name)
  return function(given) return given.base[name] end
end

---@param given Given
---@return integer[] the dimensions of the base's batch that join the event
local function joined(given)
  local shape = given.base.batch_shape
  return { unpack(shape, #shape - given.count + 1) }
end

---@type Law
local INDEPENDENT = {
  name = "Independent",
  fields = {
    base_dist = function(given) return given.base end,
    batch_shape = function(given)
      local shape = given.base.batch_shape
      return { unpack(shape, 1, #shape - given.count) }
    end,
    event_shape = function(given) return join(joined(given), given.base.event_shape) end,
    has_rsample = of_base "has_rsample",
    mean = of_base "mean",
    variance = of_base "variance",
  },
  draw = function(given, lead) return draw_from(given.base, join(lead, joined(given))) end,
  log_prob = function(given, x)
    distribution.check_event("Independent", x, join(joined(given), given.base.event_shape))
    return sum_last(given.base:log_prob(x), given.count)
  end,
  entropy = function(given) return sum_last(given.base:entropy(), given.count) end,
  kl = function(p, q) return sum_last(distribution.kl_divergence(p.base, q.base), p.count) end,
}

---Makes the last `count` dimensions of a batch part of the event.
---@type fun(base: Distribution, count: integer): Distribution
M.Independent = define(
  "distributions.Independent",
  "base:table count:count",
  {},
  function(base, count)
    local shape = distribution.argument("Independent", "base", base).batch_shape
    if count > #shape then
      check.fail(
        "Independent",
        "count is %.14g, but the batch has shape %s",
        count,
        check.shape_text(shape)
      )
    end
    return distribution.new(INDEPENDENT, { base = base, count = count })
  end
)

---@param given Given
---@return integer[]
local function mixture_batch(given)
  local shape = given.parts.batch_shape
  table.remove(shape)
  return operands.shape("MixtureSameFamily", { shape, given.mixture.batch_shape })
end

---@param given Given
---@return integer the dimension of the components, in their values
local function axis_of(given) return -1 - #given.parts.event_shape end

---@param given Given
---@param x Tensor with an entry for each component
---@return Tensor their weighted mean, with its dimension kept
local function blend(given, x)
  local weights = given.mixture.probs
  for _ in ipairs(given.parts.event_shape) do
    weights = weights:unsqueeze(-1)
  end
  return (weights * x):sum(axis_of(given), { keepdim = true })
end

---@param given Given
---@param x Tensor|number
---@return Tensor|number
local function for_each_part(given, x)
  distribution.check_event("MixtureSameFamily", x, given.parts.event_shape)
  return check.is_tensor(x) and (x --[[@as Tensor]]):unsqueeze(axis_of(given)) or x
end

---@type Law
local MIXTURE = {
  name = "MixtureSameFamily",
  fields = {
    mixture_distribution = function(given) return given.mixture end,
    component_distribution = function(given) return given.parts end,
    batch_shape = mixture_batch,
    event_shape = function(given) return given.parts.event_shape end,
    has_rsample = function() return false end,
    mean = function(given) return blend(given, given.parts.mean):squeeze(axis_of(given)) end,
    variance = function(given)
      local means = given.parts.mean
      local spread = given.parts.variance + (means - blend(given, means)):square()
      return blend(given, spread):squeeze(axis_of(given))
    end,
  },
  draw = function(given, lead)
    local event, batch = given.parts.event_shape, given.parts.batch_shape
    local ids = draw_from(given.mixture, lead)
    for _ = 0, #event do
      ids = ids:unsqueeze(-1)
    end
    local all = draw_from(given.parts, join(lead, { batch[#batch] }))
    return all:gather(#lead + 1, ids:expand(join(lead, { 1 }, event))):squeeze(#lead + 1)
  end,
  log_prob = function(given, x)
    return (given.parts:log_prob(for_each_part(given, x)) + given.mixture.logits):logsumexp(-1)
  end,
  cdf = function(given, x)
    return blend(given, given.parts:cdf(for_each_part(given, x))):squeeze(-1)
  end,
}

---A Categorical picks among the last dimension of a batch of components.
---@type fun(mixture: Distribution, components: Distribution): Distribution
M.MixtureSameFamily = define(
  "distributions.MixtureSameFamily",
  "mixture:table components:table",
  {},
  function(mixture, parts)
    local name = "MixtureSameFamily"
    local kind = distribution.argument(name, "mixture", mixture).law.name
    if kind ~= "Categorical" then
      check.fail(name, "mixture is a %s; it must be a Categorical", kind)
    end
    local count, shape =
      mixture.probs:size(-1), distribution.argument(name, "components", parts).batch_shape
    if shape[#shape] ~= count then
      local format = "the components' batch has shape %s; its last size must be the mixture's %d"
      check.fail(name, format, check.shape_text(shape), count)
    end
    local given = { mixture = mixture, parts = parts }
    mixture_batch(given)
    return distribution.new(MIXTURE, given)
  end
)

---The base's batch, widened by the parameters of the transforms.
---@param given Given
---@return integer[]
local function transformed_batch(given)
  local name, event = "TransformedDistribution", given.base.event_shape
  local shapes = { join(given.base.batch_shape, event) }
  for _, t in ipairs(given.transforms) do
    for _, x in ipairs { t.loc, t.scale } do
      shapes[#shapes + 1] = check.is_tensor(x) and (x --[[@as Tensor]]).shape or nil
    end
  end
  local shape = operands.shape(name, shapes)
  for d = #event, 1, -1 do
    if table.remove(shape) ~= event[d] then check.fail(name, "a transform widens the event") end
  end
  return shape
end

---@param given Given
---@param y Tensor|number
---@return Tensor
local function transformed_log_prob(given, y)
  local dims = #given.base.event_shape
  check.argument("TransformedDistribution", "the value", "tensor", y)
  ---@cast y Tensor
  distribution.check_event("TransformedDistribution", y, given.base.event_shape)
  local total = 0 ---@type Tensor|number
  for i = #given.transforms, 1, -1 do
    local t = given.transforms[i]
    local is_outside = y:lt(t.map.range[1]):logical_or(y:gt(t.map.range[2]))
    y = t:inv(where(is_outside, 0.5, y))
    total = total - where(is_outside, math.huge, t:log_abs_det_jacobian(y))
  end
  local inner = given.base:log_prob(y)
  return check.is_tensor(total) and inner + sum_last(total --[[@as Tensor]], dims) or inner
end

---@type Law
local TRANSFORMED = {
  name = "TransformedDistribution",
  fields = {
    base_dist = function(given) return given.base end,
    batch_shape = transformed_batch,
    event_shape = of_base "event_shape",
    has_rsample = of_base "has_rsample",
  },
  draw = function(given, lead)
    local x = draw_from(given.base, lead)
    for _, t in ipairs(given.transforms) do
      x = t(x)
    end
    return x
  end,
  log_prob = transformed_log_prob,
  kl = function(p, q)
    for i = 1, math.max(#p.transforms, #q.transforms) do
      local a, b = p.transforms[i], q.transforms[i]
      if not (a and b and a.map == b.map and a.loc == b.loc and a.scale == b.scale) then
        check.fail("kl_divergence", "the two distributions must have the same transforms")
      end
    end
    local shape = operands.shape("kl_divergence", { transformed_batch(p), transformed_batch(q) })
    return distribution.kl_divergence(p.base, q.base):expand(shape)
  end,
}

---@type fun(base: Distribution, transforms: Transform|Transform[]): Distribution
M.TransformedDistribution = define(
  "distributions.TransformedDistribution",
  "base:table transforms:table",
  {},
  function(base, list)
    local name = "TransformedDistribution"
    local given = { base = distribution.argument(name, "base", base), transforms = {} }
    for i, t in ipairs(getmetatable(list) and { list } or list) do
      given.transforms[i] = transforms.argument(name, t)
    end
    transformed_batch(given)
    return distribution.new(TRANSFORMED, given)
  end
)

return M
