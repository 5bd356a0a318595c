-- Layers that resize: interpolation and adaptive pooling.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local neap = require "neap.ops"

---@class neap.nn.resize
local M = {}

M.Upsample = layer.unary_class(
  "Upsample",
  "",
  {
    size = { "wholes" },
    scale_factor = { "numbers" },
    mode = "nearest",
    align_corners = false,
    recompute_scale_factor = false,
  },
  function(self, options)
    if (options.size == nil) == (options.scale_factor == nil) then
      check.fail("Upsample", "needs either size or scale_factor")
    end
    self.size, self.scale_factor, self.mode = options.size, options.scale_factor, options.mode
    self.align_corners = options.align_corners
    self.recompute_scale_factor = options.recompute_scale_factor
  end,
  function(self, x)
    return neap.interpolate(x, {
      size = self.size,
      scale_factor = self.scale_factor,
      mode = self.mode,
      align_corners = self.align_corners,
      recompute_scale_factor = self.recompute_scale_factor,
    })
  end
)

---@param name string
---@param pool fun(x: Tensor, size: integer|integer[]): Tensor
---@return Module
local function adaptive(name, pool)
  return layer.unary_class(
    name,
    "size:wholes",
    {},
    function(self, size) self.output_size = size end,
    function(self, x) return pool(x, self.output_size) end
  )
end

M.AdaptiveAvgPool1d = adaptive("AdaptiveAvgPool1d", neap.adaptive_avg_pool1d)
M.AdaptiveAvgPool2d = adaptive("AdaptiveAvgPool2d", neap.adaptive_avg_pool2d)
M.AdaptiveAvgPool3d = adaptive("AdaptiveAvgPool3d", neap.adaptive_avg_pool3d)
M.AdaptiveMaxPool1d = adaptive("AdaptiveMaxPool1d", neap.adaptive_max_pool1d)
M.AdaptiveMaxPool2d = adaptive("AdaptiveMaxPool2d", neap.adaptive_max_pool2d)
M.AdaptiveMaxPool3d = adaptive("AdaptiveMaxPool3d", neap.adaptive_max_pool3d)

return M
