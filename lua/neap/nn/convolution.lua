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
  local all = {}
  for i = 1, directions do
    all[i] = check.argument(name, "size", "size", sides[i] or sides[1])
  end
  return all
end

---@param directions integer
---@param is_transposed boolean?
---@return Module
local function convolution(directions, is_transposed)
  local name = (is_transposed and "ConvTranspose%dd" or "Conv%dd"):format(directions)
  local op = neap[(is_transposed and "conv_transpose%dd" or "conv%dd"):format(directions)]
  return layer.unary_class(
    name,
    "inputs:size outputs:size size:wholes",
    {
      stride = { "wholes", 1 },
      padding = { is_transposed and "wholes" or "padding", 0 },
      output_padding = is_transposed and { "wholes", 0 } or nil,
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
      self.dilation, self.groups, self.output_padding =
        options.dilation, groups, options.output_padding
      local shape = is_transposed and { inputs, outputs / groups, unpack(sides) }
        or { outputs, inputs / groups, unpack(sides) }
      local bound = 1 / math.sqrt(shape[2] * sides[1] * (sides[2] or 1) * (sides[3] or 1))
      self.weight = layer.uniform(shape, bound, options)
      self.bias = options.bias and layer.uniform({ outputs }, bound, options) or nil
    end,
    function(self, x)
      return op(x, self.weight, self.bias, {
        stride = self.stride,
        padding = self.padding,
        output_padding = self.output_padding,
        dilation = self.dilation,
        groups = self.groups,
      })
    end
  )
end

M.Conv1d, M.Conv2d, M.Conv3d = convolution(1), convolution(2), convolution(3)
M.ConvTranspose1d, M.ConvTranspose2d, M.ConvTranspose3d =
  convolution(1, true), convolution(2, true), convolution(3, true)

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
M.MaxPool3d, M.AvgPool3d = pool("Max", 3, neap.max_pool3d), pool("Avg", 3, neap.avg_pool3d)

return M
