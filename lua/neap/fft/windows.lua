-- Windows for spectral analysis, worked out in float64.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local special = require "neap.special"

local ops = core.ops

---@class neap.windows
local M = {}

---@class WindowOptions: MakeOptions
---@field periodic boolean? false for a symmetric window

---A periodic window is a symmetric one with a last point that is left out.
---@param name string
---@param spec table<string, any> its own options
---@param formula fun(k: Tensor, span: integer, options: table<string, any>, terms: number[]): Tensor
---at the points `k` of a window that reaches from 0 to `span`
---@param more string? of the signature
---@return function
local function window(name, spec, formula, more)
  spec.periodic, spec.dtype, spec.device, spec.requires_grad = true, "float32", "cpu", false
  return define(name, "n:count " .. (more or ""), spec, function(n, terms, options)
    options = options or terms
    if not dtype.is_float(options.dtype) then
      check.fail(name, "dtype must be a float, not %s", options.dtype)
    end
    local k = ops.ramp(0, 1, "float64", options.device, n)
    local x = n > 1 and formula(k, options.periodic and n or n - 1, options, terms) or k + 1
    x = x:to(options.dtype)
    x.requires_grad = options.requires_grad
    return x
  end)
end

---terms[1] - terms[2] cos(t) + terms[3] cos(2t) and so on, as t goes once round.
---@param k Tensor
---@param span integer
---@param terms number[]
---@return Tensor
local function cosines(k, span, terms)
  local sum = k:zeros_like()
  for i, term in ipairs(terms) do
    sum = sum + (k * (2 * math.pi * (i - 1) / span)):cos() * (i % 2 == 1 and term or -term)
  end
  return sum
end

---@alias PlainWindow fun(n: integer, options: WindowOptions?): Tensor

---@param name string
---@param terms number[]
---@return PlainWindow
local function of_cosines(name, terms)
  return window(name, {}, function(k, span) return cosines(k, span, terms) end)
end

---@type PlainWindow
M.hann_window = of_cosines("hann_window", { 0.5, 0.5 })
---@type PlainWindow
M.blackman_window = of_cosines("blackman_window", { 0.42, 0.5, 0.08 })
---@type PlainWindow
M.nuttall_window = of_cosines("nuttall_window", { 0.3635819, 0.4891775, 0.1365995, 0.0106411 })

---@type fun(n: integer, options: WindowOptions|{ alpha: number?, beta: number? }?): Tensor
M.hamming_window = window(
  "hamming_window",
  { alpha = 0.54, beta = 0.46 },
  function(k, span, options) return cosines(k, span, { options.alpha, options.beta }) end
)

---@type fun(n: integer, terms: number[], options: WindowOptions?): Tensor
M.general_cosine_window = window(
  "general_cosine_window",
  {},
  function(k, span, _, terms)
    return cosines(k, span, type(terms) == "number" and { terms } or terms)
  end,
  "terms:numbers"
)

---@type fun(n: integer, options: WindowOptions?): Tensor
M.bartlett_window = window(
  "bartlett_window",
  {},
  function(k, span) return 1 - (k * 2 / span - 1):abs() end
)

---@type fun(n: integer, options: WindowOptions?): Tensor
M.cosine_window = window(
  "cosine_window",
  {},
  function(k, span) return ((k + 0.5) * (math.pi / (span + 1))):sin() end
)

---@param what string
---@param value number
---@return number
local function positive(what, value)
  return value > 0 and value or check.fail("window", "%s must be above 0, not %.14g", what, value)
end

---@type fun(n: integer, options: WindowOptions|{ center: number?, tau: number? }?): Tensor
M.exponential_window = window(
  "exponential_window",
  { center = { "number" }, tau = 1 },
  function(k, span, options)
    local distance = options.center and k - (options.center - 1) or k - span / 2
    return (distance:abs() / -positive("tau", options.tau)):exp()
  end
)

---@type fun(n: integer, options: WindowOptions|{ std: number? }?): Tensor
M.gaussian_window = window(
  "gaussian_window",
  { std = 1 },
  function(k, span, options)
    return (((k - span / 2) / positive("std", options.std)):square() * -0.5):exp()
  end
)

-- The scaled Bessel function stays finite for any beta.
---@type fun(n: integer, options: WindowOptions|{ beta: number? }?): Tensor
M.kaiser_window = window("kaiser_window", { beta = { "amount", 12 } }, function(k, span, options)
  local x, peak = (k * (span - k)):sqrt() * (2 * options.beta / span), options.beta
  return special.i0e(x) / special.i0e(ops.full(peak, "float64", k.device)) * (x - peak):exp()
end)

return M
