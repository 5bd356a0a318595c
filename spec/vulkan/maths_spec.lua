-- Elementwise ops, casts and reductions in shaders, beside the CPU's.
local cast_bits = require "spec.support.cast_bits"
local compare = require "spec.support.compare"
local core = require "neap.core"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"

local ops, DEVICE = core.ops, "vulkan"
local rows = select(2, core.elementwise_rows())

local function agrees(fn, x, tolerance)
  compare.tensors("the result", fn(x:to(DEVICE)), fn(x), tolerance)
end

-- Every pair of the special numbers, and then pairs of any size up to 2^top.
local function operands(kind, special, top)
  local a, b = { 0 }, { 0 }
  for _, x in ipairs(special) do
    for _, y in ipairs(special) do
      a[#a + 1], b[#b + 1] = x, y
    end
  end
  local function widened(list)
    local powers = neap.cat({ neap.randn(800) * 2, neap.rand(200) * top }, 1):to "float64"
    local more = neap.randn(1000, { dtype = "float64" }) * powers:exp2()
    return neap.cat({ neap.tensor(list, { dtype = "float64" }), more }, 1):to(kind)
  end
  return widened(a), widened(b)
end

-- Calls visit(name, got, wanted) for each row. Several share a shader, as each takes time to make.
local function each_row(names, a, b, visit)
  local function apply(x, y)
    local results = {}
    x, y = x[{ { 2, -1 } }], y[{ { 2, -1 } }] -- so that a thread has one lane, and little code
    for name in names:gmatch "%S+" do
      results[name] = ops[name](unpack({ x, y, x }, 1, rows[name].inputs))
    end
    return results
  end
  local got = neap.compile(apply)(a:to(DEVICE), b:to(DEVICE))
  for name, wanted in pairs(apply(a, b)) do
    visit(name, got[name]:to "cpu", wanted)
  end
end

local FUNCTIONS = {
  "div reciprocal sqrt rsqrt hypot exp exp2 expm1 ldexp log log2 log10 log1p pow sinh cosh tanh",
  "sin cos tan asin acos atan atan2 asinh acosh atanh",
  "erf erfc sigmoid softplus fmod remainder floor_divide",
  "round trunc floor ceil sign exponent copysign nextafter maximum minimum",
}

describe("shaders' arithmetic #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  for kind, top in pairs { float32 = 124, float64 = 1020 } do
    it(
      "is within a few units in the last place of " .. kind .. ", with C's special values",
      function()
        local gap, tiny = require("neap.base.dtype").spacing(kind)
        local special =
          { 0, -1 / math.huge, 1, -1, 1 / 0, -1 / 0, 0 / 0, 0.5, -2.5, 3, -87, 2 ^ top }
        local a, b = operands(kind, special, top)
        for _, names in ipairs(FUNCTIONS) do
          each_row(names, a, b, function(name, got, wanted)
            got = got:totable()
            for i, y in ipairs(wanted:totable()) do
              local x = got[i]
              local is_same = x ~= x and y ~= y or x == y and 1 / x == 1 / y
              local is_near = x ~= y and math.abs(x - y) < 20 * gap * math.abs(y) + 2 * tiny
              if not (is_same or is_near and y - y == 0) then
                error(
                  ("%s of %a and %a is %a, not %a"):format(name, a:item(i + 1), b:item(i + 1), x, y)
                )
              end
            end
          end)
        end
      end
    )
  end

  it("reduces the angle that is nearest to a multiple of a quarter turn", function()
    local x = neap.tensor({ 6381956970095103 * 2 ^ 797 }, { dtype = "float64", device = DEVICE })
    expect.close({ -4.687165924254628e-19 }, x:cos(), 1e-15)
  end)

  it("has the activations and their gradients, also where few bits matter", function()
    local names = "silu gelu gelu_tanh tanh exp div silu_backward gelu_backward gelu_tanh_backward"
    for _, kind in ipairs { "float32", "bfloat16" } do
      local a, b = (neap.randn(301) * 3):to(kind), (neap.randn(301) * 3):to(kind)
      each_row(names, a, b, compare.tensors)
    end
  end)

  it("is exact on integers", function()
    local a, b = operands("int64", { 0, 1, -1, 2, -7, 63, 64, -2 ^ 63, 2 ^ 32 + 1 }, 62)
    local names = "pow gcd lcm bitwise_left_shift bitwise_right_shift abs sign"
    local function same(name, got, wanted) assert.equal(0, got:ne(wanted):sum():item(), name) end
    each_row(names, a, b, same)
    each_row("floor_divide remainder fmod", a, b:masked_fill(b:eq(0), 5), same)
    agrees(function(x)
      local function signed(y) return (neap.arange(1, 9, { device = y.device }) - 5):lt(y) end
      return neap.compile(signed)(x)
    end, neap.arange(3, -5, { step = -1 }):to "int8")
  end)

  it("reports a division of integers by zero", function()
    local x = neap.tensor({ 4, 0, 2 }, { dtype = "int64", device = DEVICE })
    expect.error(function() neap.remainder(7, x):totable() end, "zero")
  end)

  it(
    "casts to the CPU's bits",
    function()
      cast_bits(
        DEVICE,
        { "float64", "float32", "bfloat16", "float16", "float8_e4m3", "int64", "int8" }
      )
    end
  )

  it("finds the first extreme, where NaN wins, and multiplies", function()
    local x = neap.randint(1, 9, { 3, 70, 11 }):to "float32"
    x[{ 2, 66, 4 }], x[{ 2, 68, 4 }] = 0 / 0, 0 / 0
    agrees(function(a) return a:argmax(2) end, x)
    agrees(function(a) return a:argmin() end, x)
    agrees(function(a) return a:prod(1) end, 1 + neap.randn(300, 5) * 0.01)
  end)

  it("goes back and forth over a long row", function()
    agrees(function(a) return a:softmax(-1) end, neap.randn(1, 20004):expand(9, 20004))
  end)

  it("makes no new shader for a row that has grown a little", function()
    local function reduce(width)
      local x = neap.randn(9, width)
      agrees(function(a) return a:sum(2) end, x)
      agrees(function(a) return a:sum(1) end, x)
    end
    reduce(41)
    local compile = spy.on(core, "compile_shaders")
    finally(function() compile:revert() end)
    reduce(45)
    assert.spy(compile).called(0)
  end)

  it("names the primitive that it lacks", function()
    local x = neap.ones(2, 2):to(DEVICE)
    expect.error(function() neap.linalg.inv(x) end, "linalg.inv: there is no kernel for lu on")
  end)

  it("keeps NaN and infinity beside a plain 0", function()
    local x = neap.tensor { 0, -2, math.huge, 0 / 0 }
    agrees(function(a) return a * 0 end, x)
    agrees(neap.compile(function(a) return a / (neap.ones_like(a) - 1) end), x)
  end)

  it("takes empty operands", function()
    agrees(function(a) return neap.stack { a:sum(1), a:prod(1), a:mean(1) } end, neap.zeros(0, 3))
    agrees(function(a)
      local weight = neap.ones(3, { device = a.device, requires_grad = true })
      return neap.gradients(a:layer_norm(weight):sum(), { weight })[1] + a:norm(1)
    end, neap.zeros(0, 3))
  end)

  it("trains without float64, and refuses to compute in it", function()
    files.with_folder(function(cache)
      local output = process.run({ "spec/vulkan/no_float64.lua" }, { NEAP_CACHE = cache })
      assert.matches("^[^\n]*exp: the device lacks float64[^\n]*\n$", output)
      local function count(capability)
        local script = [[LC_ALL=C grep -rlaP "\x11\0\x02\0\x$2\0\0\0" "$1" | wc -l]]
        return tonumber((process.shell(script, cache, capability)))
      end
      assert.is_true(count "0b" > 10) -- Int64
      assert.equal(0, count "0a") -- Float64
    end)
  end)
end)
