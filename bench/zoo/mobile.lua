-- MobileNetV2, a network of depthwise convolutions. mobile.py has the same one in PyTorch. Its entry
-- gives a module whose forward returns the loss, and its inputs.
local neap = require "neap"

local nn = neap.nn
local models = {}

local Unit = nn.module "Unit"

---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride integer
---@param groups integer
---@param is_linear boolean?
function Unit:init(inputs, outputs, size, stride, groups, is_linear)
  local options = { stride = stride, padding = (size - 1) / 2, groups = groups, bias = false }
  self.conv, self.norm = nn.Conv2d(inputs, outputs, size, options), nn.BatchNorm2d(outputs)
  self.is_linear = is_linear or false
end

---@param x Tensor
---@return Tensor
function Unit:forward(x)
  x = self.norm(self.conv(x))
  return self.is_linear and x or x:relu6()
end

local Inverted = nn.module "Inverted"

---@param inputs integer
---@param outputs integer
---@param stride integer
---@param expansion integer
function Inverted:init(inputs, outputs, stride, expansion)
  local wide = inputs * expansion
  self.path = nn.Sequential(
    expansion > 1 and Unit(inputs, wide, 1, 1, 1) or nn.Identity(),
    Unit(wide, wide, 3, stride, wide),
    Unit(wide, outputs, 1, 1, 1, true)
  )
  self.has_residual = stride == 1 and inputs == outputs
end

---@param x Tensor
---@return Tensor
function Inverted:forward(x) return self.has_residual and x + self.path(x) or self.path(x) end

local MobileNet = nn.module "MobileNet"

---@param stages integer[][] each an expansion, a width, a depth and a stride
---@param features integer
function MobileNet:init(stages, features)
  local steps, inputs = { Unit(3, 32, 3, 2, 1) }, 32
  for _, stage in ipairs(stages) do
    local expansion, width, depth, stride = unpack(stage)
    for i = 1, depth do
      steps[#steps + 1], inputs = Inverted(inputs, width, i == 1 and stride or 1, expansion), width
    end
  end
  steps[#steps + 1] = Unit(inputs, features, 1, 1, 1)
  self.body, self.head = nn.Sequential(steps), nn.Linear(features, 1000)
end

---@param images Tensor
---@param labels Tensor
---@return Tensor
function MobileNet:forward(images, labels)
  return neap.cross_entropy(self.head(self.body(images):mean { 3, 4 }), labels)
end

local STAGES = {
  { 1, 16, 1, 1 },
  { 6, 24, 2, 2 },
  { 6, 32, 3, 2 },
  { 6, 64, 4, 2 },
  { 6, 96, 3, 1 },
  { 6, 160, 3, 2 },
  { 6, 320, 1, 1 },
}

---@param small boolean
---@param device string
---@return Module, Tensor[]
function models.mobilenet(small, device)
  local batch, side, on = small and 16 or 128, small and 64 or 224, { device = device }
  return small and MobileNet({ unpack(STAGES, 1, 4) }, 256) or MobileNet(STAGES, 1280),
    { neap.randn({ batch, 3, side, side }, on), neap.randint(1, 1000, { batch }, on) }
end

return models
