-- Making tensors.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local generator = require "neap.base.generator"
local levels = require "neap.base.levels"
local widest = require("neap.base.dtype").widest

local ops = core.ops

---@class neap.create
local M = {}

---@class MakeOptions
---@field dtype string?
---@field device string?
---@field requires_grad boolean?

---@param extra table<string, any>?
---@return table<string, any>
local function make_options(extra)
  local spec = extra or {}
  spec.dtype, spec.device, spec.requires_grad = { "string" }, { "string" }, false
  return spec
end

---@param x Tensor
---@param options MakeOptions
---@return Tensor
local function finish(x, options)
  if options.requires_grad then x.requires_grad = true end
  return x
end

---A tensor from a number, a boolean or nested lists of them.
---@type fun(data: number|boolean|table, options: MakeOptions?): Tensor
M.tensor = define(
  "tensor",
  "data:data",
  make_options(),
  function(data, options)
    return finish(core.from_table(data, options.dtype):to(options.device or "cpu"), options)
  end
)

---Defines `name(shape, ...)` and `name_like(x, ...)`.
---@param name string
---@param rest string the signature after the shape
---@param make fun(dtype: string?, device: string, shape: integer[], value: any): Tensor
---@return function
---@return function
local function maker(name, rest, make)
  ---@param like Tensor?
  ---@param shape integer[]
  ---@param value any
  ---@param options MakeOptions?
  local function body(like, shape, value, options)
    options = options or value
    local dtype = options.dtype or (like and like.dtype)
    local device = core.describe(options.device or (like and like.device))
    return finish(levels.fit_for(make(dtype, device, shape, value), like), options)
  end
  return define(
    name,
    "shape:shape " .. rest,
    make_options(),
    function(...) return body(nil, ...) end
  ),
    define(
      name .. "_like",
      "x " .. rest,
      make_options(),
      function(x, ...) return body(x, x.shape, ...) end
    )
end

---@param op function
---@param a number
---@param b number
---@return fun(dtype: string?, device: string, shape: integer[]): Tensor
local function drawing(op, a, b)
  return function(dtype, device, shape)
    local key, draw = generator.next(device)
    return op(key, draw, a, b, dtype, shape)
  end
end

---@alias Maker fun(shape: integer[]|integer, ...: integer|MakeOptions): Tensor
---@alias LikeMaker fun(x: Tensor, options: MakeOptions?): Tensor

---Elements that are not yet set.
---@type Maker, LikeMaker
M.empty, M.empty_like = maker(
  "empty",
  "",
  function(dtype, device, shape) return ops.empty(dtype, device, shape) end
)

---@type Maker, LikeMaker
M.zeros, M.zeros_like = maker(
  "zeros",
  "",
  function(dtype, device, shape) return ops.full(0, dtype, device, shape) end
)

---@type Maker, LikeMaker
M.ones, M.ones_like = maker(
  "ones",
  "",
  function(dtype, device, shape) return ops.full(1, dtype, device, shape) end
)

---@type fun(shape: integer[], value: number|boolean, options: MakeOptions?): Tensor
---@type fun(x: Tensor, value: number|boolean, options: MakeOptions?): Tensor
M.full, M.full_like = maker(
  "full",
  "value:value",
  function(dtype, device, shape, value)
    return ops.full(value, dtype or (type(value) == "boolean" and "bool" or nil), device, shape)
  end
)

---Uniform in [0, 1).
---@type Maker, LikeMaker
M.rand, M.rand_like = maker("rand", "", drawing(ops.rand, 0, 1))

---Standard normal.
---@type Maker, LikeMaker
M.randn, M.randn_like = maker("randn", "", drawing(ops.randn, 0, 1))

---Whole numbers from `low` to `high`, both included.
---@type fun(low: integer, high: integer, shape: integer[]|integer, ...: integer|MakeOptions): Tensor
M.randint = define(
  "randint",
  "low:whole high:whole shape:shape",
  make_options(),
  function(low, high, shape, options)
    local draw = drawing(ops.randint, low, high)
    return finish(draw(options.dtype or "int64", core.describe(options.device), shape), options)
  end
)

