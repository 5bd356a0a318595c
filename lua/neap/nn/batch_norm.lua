-- Batch normalisation: each channel gets a mean of 0 and a variance of 1, then a scale and a shift.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local layer = require "neap.nn.layer"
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
    self.running_mean = core.pin(neap.zeros({ channels }, layer.placed(options)))
    self.running_var = core.pin(neap.ones({ channels }, layer.placed(options)))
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

---@param self Module
---@param x Tensor [N, C, L]
---@return Tensor centred
---@return Tensor variance [C]
local function centre(self, x)
  if self.running_mean and not self.training then
    return x - self.running_mean:unsqueeze(2), self.running_var:to(x.dtype)
  end
  local count = x:size(1) * x:size(3)
  if count < 2 then
    check.fail(module.name(self), "a batch needs over 1 value a channel, and this has %d", count)
  end
  local mean = x:mean(ACROSS)
  local centred = x - mean:unsqueeze(2)
  local variance = centred:square():mean(ACROSS)
  if self.running_mean then
    track(self, mean:detach(), variance:detach() * (count / (count - 1)))
  end
  return centred, variance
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
      local wide = x:to(dtype.compute(x.dtype))
      local centred, variance =
        centre(self, wide:reshape(shape[1], shape[2], (shape[3] or 1) * (shape[4] or 1)))
      local scale = (variance + self.eps):rsqrt()
      local y = centred * (self.weight and scale * self.weight or scale):unsqueeze(2)
      if self.bias then y:add_(self.bias:unsqueeze(2)) end
      return y:to(x.dtype):reshape(shape)
    end
  )
end

M.BatchNorm1d = batch_norm("BatchNorm1d", "[N, C] or [N, C, L]", { [2] = true, [3] = true })
M.BatchNorm2d = batch_norm("BatchNorm2d", "[N, C, H, W]", { [4] = true })

return M
