local gpu = require "spec.support.gpu"
local neap = require "neap"

local SOURCE = [[
  // __global__ void cube(char *only_a_comment)
  extern "C" __global__ void __launch_bounds__(256)
  cube(const float *__restrict__ x, float* y, int64_t n, double factor /* of y */) {
    int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = factor * x[i] * x[i] * x[i];
  }]]

describe("cuda.kernel", function()
  it("refuses a source that it cannot call", function()
    local function refuses(pattern, source)
      assert.error_matches(function() neap.cuda.kernel { source = source, name = "f" } end, pattern)
    end
    refuses("no __global__ function", SOURCE)
    refuses("declared as 'float3 v'", "__global__ void f(float3 v) {}")
    refuses("declared as 'float %*%*rows'", "__global__ void f(float **rows) {}")
  end)

  it("checks the arguments against the parameters", function()
    local cube, x = neap.cuda.kernel { source = SOURCE, name = "cube" }, neap.ones(2)
    local function refuses(pattern, ...)
      local arguments = { ... }
      assert.error_matches(function() cube({ blocks = 1 }, unpack(arguments)) end, pattern)
    end
    refuses("takes 4 arguments", x, x)
    refuses("y is float64, but the kernel takes float32", x, x:to "float64", 2, 1)
    refuses("n must be a whole number", x, x, 2.5, 1)
    refuses("needs tensors on a GPU", x, x, 2, 1)
  end)
end)

describe("cuda.kernel #cuda", function()
  if not gpu.device or gpu.device == "cpu" then return pending(gpu.absent) end

  it("makes a custom op, eager and compiled", function()
    local kernel = neap.cuda.kernel { source = SOURCE, name = "cube" }
    local cube = neap.custom {
      forward = function(x)
        local y = neap.zeros(x.shape, { device = x.device })
        kernel({ blocks = math.ceil(x:numel() / 256) }, x, y, x:numel(), 0.5)
        return y
      end,
      backward = function(g, _, x) return 1.5 * g * x * x end,
    }
    local function work(x)
      local y = cube(x:t())
      return y, neap.gradients(y:sum(), { x })[1]
    end
    local compiled = neap.compile(work)
    for _, f in ipairs { work, compiled, compiled, compiled } do
      local x = neap.randint(-4, 4, { 30, 20 }, { device = gpu.device }):to "float32"
      x.requires_grad = true
      local y, derivative = f(x)
      assert.same(
        { (x * x * x / 2):t():totable(), (1.5 * x * x):totable() },
        { y:totable(), derivative:totable() }
      )
    end
  end)

  it("takes as many as 32 parameters", function()
    local names, numbers = {}, {}
    for i = 1, 31 do
      names[i], numbers[i] = "a" .. i, i
    end
    local source = 'extern "C" __global__ void f(float *x, float %s) { x[0] = %s; }'
    source = source:format(table.concat(names, ", float "), table.concat(names, " + "))
    local kernel = neap.cuda.kernel { source = source, name = "f" }
    local function total()
      local x = neap.zeros({ 1 }, { device = gpu.device })
      kernel({ blocks = 1, threads = 1 }, x, unpack(numbers))
      return x
    end
    assert.same({ 496, 496 }, { total():item(), neap.compile(total)():item() })
  end)

  it("gives the compiler's message, and the GPU goes on working", function()
    local x = neap.ones({ 2 }, { device = gpu.device })
    local broken = neap.cuda.kernel {
      source = 'extern "C" __global__ void f(float *x) { x[0] = y; }',
      name = "f",
    }
    assert.error_matches(function() broken({ blocks = 1 }, x) end, 'source%(1%).*"y" is undefined')
    local cube = neap.cuda.kernel { source = SOURCE, name = "cube" }
    assert.error_matches(function() cube({ blocks = 1, threads = 5000 }, x, x, 2, 1) end, "CUDA")
    assert.equal(2, x:sum():item())
  end)
end)
