-- ResNet: stages of residual blocks of convolutions, each stage at half the size of the one before.
local check = require "neap.base.check"
local context = require "neap.base.context"
local layer = require "neap.nn.layer"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"
local nn = require "neap.nn"
local parts = require "neap.models.parts"
local transformer = require "neap.models.transformer"

local ConvNorm = module.builtin(
  "ConvNorm",
  layer.unary("ConvNorm", function(self, x) return self.norm(self.conv(x)) end)
)

---@param c table<string, any>
---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride integer
function ConvNorm:init(c, inputs, outputs, size, stride)
  local options = { stride = stride, padding = math.floor(size / 2), bias = false }
  self.conv = nn.Conv2d(inputs, outputs, size, layer.inherit(c, options))
  self.norm = nn.BatchNorm2d(outputs, layer.inherit(c))
end

local Residual = module.builtin(
  "Residual",
  layer.unary("Residual", function(self, x)
    local y = x
    for i, step in ipairs(self.layers) do
      y = step(i > 1 and y:relu() or y)
    end
    return (y + (self.shortcut and self.shortcut(x) or x)):relu()
  end)
)

---@param c table<string, any>
---@param inputs integer
---@param outputs integer
---@param stride integer
function Residual:init(c, inputs, outputs, stride)
  if inputs ~= outputs or stride > 1 then
    self.shortcut = ConvNorm(c, inputs, outputs, 1, stride)
  end
  local narrow, early = math.floor(outputs / 4), c.strides_early and stride or 1
  self.layers = c.block == "basic"
      and { ConvNorm(c, inputs, outputs, 3, stride), ConvNorm(c, outputs, outputs, 3, 1) }
    or {
      ConvNorm(c, inputs, narrow, 1, early),
      ConvNorm(c, narrow, narrow, 3, stride / early),
      ConvNorm(c, narrow, outputs, 1, 1),
    }
end

---@param self Module
---@param c table<string, any>
local function init(self, c)
  if c.block ~= "basic" and c.block ~= "bottleneck" then
    check.fail("ResNet", "block must be 'basic' or 'bottleneck', not %s", check.describe(c.block))
  elseif #c.widths ~= #c.depths then
    check.fail("ResNet", "it has %d widths, and %d depths", #c.widths, #c.depths)
  elseif c.dropout > 0 then
    check.fail("ResNet", "it has no dropout")
  end
  self.stem, self.pool =
    ConvNorm(c, c.channels, c.stem, 7, 2), nn.MaxPool2d(3, { stride = 2, padding = 1 })
  self.stages = {}
  local width = c.stem
  for i, depth in ipairs(c.depths) do
    self.stages[i] = {}
    for j = 1, check.argument("ResNet", "each depth", "size", depth) do
      local stride = j == 1 and (i > 1 or c.strides_first) and 2 or 1
      self.stages[i][j], width = Residual(c, width, c.widths[i], stride), c.widths[i]
    end
  end
  self.head = c.labels and nn.Linear(width, #c.labels, layer.inherit(c))
end

---@param self Module
---@param ... Tensor pixels [B, channels, H, W]
---@return Tensor logits [B, labels], or the last stage's features [B, C, H / 32, W / 32]
local function forward(self, ...)
  local x = self.pool(self.stem(parts.pixels(self, self.stem.conv, ...)):relu())
  for _, stage in ipairs(self.stages) do
    x = context.run(nil, transformer.through_blocks, self, x, stage)
  end
  return self.head and self.head(x:mean { 3, 4 }) or x
end

local ResNet = mapping.class {
  name = "ResNet",
  model_type = "resnet",
  prefix = "resnet.",
  fields = {
    channels = { "num_channels", "size", 3 },
    stem = { "embedding_size", "size", 64 },
    widths = { "hidden_sizes", "shape", { 256, 512, 1024, 2048 } },
    depths = { "depths", "shape", { 3, 4, 6, 3 } },
    block = { "layer_type", "string", "bottleneck" },
    strides_first = { "downsample_in_first_stage", "boolean", false },
    strides_early = { "downsample_in_bottleneck", "boolean", false },
    problem_type = { "problem_type", "string" },
  },
  free = "problem_type",
  fixed = { hidden_act = { "relu" } },
  task = "image-feature-extraction",
  tasks = {
    ["image-feature-extraction"] = { "ResNetModel", is_bare = true },
    ["image-classification"] = { "ResNetForImageClassification", is_labelled = true },
  },
  weights = {
    ["stem.conv"] = "embedder.embedder.convolution",
    ["stem.norm"] = "embedder.embedder.normalization",
    ["stages.#.#.shortcut.conv"] = "encoder.stages.#.layers.#.shortcut.convolution",
    ["stages.#.#.shortcut.norm"] = "encoder.stages.#.layers.#.shortcut.normalization",
    ["stages.#.#.layers.#.conv"] = "encoder.stages.#.layers.#.layer.#.convolution",
    ["stages.#.#.layers.#.norm"] = "encoder.stages.#.layers.#.layer.#.normalization",
    head = "/classifier.1",
  },
  unused = { "^classifier%." },
  init = init,
  forward = forward,
  initialise = function(model)
    for _, x in ipairs(model:parameters()) do
      if x.ndim == 4 then nn.init.kaiming_normal_(x, { mode = "fan_out" }) end
    end
  end,
  depth = function(c)
    local blocks = 0
    for _, depth in ipairs(c.depths) do
      blocks = blocks + math.abs(depth)
    end
    return blocks
  end,
  write = function(_, published) -- which name the stages that it had
    published.stage_names, published.out_features, published.out_indices = nil, nil, nil
  end,
  measure = function(model, c)
    local widths, depths = {}, {}
    for i, stage in ipairs(model.stages) do
      widths[i], depths[i] = c.widths[i], #stage
    end
    c.widths, c.depths, c.channels = widths, depths, model.stem.conv.weight:size(2)
  end,
}

return { ResNet = ResNet }
