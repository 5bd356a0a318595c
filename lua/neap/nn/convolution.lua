-- Convolution and pooling layers.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"

---@class neap.nn.convolution
local M = {}

---@param name string
---@param size Sides
---@param directions integer
---@return integer[] one side for each direction
local function read_sides(name, size, directions)
  local sides = type(size) == "table" and size or { size }
  if #sides ~= 1 and #sides ~= directions then
    check.fail(name, "size has %d numbers, for %d directions", #sides, directions)
  end
  for _, side in ipairs(sides) do
    check.argument(name, "size", "size", side)
  end
  return { sides[1], directions == 2 and sides[#sides] or nil }
end

---@param directions integer
---@param op fun(x: Tensor, weight: Tensor, bias: Tensor?, options: ConvolutionOptions): Tensor
---@return Module
local function convolution(directions, op)
  local name = "Conv" .. directions .. "d"
  return layer.unary_class(
    name,
    "inputs:size outputs:size size:wholes",
    {
      stride = { "wholes", 1 },
      padding = { "padding", 0 },
      dilation = { "wholes", 1 },
      groups = { "size", 1 },
      bias = true,
    },
    function(self, inputs, outputs, size, options)
      local groups, sides = options.groups, read_sides(name, size, directions)
      if inputs % groups ~= 0 or outputs % groups ~= 0 then
        local format = "%d inputs and %d outputs do not both divide among %d groups"
        check.fail(name, format, inputs, outputs, groups)
      end
      self.stride, self.padding = options.stride, options.padding
      self.dilation, self.groups = options.dilation, groups
      local bound = 1 / math.sqrt(inputs / groups * sides[1] * (sides[2] or 1))
      self.weight = layer.uniform({ outputs, inputs / groups, unpack(sides) }, bound, options)
      self.bias = options.bias and layer.uniform({ outputs }, bound, options) or nil
    end,
    function(self, x)
      return op(x, self.weight, self.bias, {
        stride = self.stride,
        padding = self.padding,
        dilation = self.dilation,
        groups = self.groups,
      })
    end
  )
end

M.Conv1d, M.Conv2d = convolution(1, neap.conv1d), convolution(2, neap.conv2d)

---@param kind string
---@param directions integer
---@param op fun(x: Tensor, size: Sides, options: table): Tensor
---@return Module
local function pool(kind, directions, op)
  local name = ("%sPool%dd"):format(kind, directions)
  local class = module.builtin(
    name,
    layer.unary(
      name,
      function(self, x) return op(x, self.size, { stride = self.stride, padding = self.padding }) end
    )
  )
  local read =
    check.signature(name, "size:wholes", { stride = { "wholes" }, padding = { "wholes", 0 } })
  function class:init(...)
    local size, options = read(...)
    self.size = read_sides(name, size, directions)
    self.stride, self.padding = options.stride, options.padding
    module.guard_settings(self, "ceil_mode count_include_pad dilation return_indices")
  end
  return class
end

M.MaxPool1d, M.MaxPool2d = pool("Max", 1, neap.max_pool1d), pool("Max", 2, neap.max_pool2d)
M.AvgPool1d, M.AvgPool2d = pool("Avg", 1, neap.avg_pool1d), pool("Avg", 2, neap.avg_pool2d)

return M
