-- Ways to fill a parameter. Each works in place, records no gradient, and returns the tensor.
local check = require "neap.base.check"
local core = require "neap.core"
local create = require "neap.ops.create"
local define = require "neap.define"
local dtype = require "neap.base.dtype"

local init = {}

---@param x Tensor
---@param low number
---@param high number
---@return Tensor
local function uniform(x, low, high)
  x:detach():copy_(x:rand_like():mul_(high - low):add_(low))
  return x
end

---@param x Tensor
---@param mean number
---@param std number
---@return Tensor
local function normal(x, mean, std)
  x:detach():copy_(x:randn_like():mul_(std):add_(mean))
  return x
end

---@param x Tensor a weight: [out, in, ...]
---@return integer fan_in
---@return integer fan_out
local function fans(x)
  local shape = x.shape
  if #shape < 2 then
    check.fail("init", "a weight needs 2 dimensions or more, not %s", check.shape_text(shape))
  end
  local field = 1
  for d = 3, #shape do
    field = field * shape[d]
  end
  return shape[2] * field, shape[1] * field
end

---@type fun(x: Tensor, value: number): Tensor
init.constant_ = define("constant_", "x value:number", {}, function(x, value)
  x:detach():fill_(value)
  return x
end)

---@type fun(x: Tensor): Tensor
init.zeros_ = define("zeros_", "x", {}, function(x) return init.constant_(x, 0) end)

---@type fun(x: Tensor): Tensor
init.ones_ = define("ones_", "x", {}, function(x) return init.constant_(x, 1) end)

---@type fun(x: Tensor, options: { a: number?, b: number? }?): Tensor
init.uniform_ = define(
  "uniform_",
  "x",
  { a = 0, b = 1 },
  function(x, options) return uniform(x, options.a, options.b) end
)

---@type fun(x: Tensor, options: { mean: number?, std: number? }?): Tensor
init.normal_ = define(
  "normal_",
  "x",
  { mean = 0, std = { "amount", 1 } },
  function(x, options) return normal(x, options.mean, options.std) end
)

---Defines `name_uniform_` and `name_normal_`, which share a deviation.
---@param name string
---@param options table<string, any>
---@param deviation fun(options: table<string, any>, fan_in: integer, fan_out: integer): number
---@return fun(x: Tensor, options: table?): Tensor
---@return fun(x: Tensor, options: table?): Tensor
local function scaled(name, options, deviation)
  return define(name .. "_uniform_", "x", options, function(x, given)
    local bound = math.sqrt(3) * deviation(given, fans(x))
    return uniform(x, -bound, bound)
  end),
    define(
      name .. "_normal_",
      "x",
      options,
      function(x, given) return normal(x, 0, deviation(given, fans(x))) end
    )
end

init.xavier_uniform_, init.xavier_normal_ = scaled(
  "xavier",
  { gain = { "amount", 1 } },
  function(options, fan_in, fan_out) return options.gain * math.sqrt(2 / (fan_in + fan_out)) end
)

init.kaiming_uniform_, init.kaiming_normal_ = scaled(
  "kaiming",
  { a = 0, mode = "fan_in" },
  function(options, fan_in, fan_out)
    local fan = ({ fan_in = fan_in, fan_out = fan_out })[options.mode]
    if not fan then
      check.fail("init", "mode is '%s'; it must be 'fan_in' or 'fan_out'", options.mode)
    end
    return math.sqrt(2 / (1 + options.a ^ 2) / fan)
  end
)

---Makes the rows of a float64 matrix orthonormal, by Gram-Schmidt. It has no more rows than columns.
---@param matrix Tensor
local function orthonormalise(matrix)
  local function settle(i)
    local row, done = matrix[i], matrix:narrow(1, 1, i - 1)
    for _ = 1, 2 do -- the second pass takes out what rounding left
      row:sub_(done:matmul(row):matmul(done))
    end
    row:div_(row:norm())
  end
  for i = 1, #matrix do
    core.keep(core.mark(), settle(i))
  end
end

---A random matrix whose rows are orthonormal, or if it is tall its columns, times `gain`. The
---dimensions after the first count as one.
---@type fun(x: Tensor, options: { gain: number? }?): Tensor
init.orthogonal_ = define("orthogonal_", "x", { gain = 1 }, function(x, options)
  local columns, rows = fans(x), #x
  if not dtype.is_float(x.dtype) then check.fail("init", "x is %s; it must be a float", x.dtype) end
  local shape = { math.min(rows, columns), math.max(rows, columns) }
  local matrix = create.randn(shape, { dtype = "float64", device = x.device })
  orthonormalise(matrix)
  x:detach():copy_((rows > columns and matrix:t() or matrix):reshape(x.shape) * options.gain)
  return x
end)

return init
