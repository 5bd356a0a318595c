-- Trains on a device that claims to lack float64. Its process must not have used the device before.
local neap = require "neap"
require "neap.base.capabilities"("vulkan").shaders.has_float64 = false

local function near(got, wanted)
  local off = (got:to "cpu" - wanted):abs():max():item()
  assert(off <= 2e-6 * wanted:abs():max():item(), off)
end

local function trained(device, method, options, wrap)
  neap.seed(1)
  local x, weight = neap.randn(5, 8):to(device), neap.nn.parameter(neap.zeros(8):to(device))
  local opt, norm = neap.optim[method]({ weight }, options), nil
  local step = wrap(function()
    opt:zero_grad();
    (weight * neap.rope(x, { offset = 3 })):sum():backward()
    local found = neap.optim.clip_grad_norm({ weight }, 0.5)
    opt:step()
    return found
  end)
  for i = 1, 3 do
    opt.lr = 0.1 / i
    norm = step()
  end
  return weight:detach(), norm
end

local function eager(fn) return fn end

for _, case in ipairs {
  { "AdamW", { betas = { 0.9, 0.99999 } }, eager },
  { "SGD", { momentum = 0.9, dampening = 0.1 }, neap.compile },
} do
  local weight, norm = trained("vulkan", unpack(case))
  local wanted, wanted_norm = trained("cpu", unpack(case))
  near(weight, wanted)
  near(norm, wanted_norm)
end

local x = neap.linspace(1, 9, 12, { device = "vulkan" })
near(x:std(), neap.linspace(1, 9, 12):std())
assert(x:to("int32"):lt(x):sum():item() == 10)
require "spec.support.cast_bits"("vulkan", { "float64", "float32", "int64" }, "float64 bool")
print(select(2, pcall(neap.exp, x:to "float64")))