---@type fun(x: Tensor, low: integer, high: integer, options: MakeOptions?): Tensor
M.randint_like = define(
  "randint_like",
  "x low:whole high:whole",
  make_options(),
  function(x, low, high, options)
    local draw, device = drawing(ops.randint, low, high), core.describe(options.device or x.device)
    return finish(draw(options.dtype or x.dtype, device, x.shape), options)
  end
)

---The whole numbers from 1 to `n`, in a random order.
---@type fun(n: integer, options: MakeOptions?): Tensor
M.randperm = define("randperm", "n:count", make_options(), function(n, options)
  local wanted = options.dtype or "int64"
  -- Once floats lie over 1 apart they are all even, so the last two numbers settle it.
  for _, last in ipairs { math.max(n - 1, 0), n } do
    if core.from_table(last, wanted):item() ~= last then
      check.fail("randperm", "%.14g does not fit in %s", last, wanted)
    end
  end
  local draws = drawing(ops.rand, 0, 1)("float64", core.describe(options.device), { n })
  return finish(ops.argsort(draws, 1, false, n):to(wanted), options)
end)

---The values that Lua's `for` would take.
---@type fun(first: number, last: number, options: MakeOptions|{ step: number? }?): Tensor
M.arange = define(
  "arange",
  "first:number last:number",
  make_options { step = 1 },
  function(first, last, options)
    local step = options.step
    local steps = (last - first) / step
    if steps - steps ~= 0 then
      check.fail("arange", "cannot step from %.14g to %.14g by %.14g", first, last, step)
    end
    local whole = first % 1 == 0 and last % 1 == 0 and step % 1 == 0
    -- A last value that is missed by rounding alone still counts: 0.3 / 0.1 is just under 3.
    local slack = whole and 0 or 2 ^ -51 * (math.abs(first) + math.abs(last)) / math.abs(step)
    local count = math.max(0, math.floor(steps + math.min(slack, 0.25)) + 1)
    local dtype = options.dtype or (whole and "int64" or "float32")
    return finish(ops.ramp(first, step, dtype, options.device, count), options)
  end
)

---`count` evenly spaced values from `first` to `last`.
---@type fun(first: number, last: number, count: integer, options: MakeOptions?): Tensor
M.linspace = define(
  "linspace",
  "first:number last:number count:count",
  make_options(),
  function(first, last, count, options)
    if options.dtype and options.dtype:find "int" then
      first, last = math.modf(first), math.modf(last)
      -- Dividing last keeps whole values whole, where truncation would show a rounding error.
      local moves = ops.ramp(0, last - first, "float64", options.device, count)
      return finish((first + moves / math.max(count - 1, 1)):to(options.dtype), options)
    end
    local wide = options.dtype == "float64" and "float64" or widest(options.device or "cpu")
    local step = count > 1 and (last - first) / (count - 1) or 0
    local x = ops.ramp(first, step, wide, options.device, count)
    if count > 1 then x[count]:fill_(last) end
    return finish(x:to(options.dtype or "float32"), options)
  end
)

---The identity matrix.
---@type fun(n: integer, options: MakeOptions?): Tensor
M.eye = define("eye", "n:count", make_options(), function(n, options)
  local x = ops.full(0, options.dtype, options.device, n, n)
  ops.narrow(x:view(n * n), 1, 1, n, n + 1):fill_(1)
  return finish(x, options)
end)

---Restarts the random numbers of every device.
---@type fun(seed: integer)
M.seed = define("seed", "seed:whole", {}, function(seed)
  if math.abs(seed) > 2 ^ 53 then
    check.fail("seed", "%.17g is too large; the limit is 2^53", seed)
  end
  generator.seed(seed)
end)

return M
