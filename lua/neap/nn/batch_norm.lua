-- Batch normalisation: each channel gets a mean of 0 and a variance of 1, then a scale and a shift.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local layer = require "neap.nn.layer"
local levels = require "neap.base.levels"
local module = require "neap.nn.module"
local neap = require "neap.ops"

---@class neap.nn.batch_norm
local M = {}

local ACROSS = { 1, 3 } -- of [N, C, L]

---@param self Module
---@param channels integer
---@param options table<string, any>
local function init(self, channels, options)
  self.channels, self.eps, self.momentum = channels, options.eps, options.momentum
  if options.affine then
    self.weight = layer.constant({ channels }, 1, options)
    self.bias = layer.constant({ channels }, 0, options)
  end
  if options.track_running_stats then
    self.running_mean = core.pin(layer.constant({ channels }, 0, options):detach())
    self.running_var = core.pin(layer.constant({ channels }, 1, options):detach())
    self.num_batches_tracked =
      core.pin(neap.zeros({}, { dtype = "int64", device = options.device }))
  end
end

---@param self Module
---@param mean Tensor
---@param variance Tensor the unbiased one
local function track(self, mean, variance)
  local function follow(running, now)
    running:copy_(running:to(now.dtype) * (1 - self.momentum) + now * self.momentum)
  end
  follow(self.running_mean, mean)
  follow(self.running_var, variance)
  self.num_batches_tracked:add_(1)
end

---The statistics, from sums that do not depend on each other: one pass over `x` finds them, and one
---finds their gradients. Such sums lose the variance of values that lie far from zero, so a first
---pass brings those near it. Half precision has lost more of that variance than float32 sums would.
---@param self Module
---@param x Tensor [N, C, L]
---@param is_half boolean its values came from half precision
---@return Tensor near `x`, less some constant for each channel
---@return Tensor? mean of `near`, [C], unless that is to count as 0
---@return Tensor variance [C]
local function statistics(self, x, is_half)
  if self.running_mean and not self.training then
    return x - self.running_mean:unsqueeze(2), nil, self.running_var:to(x.dtype)
  end
  local count = x:size(1) * x:size(3)
  if count < 2 then
    check.fail(module.name(self), "a batch needs over 1 value a channel, and this has %d", count)
  end
  local guess = not is_half and x:detach():mean(ACROSS)
  local near = guess and x - guess:unsqueeze(2) or x
  local mean = near:mean(ACROSS)
  local variance = (near:square():mean(ACROSS) - mean:square()):relu()
  if self.running_mean then
    local whole = guess and guess + mean:detach() or mean:detach()
    track(self, whole, variance:detach() * (count / (count - 1)))
  end
  return near, mean, variance
end

---@param name string
---@param layout string for a message
---@param ndims table<integer, boolean> that an input may have
---@return Module
local function batch_norm(name, layout, ndims)
  return layer.unary_class(
    name,
    "channels:size",
    {
      eps = { "amount", 1e-5 },
      momentum = { "share", 0.1 },
      affine = true,
      track_running_stats = true,
    },
    init,
    function(self, x)
      local shape = check.argument(name, "x", "tensor", x).shape
      if not ndims[#shape] or shape[2] ~= self.channels then
        local format = "x has shape %s; it must be %s, with C = %d"
        check.fail(name, format, check.shape_text(shape), layout, self.channels)
      elseif not dtype.is_float(x.dtype) then
        check.fail(name, "x is %s; it must be a float", x.dtype)
      end
      local length = (shape[3] or 1) * (shape[4] or 1) * (shape[5] or 1)
      local wide = x:to(dtype.compute(x.dtype)):reshape(shape[1], shape[2], length)
      local near, mean, variance = statistics(self, wide, dtype.is_half[x.dtype])
      local scale = (variance + self.eps):rsqrt()
      if self.weight then scale = scale * self.weight end
      local y, shift =
        near * scale:unsqueeze(2), mean and (self.bias or 0) - mean * scale or self.bias
      if shift then y = levels.fit_for(y, shift):add_(shift:unsqueeze(2)) end
      return y:to(x.dtype):reshape(shape)
    end
  )
end

M.BatchNorm1d = batch_norm("BatchNorm1d", "[N, C] or [N, C, L]", { [2] = true, [3] = true })
M.BatchNorm2d = batch_norm("BatchNorm2d", "[N, C, H, W]", { [4] = true })
M.BatchNorm3d = batch_norm("BatchNorm3d", "[N, C, D, H, W]", { [5] = true })

return M
