-- Known values, batches, and what linalg refuses.
local expect = require "spec.support.expect"
local matrices = require "spec.support.matrices"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

local linalg = neap.linalg

local NAN, INF = 0 / 0, math.huge

on_devices("linalg", function(device)
  local function tensor(values) return neap.tensor(values, { dtype = "float64", device = device }) end
  local function random(...) return matrices.random({ ... }):to(device) end
  local function eye(size) return neap.eye(size, { dtype = "float64", device = device }) end

  -- A GPU raises a fault at the next read.
  local function refused(fn, ...)
    expect.error(function() fn():totable() end, ...)
  end

  it("finds determinants, ranks, norms and condition numbers", function()
    local a, flat = tensor { { 1, -2 }, { -3, 4 } }, tensor { { 1, 2 }, { 2, 4 } }
    expect.close({ -2, 0 }, linalg.det(neap.stack { a, flat }))
    expect.close({ -1, math.log(2) }, neap.stack { linalg.slogdet(a) })
    expect.close({ 0, -INF }, neap.stack { linalg.slogdet(flat) })
    expect.close({ NAN, -INF, math.log(4) }, linalg.logdet(neap.stack { a, flat, 2 * eye(2) }))
    expect.close(1, linalg.det(eye(0)))
    assert.same({ 2, 1 }, linalg.matrix_rank(neap.stack { a, flat }):totable())
    assert.equal(1, linalg.matrix_rank(a, { atol = 1 }):item())
    assert.equal(1, linalg.matrix_rank(flat, { hermitian = true }):item())
    local norms =
      { fro = 30 ^ 0.5, nuc = 34 ^ 0.5, 6, (34 ^ 0.5 + 26 ^ 0.5) / 2, [-1] = 4, [INF] = 7 }
    for ord, value in pairs(norms) do
      expect.close(value, linalg.matrix_norm(a, { ord = ord }))
    end
    expect.close({ 3, 7 }, linalg.norm(a, 2, { ord = 1 }))
    expect.close(4, linalg.vector_norm(a, { ord = INF }))
    expect.close(norms[2] ^ 2 / 2, linalg.cond(a))
    expect.close({ 21, INF }, linalg.cond(neap.stack { a, flat }, { p = 1 }))
  end)

  it("finds functions of matrices", function()
    local turns = tensor({ 0, 0.5, 40 }):view(3, 1, 1)
    local quarter = tensor { { 0, -1 }, { 1, 0 } }
    expect.close(turns:cos() * eye(2) + turns:sin() * quarter, linalg.matrix_exp(turns * quarter))
    local step = tensor { { 1, 1 }, { 1, 0 } }
    expect.close({ { 89, 55 }, { 55, 34 } }, linalg.matrix_power(step, 10))
    expect.close({ { -1, 2 }, { 2, -3 } }, linalg.matrix_power(step, -3))
    expect.close(eye(2), linalg.matrix_power(step, 0))
    expect.close({ { 2, 1 }, { 1, 2 } }, linalg.matrix_sqrth(tensor { { 5, 4 }, { 4, 5 } }))
    local u, h = linalg.polar(quarter:matmul(tensor { { 2, 1 }, { 1, 2 } }))
    expect.close(quarter, u)
    expect.close({ { 2, 1 }, { 1, 2 } }, h)
  end)

  it("finds products, and solves tensor equations", function()
    expect.close({ -3, 6, -3 }, linalg.cross(tensor { 1, 2, 3 }, tensor { 4, 5, 6 }))
    expect.close({ 32 }, linalg.vecdot(tensor { { 1, 2, 3 } }, tensor { 4, 5, 6 }))
    expect.close({ { 1, 2, 4 }, { 1, 0, 0 } }, linalg.vander(tensor { 2, 0 }, { N = 3 }))
    local a, b, c, d = random(5), random(5, 2), random(2, 6), random(6)
    expect.close(a:matmul(b):matmul(c):matmul(d), linalg.multi_dot { a, b, c, d })
    local whole, x = random(6, 2, 3), random(2, 3)
    local sides = (whole * x):sum { 2, 3 }
    expect.close(x, linalg.tensorsolve(whole, sides), 1e-10)
    expect.close(x, linalg.tensorinv(whole, { ind = 1 }):matmul(sides), 1e-10)
    local low = random(9, 2):matmul(random(2, 7))
    for fn, wanted in pairs { [linalg.svd_lowrank] = low, [linalg.pca_lowrank] = low - low:mean(1) } do
      local u, s, v = fn(low, { q = 2 })
      expect.close(wanted, (u * s):matmul(v:t()), 1e-10)
    end
    local reflectors, tau = linalg.geqrf(low)
    local _, r = linalg.qr(low, { mode = "complete" })
    expect.close(low, linalg.ormqr(reflectors, tau, r), 1e-10)
  end)

  it("broadcasts batches, and takes any strides", function()
    for _, size in ipairs { 3, 10 } do
      local a = random(2, 1, size, 2 * size)[{ {}, {}, {}, { 1, 2 * size, 2 } }]
      local b = random(3, 2, size):transpose(2, 3)
      expect.close(b:expand(2, 3, size, 2), a:matmul(linalg.solve(a, b)), 1e-9)
      expect.close(b, a[1][1]:matmul(linalg.solve(a[1][1], b)), 1e-9)
      local vectors = random(2, 1, size)
      expect.close(vectors, linalg.vecdot(a, linalg.solve(a, vectors):unsqueeze(-2)), 1e-9)
      assert.same({ 3, size, 0 }, linalg.solve(a[1][1], b:narrow(3, 1, 0)).shape)
    end
  end)

  it("gives a matrix in a large batch what it gets alone", function()
    for size, count in pairs { [3] = 70000, [10] = 300 } do
      local a = matrices.definite(random(count, size, size))
      for _, fn in ipairs { linalg.inv, linalg.cholesky, linalg.svdvals, linalg.eigvalsh } do
        expect.close(fn(a[-1]), fn(a)[-1], 1e-10)
      end
    end
  end)

  it("keeps its precision under autocast", function()
    local a = random(5, 5):to "float32"
    expect.close(linalg.pinv(a), neap.autocast("bfloat16", linalg.pinv, a))
  end)

  it("names the matrix that is singular or indefinite", function()
    for _, size in ipairs { 3, 40 } do
      local a = eye(size):expand(2, 3, size, size):clone()
      a[{ 2, 2, 2, 2 }] = 0
      local singular = "matrix 5 of the batch is singular: pivot 2 is 0"
      refused(function() return linalg.solve(a, eye(size)) end, singular)
      refused(function() return linalg.inv(a) end, "inv", singular)
      refused(function() return linalg.lu_factor(a) end, singular)
      refused(function() return linalg.solve_triangular(a, a, { upper = true }) end, singular)
      refused(function() return linalg.ldl_factor(a) end, singular)
      refused(function() return linalg.inv(a[2][2]) end, "the matrix is singular")
      refused(function() return neap.compile(linalg.inv)(a) end, "inv", singular)
      refused(
        function() return linalg.cholesky(a) end,
        "matrix 5 of the batch is not positive definite",
        "order 2"
      )
      refused(
        function() return linalg.cholesky(-a[1][1]) end,
        "the matrix is not positive definite"
      )
    end
  end)

  it("finds a singular matrix or a NaN wherever a device changes its method", function()
    for size, count in pairs { [4] = 300, [70] = 1, [180] = 3 } do
      local a = random(count, size, size)
      a[{ count, {}, 2 }] = 0
      local singular = ("matrix %d of the batch is singular: pivot 2 is 0"):format(count)
      refused(function() return linalg.inv(a) end, singular)
      refused(function() return linalg.lu_factor(a) end, singular)
      a[{ count, 1, size }] = NAN
      assert.equal(size * size, linalg.inv(a):isnan():sum():item())
    end
  end)

  it("factorises a batch whose pivots are subnormal", function()
    local a = (random(150, 12, 12) * 2 ^ -130):to "float32"
    local p, l, u = linalg.lu(a)
    local product = p:matmul(l):to "float64":matmul(u:to "float64")
    expect.close(a:to "float64" * 2 ^ 130, product * 2 ^ 130, 1e-3)
  end)

  it("refuses a NaN or passes it on, and leaves the other matrices alone", function()
    for _, size in ipairs { 2, 40 } do
      local a = eye(size):expand(2, size, size):clone()
      a[{ 2, 1, 1 }], a[{ 2, 1, 2 }] = 0, NAN
      expect.close({ 1, NAN }, linalg.det(a))
      expect.close({ 1, NAN }, (linalg.slogdet(a)))
      expect.close(neap.stack { eye(size), eye(size) * NAN }, linalg.inv(a))
      assert(linalg.matrix_exp(a)[2]:isnan():all():item())
      assert(select(2, linalg.qr(a))[2]:isnan():any():item())
      expect.close(1, linalg.eigvalsh(a):max()) -- the upper triangle is not read
      for _, bad in ipairs { NAN, INF } do
        a[{ 2, 2, 1 }] = bad
        for name in ("cholesky svd svdvals eigh eig pinv matrix_rank"):gmatch "%S+" do
          refused(
            function() return linalg[name](a) end,
            "matrix 2 of the batch holds a NaN or an infinity"
          )
        end
      end
    end
  end)

  it("refuses pivots that lead outside the matrix", function()
    for _, size in ipairs { 2, 40 } do
      local pivots = neap.full({ size }, size + 1, { dtype = "int32", device = device })
      refused(function() return linalg.lu_solve(eye(size), pivots, eye(size)) end, "is outside 1..")
      refused(function() return linalg.lu_unpack(eye(size), pivots) end, "is outside 1..")
      refused(
        function() return linalg.ldl_solve(eye(size), -pivots, eye(size)) end,
        "is outside 1.."
      )
    end
  end)

  it("names what is wrong with its arguments, at the caller's line", function()
    local here = "functions_spec.lua"
    refused(function() return linalg.inv(random(2, 3)) end, here, "linalg.inv", "[2, 3]", "square")
    refused(function() return linalg.svd(random(3)) end, "linalg.svd", "at least 2 dimensions")
    refused(function() return linalg.det(eye(2):to "bfloat16") end, "a is bfloat16")
    refused(function() return linalg.solve(eye(2), random(3, 1)) end, "[2, 2] and [3, 1]")
    refused(function() return linalg.solve(eye(2), eye(2):to "float32") end, "one dtype")
    refused(
      function() return linalg.solve(random(2, 2, 2), random(3, 2, 2)) end,
      "do not broadcast"
    )
    refused(function() return linalg.solve_triangular(eye(2), eye(2)) end, "upper")
    refused(function() return linalg.matrix_norm(eye(2), 1) end, "{ ord = }")
    refused(function() return linalg.qr(eye(2), { mode = "full" }) end, "'full'")
  end)

  it("writes through a diagonal, also under compile", function()
    local function damped(a)
      local b = a * 2
      b:diagonal({ offset = 1 }):add_(1)
      return b
    end
    local wanted = { { 2, 1, 0 }, { 0, 2, 1 }, { 0, 0, 2 } }
    expect.close(wanted, damped(eye(3)))
    expect.close(wanted, neap.compile(damped)(eye(3)))
  end)
end)

describe("a large factorisation", function()
  it("runs on several threads, from a small stack", function()
    local script = [[
      local neap = require "neap"
      local a = neap.randn(800, 800, { dtype = "float64" })
      io.write(tostring(a:matmul(neap.linalg.inv(a)):allclose(neap.eye(800), { atol = 1e-6 })))
    ]]
    assert.equal("true", (process.shell('ulimit -s 128; NEAP_THREADS=2 luajit -e "$1"', script)))
  end)
end)
