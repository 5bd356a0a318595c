local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local samples = require "spec.support.sparse"

local sparse, close = neap.sparse, samples.close

on_devices("iterative solvers", function(device)
  local random, matrix = samples.makers(device)

  -- Hermitian and positive definite for cg.
  local function system(method, n, dtype)
    local a = matrix(n, n, 3 * n, "csr", dtype)
    if method == "cg" then a = a:matmul(a:adjoint()) end
    return a
      + sparse.spdiags(
        neap.linspace(5, 50, n, { dtype = a.dtype, device = device }),
        { 0 },
        { n, n }
      )
  end

  local function residual(a, x, b) return ((b - a:matmul(x)):norm() / b:norm()):item() end

  for _, method in ipairs { "cg", "bicgstab", "gmres" } do
    local solve = sparse[method]

    it(method .. " solves with a sparse matrix, a dense one or a function", function()
      for dtype, goal in pairs { float32 = 1e-5, float64 = 1e-8, complex128 = 1e-8 } do
        local a, b = system(method, 40, dtype), random({ 40 }, dtype)
        for _, given in ipairs { a, a:to_dense(), function(v) return a:matmul(v) end } do
          local x, report = solve(given, b)
          assert.same({ true, "converged", dtype }, { report.converged, report.reason, x.dtype })
          assert.is_true(residual(a, x, b) <= goal * 1.05 and report.iterations <= 50)
        end
      end
    end)

    it(method .. " gains from a preconditioner and from a start", function()
      local a, b, every = system(method, 60), random { 60 }, 1
      local x, plain = solve(a, b, { check_every = every })
      local diagonal = a:diagonal()
      local y, helped =
        solve(a, b, { check_every = every, M = function(v) return v / diagonal end })
      close(x, y, 1e-6)
      assert.is_true(helped.iterations < plain.iterations)
      local inverse = neap.linalg.inv(a:to_dense())
      assert.equal(1, select(2, solve(a, b, { check_every = every, M = inverse })).iterations)
      close(b / diagonal, (solve(function(v) return v:mul_(diagonal) end, b)), 1e-6)
      assert.equal(0, select(2, solve(a, b, { x0 = x })).iterations)
    end)

    it(method .. " solves each column to its own scale, however seldom it looks", function()
      local a = system(method, 12)
      local scales = neap.tensor({ 1e200, 1, 1e-200 }, { dtype = "float64", device = device })
      local b = random { 12, 3 }
      local x = solve(a, (b * scales):pad(2, 0, 1), { check_every = 50 })
      close(neap.linalg.solve(a:to_dense(), b), x:narrow(2, 1, 3) / scales, 1e-6)
      assert.equal(0, x:select(2, 4):abs():max():item())
      close(b, (solve(neap.eye(12, { device = device }):to_sparse(), b, { check_every = 7 })))
      assert.same({ 0 }, solve(random { 0, 0 }, random { 0 }).shape)
      assert.same({ 12, 0 }, solve(a, random { 12, 0 }).shape)
    end)

    it(method .. " says when it fails", function()
      local a, b = system(method, 30), random { 30 }
      expect.error(
        function() solve(a, b, { maxiter = 2 }) end,
        method .. ": no convergence after 2",
        "solvers_spec"
      )
      local x, report = solve(a, b, { maxiter = 2, strict = false })
      assert.same({ false, "maxiter", 2 }, { report.converged, report.reason, report.iterations })
      assert.near(residual(a, x, b), report.residual, 1e-12)
      assert.equal("stalled", select(2, solve(a * 0, b, { strict = false })).reason)
      assert.equal("not finite", select(2, solve(a * (0 / 0), b, { strict = false })).reason)
      expect.error(function()
        solve(a, b, { M = function(v) return v * (0 / 0) end })
      end, "NaN")
      expect.error(function() solve(a, random { 3 }) end, "A is [30, 30]; it must be [3, 3]")
      expect.error(function()
        solve(function() end, b)
      end, "A must give a tensor of shape [30]")
    end)

    it(method .. " has the gradients of the exact solution, twice", function()
      local a, b = system(method, 5, "complex128"), random({ 5, 2 }, "complex128")
      local values = a:values()
      values.requires_grad, b.requires_grad = true, true
      local function gradients(x)
        local first = neap.gradients(x:abs():square():sum(), { values, b }, { create_graph = true })
        return neap.cat {
          first[1],
          first[2]:flatten(),
          neap.gradients(first[2]:abs():sum(), { values })[1],
        }
      end
      local wanted = gradients(neap.linalg.solve(a:to_dense(), b))
      local options = { rtol = 1e-12, M = neap.diag(1 / a:diagonal():detach()) }
      close(wanted, gradients(solve(a, b, options)), 1e-9)
      close(wanted, gradients(solve(a:to_dense(), b, options)), 1e-9)
      expect.error(function() solve(neap.neg, b) end, "no gradient")
    end)
  end

  it("refuse a derivative that they cannot give", function()
    local d = neap.tensor({ 1, 2, 4 }, { dtype = "float64", device = device })
    local function by_function(v)
      return (sparse.cg(function(u) return u * v end, d))
    end
    expect.error(function() neap.jvp(by_function, d, d) end, "no gradient", "no_grad")
    close(d / d, neap.no_grad(by_function, neap.nn.parameter(d)), 1e-7)
    local inverse = neap.jacobian(function(b) return (sparse.cg(d:diag(), b)) end)
    expect.error(function() inverse(d) end, "cg: it cannot run under vmap, jacobian")
  end)

  it("keep their precision under autocast", function()
    local a, b = system("cg", 20, "float32"):to_dense(), random({ 20 }, "float32")
    assert.is_true(residual(a, neap.autocast("bfloat16", sparse.gmres, a, b), b) <= 2e-5)
  end)

  it("gmres restarts, and solves what no shorter space can", function()
    local shift = neap.eye(8, { dtype = "float64", device = device }):roll(1, 1)
    local b = shift[1]
    close(shift:t():matmul(b), (sparse.gmres(shift, b)))
    assert.equal(
      "stalled",
      select(2, sparse.gmres(shift, b, { restart = 4, strict = false })).reason
    )
    local a, c = system("gmres", 40), random { 40 }
    assert.is_true(residual(a, sparse.gmres(a, c, { restart = 3 }), c) <= 1e-8)
  end)
end)
