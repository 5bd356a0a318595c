local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local jacobian, hessian, jvp, vmap = neap.jacobian, neap.hessian, neap.jvp, neap.vmap

on_devices("derivatives", function(device)
  local function randn(...) return neap.randn({ ... }, { dtype = "float64", device = device }) end
  local function diagonal(x) return neap.eye(#x, { dtype = x.dtype, device = device }) * x end

  it("give jvp's values and tangents in the form of the results", function()
    local a, b, ta, tb = randn(3), randn(3), randn(3), randn(3)
    local value, tangent = jvp(neap.sin, a, ta)
    expect.close(a:sin(), value)
    expect.close(a:cos() * ta, tangent)
    assert.is_false(value.requires_grad or tangent.requires_grad)
    value, tangent = jvp(
      function(x, given, c) return x * given.y * c, { x:argmax(), given.y } end,
      { a, { y = b }, a },
      { ta, { y = tb }, false }
    )
    expect.close(a * b * a, value[1])
    expect.close((ta * b + a * tb) * a, tangent[1])
    expect.close(0, tangent[2][1])
    expect.close(tb, tangent[2][2])
  end)

  it("tell an input from other uses of the same tensor", function()
    local x, t = randn(3), randn(3)
    x.requires_grad = true
    expect.close(x * t, (select(2, jvp(function(y) return y * x end, x, t))))
    local function inner(y)
      return y * select(2, jvp(function(z) return y + z end, y, t))
    end
    expect.close(t * t, (select(2, jvp(inner, x, t))))
  end)

  it("give a block of the Jacobian for each result and input, in either mode", function()
    local w, x = randn(2, 3), randn(3)
    for _, mode in ipairs { "reverse", "forward" } do
      local function fn(matrix, _, given) return matrix:matmul(given.x), given.x:exp():sum() end
      local product, sum = jacobian(fn, { argnums = { 3, 1 }, mode = mode })(w, "unused", { x = x })
      expect.close(w, product[1].x)
      expect.close(diagonal(w:sum(2) ^ 0):unsqueeze(3) * x, product[2])
      expect.close(x:exp(), sum[1].x)
      expect.close(w:zeros_like(), sum[2])
      assert.is_false(product[2].requires_grad)
      assert.same({ 0, 0 }, jacobian(neap.exp, { mode = mode })(randn(0)).shape)
      expect.close(diagonal(x:exp()), neap.no_grad(jacobian(neap.exp, { mode = mode }), x))
    end
  end)

  it("give the Hessian, by blocks", function()
    local a, x, y = randn(3, 3), randn(3), randn(3)
    local function fn(u, v) return (u * a:matmul(v)):sum() + u:sin():sum() end
    for _, mode in ipairs { "reverse", "forward" } do
      expect.close(diagonal(-x:sin()), hessian(fn, { mode = mode })(x, y))
      local blocks = hessian(fn, { argnums = { 1, 2 }, mode = mode })(x, y)
      expect.close(a, blocks[1][2])
      expect.close(a:t(), blocks[2][1])
      expect.close(a:zeros_like(), blocks[2][2])
    end
  end)

  it("compose in any order, also under compile", function()
    -- Each is the derivative of an elementwise function, or the function itself.
    local ways = {
      function(fn)
        return function(x) return (select(2, jvp(fn, x, x:ones_like()))) end
      end,
      function(fn)
        return function(x) return jacobian(fn)(x:flatten()):sum(2):view(x.shape) end
      end,
      function(fn)
        return function(x)
          return jacobian(fn, { mode = "forward" })(x:flatten()):sum(1):view(x.shape)
        end
      end,
      function(fn)
        return function(x)
          if not x.requires_grad then x = neap.nn.parameter(x) end
          return neap.gradients(fn(x):sum(), { x }, { create_graph = true })[1]
        end
      end,
      function(fn)
        return function(x) return vmap(fn)(x:reshape(-1, 1)):view(x.shape) end
      end,
    }
    local x = randn(2)
    for code = 0, 5 ^ 3 - 1 do
      local fn, order = neap.sin, 0
      for place = 0, 2 do
        local way = math.floor(code / 5 ^ place) % 5 + 1
        fn, order = ways[way](fn), order + (way < 5 and 1 or 0)
      end
      expect.close((x + order * math.pi / 2):sin(), fn(x), 1e-9)
      if code % 13 == 0 then expect.close(fn(x), neap.compile(fn)(x), 1e-9) end
    end
  end)

  it("can be differentiated for a module's parameters", function()
    local model = neap.nn.Sequential(neap.nn.Linear(2, 3), neap.nn.GELU()):to(device, "float64")
    local x, t = randn(4, 2), randn(4, 2)
    local function loss(weight, tangent)
      model[1].weight = weight
      local curvature = vmap(hessian(function(row) return model(row):sum() end))(x)
      return curvature:square():sum() + select(2, jvp(model, x, tangent)):square():sum()
    end
    neap.gradcheck(loss, { randn(3, 2), t })
  end)

  it("differentiate gradients that are taken inside", function()
    local x = randn(3)
    local function gradient(y) return neap.gradients(y:sin():sum(), { y })[1] end
    expect.close(diagonal(-x:sin()), jacobian(gradient)(x))
    expect.close(-x:sin() * x, (select(2, jvp(gradient, x, x))))
  end)

  it("go through custom ops, compiled functions and recompute", function()
    local cube = neap.custom {
      forward = function(x) return x ^ 3 end,
      backward = function(g, _, x) return 3 * g * x:square() end,
    }
    local x = randn(3)
    local function recomputed(y) return neap.recompute(cube, y) end
    for _, fn in ipairs { cube, neap.compile(cube), recomputed } do
      expect.close(3 * x ^ 3, (select(2, jvp(fn, x, x))))
      expect.close(diagonal(6 * x), hessian(function(y) return fn(y):sum() end)(x))
      expect.close(6 * x, vmap(hessian(fn, { mode = "forward" }))(x))
    end
  end)

  it("run no hooks in forward mode", function()
    local x = randn(3)
    local function fn(y)
      local z = y * 2
      z:register_hook(function(g) return g:detach() * 5 end)
      return z
    end
    expect.close(2 * x, (select(2, jvp(fn, x, x))))
  end)

  it("follow complex numbers in jvp, and through real views in jacobian", function()
    local z, t = neap.complex(randn(4, 2), randn(4, 2)), neap.complex(randn(4, 2), randn(4, 2))
    local function fn(w)
      local y = w:exp() * w:conj()
      y:real():mul_(2)
      return y
    end
    local wanted = t * z:exp() * z:conj() + z:exp() * t:conj()
    wanted = neap.view_as_real(wanted + wanted:real())
    expect.close(wanted, neap.view_as_real(select(2, jvp(vmap(fn), z, t))))
    local function real(pairs_of) return neap.view_as_real(fn(neap.view_as_complex(pairs_of))) end
    local blocks = vmap(jacobian(real))(neap.view_as_real(z))
    expect.close(wanted, (blocks * neap.view_as_real(t):view(4, 1, 1, 2, 2)):sum { 4, 5 })
    expect.error(function() jacobian(fn)(z) end, "view_as_real")
  end)

  it("take more inputs than an op can", function()
    local inputs = {}
    for i = 1, 300 do
      inputs[i] = randn(1)
    end
    local value, tangent = jvp(function(list) return neap.cat(list) end, { inputs }, { inputs })
    expect.close(value, tangent)
  end)
end)

describe("derivatives", function()
  local x = neap.randn(3)

  it("refuse a custom backward that cannot be transposed", function()
    local opaque = neap.custom {
      forward = neap.exp,
      backward = function(g, y) return g:detach() * y end,
    }
    expect.error(function() jvp(opaque, x, x) end, "custom op's backward")
    expect.close(x:exp(), jacobian(opaque)(x):sum(1))
  end)

  it("refuse a tangent or a result that they would pass over", function()
    local a = neap.eye(#x):to_sparse()
    expect.error(function() jvp(neap.mul, { 2, x }, { 1, x }) end, "a tangent is given for 2")
    expect.error(function() jvp(neap.matmul, { a, x }, { a, x }) end, "for a sparse matrix")
    expect.error(function() jvp(neap.exp, { { x } }, { { x, x } }) end, "input that is missing")
    expect.error(function() jvp(neap.exp, x, neap.complex(x, x)) end, "its input is real")
    expect.error(function() jacobian(unpack) { x, a } end, "an input is a sparse matrix")
    local function both(y) return y, { a:with_values(y) } end
    expect.error(function() jvp(both, x, x) end, "jvp: a result is a sparse matrix")
    expect.error(function() vmap(both)(neap.stack { x, x }) end, "vmap: a result is a sparse")
    expect.close(x, (select(2, jvp(neap.matmul, { a, x }, { false, x }))))
  end)

  it("refuse wrong arguments", function()
    expect.error(function() jvp(neap.exp, x, neap.ones(2)) end, "jvp: a tangent is [2]")
    expect.error(function() jvp(neap.add, { x, x }, { x }) end, "2 inputs and 1 tangents")
    expect.error(function() jvp(neap.exp, { { a = x } }, { {} }) end, "a tangent must be a tensor")
    expect.error(function() jvp(neap.exp, 1, 1) end, "two tensors")
    expect.error(function() jvp(neap.exp_, x:clone(), x) end, "changed an input in place")
    expect.error(function() jvp(neap.numel, x, x) end, "returned no tensor")
    expect.error(function() jacobian(neap.exp)(neap.arange(1, 2)) end, "int64")
    expect.error(function() jacobian(neap.exp, { argnums = 2 })(x) end, "argument 2 is outside")
    expect.error(function() jacobian(neap.add, { argnums = 2 })(x, 1) end, "holds no tensor")
    expect.error(function() hessian(neap.exp, { mode = "both" }) end, "hessian: mode is 'both'")
    assert.is_true((neap.nn.parameter(x) * 2).requires_grad)
  end)
end)
