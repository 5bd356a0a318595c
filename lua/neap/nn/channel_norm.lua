-- Group and instance normalisation.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local layer = require "neap.nn.layer"
local neap = require "neap.ops"

---@class neap.nn.channel_norm
local M = {}

---@param self Module
---@param channels integer
---@param options table<string, any>
local function init(self, channels, options)
  self.channels, self.eps = channels, options.eps
  if options.affine then
    self.weight = layer.constant({ channels }, 1, options)
    self.bias = layer.constant({ channels }, 0, options)
  end
end

M.GroupNorm = layer.unary_class(
  "GroupNorm",
  "groups:size channels:size",
  { eps = { "amount", 1e-5 }, affine = true },
  function(self, groups, channels, options)
    if channels % groups ~= 0 then
      check.fail("GroupNorm", "%d channels do not divide into %d groups", channels, groups)
    end
    self.groups = groups
    init(self, channels, options)
  end,
  function(self, x)
    return neap.group_norm(x, self.groups, self.weight, self.bias, { eps = self.eps })
  end
)

---@param self Module
---@param channels integer
---@param options table<string, any>
local function init_instance(self, channels, options)
  init(self, channels, options)
  self.momentum = options.momentum
  if options.track_running_stats then
    self.running_mean = core.pin(neap.zeros({ channels }, layer.placed(options)))
    self.running_var = core.pin(neap.ones({ channels }, layer.placed(options)))
    self.num_batches_tracked = -- PyTorch's files have it, and it stays 0 there too
      core.pin(neap.zeros({}, { dtype = "int64", device = options.device }))
  end
end

---@param self Module
---@param x Tensor [N, C, L]
---@return Tensor
local function normalise_instances(self, x)
  if self.running_mean and not self.training then
    local wide = dtype.compute(x.dtype)
    local scale = (self.running_var:to(wide) + self.eps):rsqrt():unsqueeze(2)
    local y = (x:to(wide) - self.running_mean:unsqueeze(2)) * scale
    return (self.weight and y * self.weight:unsqueeze(2) + self.bias:unsqueeze(2) or y):to(x.dtype)
  end
  local y = neap.instance_norm(x, self.weight, self.bias, { eps = self.eps })
  if self.running_mean and x:numel() > 0 then
    local function follow(running, each)
      running:copy_(running:to(each.dtype) * (1 - self.momentum) + each:mean(1) * self.momentum)
    end
    local wide = x:detach():to(dtype.compute(x.dtype))
    follow(self.running_mean, wide:mean(3))
    follow(self.running_var, wide:var(3))
  end
  return y
end

---@param dims integer of positions
---@param layout string of one sample, for a message
---@return Module
local function instance_norm(dims, layout)
  local name = ("InstanceNorm%dd"):format(dims)
  return layer.unary_class(
    name,
    "channels:size",
    {
      eps = { "amount", 1e-5 },
      momentum = { "share", 0.1 },
      affine = false,
      track_running_stats = false,
    },
    init_instance,
    function(self, x)
      local shape = check.argument(name, "x", "tensor", x).shape
      if #shape > dims + 2 or shape[#shape - dims] ~= self.channels then
        local format = "x has shape %s; it must be [N, %s] or [%s], with C = %d"
        check.fail(name, format, check.shape_text(shape), layout, layout, self.channels)
      elseif not dtype.is_float(x.dtype) then
        check.fail(name, "x is %s; it must be a float", x.dtype)
      end
      local batch = #shape == dims + 1 and x:unsqueeze(1) or x
      return normalise_instances(self, batch:flatten(3)):reshape(shape)
    end
  )
end

M.InstanceNorm1d = instance_norm(1, "C, L")
M.InstanceNorm2d = instance_norm(2, "C, H, W")
M.InstanceNorm3d = instance_norm(3, "C, D, H, W")

return M
