-- Random draws with parameters. Each is made in float64, and rounded once.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local operands = require "neap.ops.operands"
local variates = require "neap.ops.variates"

local where = core.ops.where

---@class neap.draws
local M = {}

---@param name string
---@param what string
---@param kind string see `check.argument`
---@param value Tensor|number which is checked if it is a number
local function check_number(name, what, kind, value)
  if not check.is_tensor(value) then check.argument(name, what, kind, value) end
end

---Defines a draw for each element of its arguments, which broadcast.
---@param name string
---@param kinds string the arguments, each with the kind that it must be if it is a number
---@param draw fun(...: Tensor): Tensor
---@return fun(...: Tensor|number): Tensor
local function each_element(name, kinds, draw)
  return define(name, (kinds:gsub(":%a+", ":value")), {}, function(...)
    local values = {}
    for what, kind in kinds:gmatch "(%w+):(%a+)" do
      local value = select(#values + 1, ...)
      check_number(name, what, kind, value)
      values[#values + 1] = check.is_tensor(value) and value:detach() or value
    end
    local tensors, result = operands.alike(name, values)
    return draw(unpack(tensors)):to(result)
  end)
end

---@type fun(p: Tensor|number): Tensor
M.bernoulli = each_element("bernoulli", "p:share", variates.bernoulli)

---@type fun(rate: Tensor|number): Tensor
M.poisson = each_element("poisson", "rate:amount", variates.poisson)

---@type fun(count: Tensor|integer, p: Tensor|number): Tensor
M.binomial = each_element("binomial", "count:count p:share", variates.binomial)

---@type fun(mean: Tensor|number, std: Tensor|number): Tensor
M.normal = each_element(
  "normal",
  "mean:number std:amount",
  function(mean, std) return where(std:ge(0), mean + std * variates.normal(mean), 0 / 0) end
)

---Defines a draw that overwrites a float tensor. It is given a float64 tensor of that shape.
---@param name string
---@param signature string after "x"
---@param options table<string, any>
---@param draw fun(like: Tensor, ...): Tensor
---@return fun(x: Tensor, ...): Tensor
local function filling(name, signature, options, draw)
  return define(name, "x " .. signature, options, function(x, ...)
    if not dtype.is_float(x.dtype) then check.fail(name, "x is %s; it must be a float", x.dtype) end
    return x:copy_(draw(operands.widen(0, x.device):expand(x.shape), ...))
  end)
end

---@param name string
---@param what string
---@param value number
---@return number
local function positive(name, what, value)
  if value > 0 then return value end
  return check.fail(name, "%s is %.14g; it must be above 0", what, value)
end

---@type fun(x: Tensor, options: { from: number?, to: number? }?): Tensor
M.uniform_ = define("uniform_", "x", { from = 0, to = 1 }, function(x, options)
  local from, to = options.from, options.to
  if not dtype.is_float(x.dtype) then
    check.fail("uniform_", "x is %s; it must be a float", x.dtype)
  elseif not (from <= to and to - from < math.huge) then
    check.fail("uniform_", "%.14g to %.14g is not a finite range", from, to)
  end
  local y = (from + (to - from) * variates.uniform(x)):to(x.dtype)
  return x:copy_(where(y:ge(to), from, y)) -- rounding may reach the end that is left out
end)

---@type fun(x: Tensor, options: { mean: number?, std: number? }?): Tensor
M.normal_ = filling(
  "normal_",
  "",
  { mean = 0, std = { "amount", 1 } },
  function(like, options) return options.mean + options.std * variates.normal(like) end
)

---@type fun(x: Tensor, options: { mean: number?, std: number? }?): Tensor
M.log_normal_ = filling(
  "log_normal_",
  "",
  { mean = 1, std = { "amount", 2 } },
  function(like, options) return (options.mean + options.std * variates.normal(like)):exp() end
)

---@type fun(x: Tensor, options: { lambd: number? }?): Tensor
M.exponential_ = filling(
  "exponential_",
  "",
  { lambd = 1 },
  function(like, options)
    return variates.exponential(like) / positive("exponential_", "lambd", options.lambd)
  end
)

---@type fun(x: Tensor, options: { median: number?, sigma: number? }?): Tensor
M.cauchy_ = filling(
  "cauchy_",
  "",
  { median = 0, sigma = 1 },
  function(like, options)
    return options.median + positive("cauchy_", "sigma", options.sigma) * variates.cauchy(like)
  end
)

---How many trials it takes to succeed once.
---@type fun(x: Tensor, p: number): Tensor
M.geometric_ = define("geometric_", "x p:share", {}, function(x, p)
  local rate = -operands.widen(-positive("geometric_", "p", p), x.device):log1p()
  return x:copy_((variates.exponential(x) / rate):floor() + 1)
end)

---@type fun(x: Tensor, p: Tensor|number?): Tensor
M.bernoulli_ = define("bernoulli_", "x p:value?", {}, function(x, p)
  check_number("bernoulli_", "p", "share", p == nil and 0.5 or p)
  return x:copy_(variates.bernoulli(operands.widen(p or 0.5, x.device):detach():expand(x.shape)))
end)

return M
