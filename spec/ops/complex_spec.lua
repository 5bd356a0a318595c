local core = require "neap.core"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local PI, INF = math.pi, math.huge
local complex = require("neap.base.complex").new
local I = assert(loadstring "return 1i")() -- StyLua cannot read LuaJIT's literals

local FUNCTIONS = [[exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid
  sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh]]

local function close(wanted, got, tolerance)
  if not neap.is_tensor(wanted) then wanted = neap.tensor(wanted, { dtype = "complex128" }) end
  expect.close(wanted:to("complex128"):view_as_real(), got:view_as_real(), tolerance)
end

describe("a complex number in Lua", function()
  it("has arithmetic and equality", function()
    assert.is_true((1 + 2 * I) * (3 - I) == 5 + 5 * I)
    assert.is_true((5 + 5 * I) / (2 - I) == 1 + 3 * I)
    assert.is_true(I ^ 2 == -1)
    assert.near(math.exp(-PI / 2), (I ^ I).re, 1e-15)
    assert.is_false(I == nil)
  end)
end)

on_devices("complex tensors", function(device)
  local WIDE = { dtype = "complex128", device = device }
  local function tensor(values, dtype)
    return neap.tensor(values, { dtype = dtype, device = device })
  end
  local function wide(values) return tensor(values, "complex128") end

  it("are made, read and printed", function()
    local z = tensor { { 1 + 2 * I, 3 }, { 0 - I, 0 } }
    assert.equal("complex64", z.dtype)
    assert.is_true(z:item(1, 1) == 1 + 2 * I and z:totable()[2][1] == -I)
    assert.matches("[[1+2i, 3+0i],\n [0-1i, 0+0i]]", tostring(z), 1, true)
    close({ 2 * I, 2 * I }, neap.full({ 2 }, 2 * I, { device = device }))
    close({ { 1, 0 }, { 0, 1 } }, neap.eye(2, WIDE))
    close({ 1, 2, 3 }, neap.arange(1, 3, WIDE))
    assert.near(1, neap.randn(4000, WIDE):var():item(), 0.1)
    expect.error(function() return tensor({ I }, "float32") end, "do not fit in float32")
    expect.error(function() return tensor { I, { 2 } } end, "not a number")
    expect.error(function() return z + ffi.new("int64_t", 1) end, "add", "not cdata")
  end)

  it("promote as PyTorch's do", function()
    local function dtype_of(a, b) return (a * b).dtype end
    assert.equal("complex64", dtype_of(tensor { 1 }, I))
    assert.equal("complex64", dtype_of(I, tensor({ 1 }, "int64")))
    assert.equal("complex64", dtype_of(tensor { 1 }, wide(I)))
    assert.equal("complex128", dtype_of(tensor({ 1 }, "int32"), wide(I)))
    assert.equal("complex128", dtype_of(tensor({ 1 }, "float64"), tensor { I }))
    assert.equal("complex128", neap.cat({ tensor { I }, tensor({ 1 }, "float64") }).dtype)
    close({ 0.1 * I }, tensor({ 1 }, "float64") * 0.1 * I)
    assert.same({ true, false }, tensor({ I, 0 }):to("bool"):totable())
    expect.error(function() tensor({ 2 + I }):to "float32" end, "take its real()")
  end)

  it("share memory with their real views", function()
    local z = wide { 1 + 2 * I, 3 + 4 * I, 5 }
    z:imag():neg_()
    z[3] = 7 * I
    z[z:eq(7 * I)] = 6 * I
    close({ 1 - 2 * I, 3 - 4 * I, 6 * I }, z)
    close({ 6 * I, 1 - 2 * I }, z[tensor({ 3, 1 }, "int64")])
    z[tensor({ 1 }, "int64")] = 1
    close({ 1, 3 - 4 * I, 6 * I }, z:view_as_real():view_as_complex())
    expect.error(function() z:real():copy_(z) end, "does not fit in float64")
    expect.error(function() z:real():mul_(I) end, "cannot be written")
    expect.error(
      function() z:view_as_real():flatten():narrow(1, 2, 2):view_as_complex() end,
      "even"
    )
  end)

  it("multiply and reduce", function()
    local a, b = neap.randn(2, 3, 4, WIDE), neap.randn(4, 5, WIDE)
    local product = (a:unsqueeze(-1) * b):sum(3)
    close(product, a:matmul(b))
    close(product, neap.einsum("bij,jk->bik", a, b))
    close(product + b[1], neap.linear(a, b:t(), b[1]))
    close(product[1][1], a[1][1]:matmul(b))
    local narrow = neap.autocast("bfloat16", neap.matmul, a:to "complex64", b:to "complex64")
    close(product, narrow)
    local z = wide { I, 2, 1 + I }
    close({ I, 2 * I, -2 + 2 * I }, z:cumprod(1))
    close(-2 + 2 * I, z:prod())
    close({ I, 2 + I, 3 + 2 * I }, z:cumsum(1))
    close(z:exp():sum():log(), z:logsumexp())
    expect.close(math.sqrt(7), z:norm())
    expect.close(4 / 3, z:var())
  end)

  it("have elementary functions that agree with each other", function()
    local z = neap.randn(200, WIDE) * 2
    for _, pair in ipairs { "exp log", "exp2 log2", "expm1 log1p", "square sqrt" } do
      local outer, inner = pair:match "(%S+) (%S+)"
      close(z, neap[outer](neap[inner](z)))
    end
    for name in ("sin cos tan sinh cosh tanh"):gmatch "%S+" do
      close(z, neap[name](neap["a" .. name](z)))
    end
    close(z:real():exp() * (z:imag():cos() + I * z:imag():sin()), z:exp())
    close((z:exp() + (-z):exp()) / 2, z:cosh())
    close(((I * z):exp() - (-I * z):exp()) / (2 * I), z:sin())
    close(1 / (1 + (-z):exp()), z:sigmoid())
    close(z, 10 ^ z:log10())
    close((z:log() * -5):exp(), z ^ -5)
    close({ 1, 0 }, wide { 0, 0 } ^ wide { 0, 2 + I })
  end)

  it("pick the side of a branch cut by the sign of a zero", function()
    local z, far = wide { complex(-4, 0), complex(-4, -1 / INF) }, math.log(4 + math.sqrt(15))
    close({ 2 * I, -2 * I }, z:sqrt())
    close({ math.log(4) + PI * I, math.log(4) - PI * I }, z:log())
    close({ -PI / 2 + far * I, -PI / 2 - far * I }, z:asin())
    close({ PI - far * I, PI + far * I }, z:acos())
    close({ far + PI * I, far - PI * I }, z:acosh())
    close({ math.log(0.6) / 2 + PI * 0.5 * I, math.log(0.6) / 2 - PI * 0.5 * I }, z:atanh())
  end)

  it("overflow only where the result does", function()
    for _, value in ipairs { 2e38 + 2e38 * I, 3e-38 - 2e-38 * I, 1e30 + 1e-10 * I, 1 + 1e-9 * I } do
      local z = tensor { value }
      close({ 1 }, z / z)
      for name in ("sqrt log log1p asin acosh atanh tanh"):gmatch "%S+" do
        close(neap[name](z:to "complex128"), neap[name](z))
      end
    end
    close(wide({ 89 + 0.8 * I }):exp(), tensor({ 89 + 0.8 * I }):exp())
    expect.close({ 5e-19 }, tensor({ 1 + 1e-9 * I }):log():real())
    expect.close({ 5e30 }, tensor({ 3e30 + 4e30 * I }):abs())
  end)

  it("have PyTorch's gradients", function()
    local z = wide { 1 + 2 * I }
    z.requires_grad = true
    z:abs():square():sum():backward()
    close({ 2 + 4 * I }, z.grad)
    close({ -3 * I }, neap.gradients((z * 3 * I):real():sum(), { z })[1])
    expect.error(function() z:sum():backward() end, "a loss must be real")
  end)

  local chains = {
    function(a, b, r) return (a * b - a / b + r) ^ b end,
    function(a, b, r) return a:matmul(b):prod(1) * b:cumprod(2):mean() / r end,
    function(a, b, r) return neap.cat({ a, r:unsqueeze(1) }):flip(1):tril() * b:std() end,
    function(a, b, r)
      local c = a:clone()
      c[1]:mul_(b[2])
      c:imag()[2] = r
      return c
    end,
    function(a, b, r)
      local pairs_of = a:real():clone()
      local view = pairs_of:view_as_complex():add_(b[1])
      pairs_of:mul_(r)
      return view
    end,
  }

  it("can be differentiated twice", function()
    local inputs = { neap.randn(2, 2, WIDE), neap.randn(2, 2, WIDE), neap.randn(2, WIDE):real() }
    local function check(fn, given)
      neap.gradcheck(fn, given)
      neap.gradcheck(
        function(a, ...) return neap.gradients(fn(a, ...):norm(), { a }, { create_graph = true })[1] end,
        given
      )
    end
    for _, chain in ipairs(chains) do
      check(chain, inputs)
    end
    for name in FUNCTIONS:gmatch "%S+" do
      check(neap[name], { inputs[1][1] })
    end
  end)

  it("pass through compile, with their gradients", function()
    for _, chain in ipairs(chains) do
      local function step(a, ...)
        local y = chain(a, ...)
        y:norm():backward()
        return y:detach()
      end
      local compiled = neap.compile(step)
      for _ = 1, 3 do
        local a, b, r = neap.randn(2, 2, WIDE), neap.randn(2, 2, WIDE), neap.randn(2, WIDE):real()
        local twin = a:clone()
        a.requires_grad, twin.requires_grad = true, true
        close(step(twin, b, r), compiled(a, b, r), 1e-10)
        close(twin.grad, a.grad, 1e-10)
      end
    end
  end)

  it("follow changing numbers and shared memory under compile", function()
    local z = wide { I, 2, 3 }
    local compiled = neap.compile(function(x, part, rate, turn)
      part:mul_(2)
      return (I * x + rate) * rate * turn
    end)
    for i = 1, 4 do
      local got = compiled(z, z:imag(), i / 7, i * I)
      close((I * z + i / 7) * (i / 7) * (i * I), got)
    end
    close({ 16 * I, 2, 3 }, z)
  end)

  it("are trained as pairs of real numbers", function()
    for _, name in ipairs { "AdamW", "SGD", "RMSprop" } do
      local z = neap.nn.parameter(neap.randn(3, WIDE))
      local x = neap.nn.parameter(z:detach():view_as_real():clone())
      local function trainer(weight)
        local opt = neap.optim[name]({ weight }, { lr = 0.1 })
        return function()
          opt:zero_grad()
          weight:abs():square():sum():backward()
          neap.optim.clip_grad_norm({ weight }, 1)
          opt:step()
        end
      end
      local step, real_step = neap.compile(trainer(z)), trainer(x)
      for _ = 1, 3 do
        step()
        real_step()
      end
      close(x:view_as_complex(), z, 1e-10)
    end
  end)

  it("are saved and exchanged", function()
    local base = os.tmpname()
    local paths = { base, base .. ".npy", base .. ".safetensors" }
    finally(function()
      for _, path in ipairs(paths) do
        os.remove(path)
      end
    end)
    local z = neap.randn(2, 3, WIDE):t()
    neap.save(paths[2], z)
    close(z, neap.load(paths[2]), 0)
    neap.save(paths[3], { z = z:to "complex64" })
    close(z, neap.load(paths[3]).z)
    expect.error(function() neap.save(paths[3], { z = z }) end, "has no complex128")
    neap.checkpoint.save(paths[3], { z = z })
    close(z, neap.checkpoint.load(paths[3]).z, 0)
    local file = assert(io.open(paths[2], "wb"))
    local header = "{'descr': '>c8', 'fortran_order': False, 'shape': ()}"
    file:write("\147NUMPY\1\0", string.char(#header, 0), header, "\63\128\0\0\64\0\0\0")
    file:close()
    close(1 + 2 * I, neap.load(paths[2]))
    close(z, neap.from_dlpack(z:to_dlpack()), 0)
    local array = ffi.new("complex double[2]", I, 2)
    close({ I, 2 }, neap.from_pointer(array, { 2 }, { dtype = "complex128", share = true }))
  end)

  it("are refused by name where they have no meaning", function()
    local z = neap.randn(2, 2, WIDE)
    for name in ("max argmin floor sign relu erf softmax sort"):gmatch "%S+" do
      expect.error(function() neap[name](z) end, name, "complex")
    end
    expect.error(function() z:lt(1) end, "lt: not defined for complex numbers")
    expect.error(function() z:matmul(z:real()) end, "one dtype")
    expect.error(function() z:gather(1, z) end, "integer dtype")
    expect.error(function() neap.randint(1, 2, { 2 }, WIDE) end, "complex")
    expect.error(function() neap.zeros({ 1, 1, 1, 1, 1, 1, 1, 1 }, WIDE):abs() end, "7 dimensions")
    expect.error(function() neap.detect_nan(core.ops.div, z * 0, z * 0) end, "first appears in div")
  end)
end)
