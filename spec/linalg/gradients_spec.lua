-- First and second derivatives against finite differences, and compiled steps against eager ones.
local expect = require "spec.support.expect"
local matrices = require "spec.support.matrices"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local linalg = neap.linalg
local hermitian, definite = matrices.hermitian, matrices.definite

local function joined(...)
  local parts = {}
  for i, x in ipairs { ... } do
    parts[i] = (x:is_complex() and x:view_as_real() or x):flatten()
  end
  return neap.cat(parts)
end

local function sizes(x) return (x * x:conj()):real() end

local function svd(a)
  local u, s, vh = linalg.svd(a, { full_matrices = false })
  return s, sizes(u), u:matmul(vh)
end

local function of_rank_two(fn)
  return function(left, right, ...) return (fn(left:matmul(right), ...)) end
end

local SQUARE, TALL, WIDE, SIDES = { 3, 3 }, { 3, 2 }, { 2, 3 }, { 2, 3, 1 }

-- Each is a name, a function whose results do not depend on phases, and its arguments' shapes.
local CASES = {
  { "solve", linalg.solve, SQUARE, SIDES },
  {
    "solve from the right",
    function(a, b) return linalg.solve(a, b, { left = false }) end,
    { 2, 2, 2 },
    { 1, 2 },
  },
  {
    "solve_triangular",
    function(a, b) return linalg.solve_triangular(a, b, { upper = true }) end,
    SQUARE,
    TALL,
  },
  { "inv", linalg.inv, SQUARE },
  { "det", linalg.det, { 2, 3, 3 } },
  { "det of a singular matrix", of_rank_two(linalg.det), TALL, WIDE },
  { "slogdet", linalg.slogdet, SQUARE },
  { "lu of a tall matrix", function(a) return select(2, linalg.lu(a)) end, TALL },
  { "lu of a wide matrix", function(a) return select(2, linalg.lu(a)) end, WIDE },
  {
    "lu_solve",
    function(a, b)
      local lu, pivots = linalg.lu_factor(a)
      return linalg.lu_solve(lu, pivots, b, { adjoint = true })
    end,
    SQUARE,
    SIDES,
  },
  { "cholesky", function(a) return linalg.cholesky(definite(a), { upper = true }) end, SQUARE },
  { "qr of a tall matrix", linalg.qr, TALL },
  { "qr of a wide matrix", linalg.qr, WIDE },
  { "householder_product", linalg.householder_product, TALL, { 2 } },
  { "svd of a tall matrix", svd, TALL },
  { "svd of a wide matrix", svd, WIDE },
  { "svdvals", linalg.svdvals, WIDE },
  {
    "eigh",
    function(a)
      local w, v = linalg.eigh(hermitian(a))
      return w, sizes(v)
    end,
    SQUARE,
  },
  {
    "eig",
    function(a)
      local w, v = linalg.eig(a)
      return (w * w * w):sum(), (sizes(v) * w):sum(-1)
    end,
    SQUARE,
  },
  { "pinv", of_rank_two(linalg.pinv), { 4, 2 }, WIDE },
  { "lstsq", of_rank_two(linalg.lstsq), TALL, WIDE, { 3 } },
  { "matrix_exp", linalg.matrix_exp, { 2, 2 } },
  { "matrix_sqrth", function(a) return linalg.matrix_sqrth(definite(a)) end, { 2, 2 } },
  { "polar", linalg.polar, TALL },
}

on_devices("linalg's gradients", function(device)
  local function draw(case, is_complex)
    local inputs = {}
    for i = 3, #case do
      inputs[i - 2] = matrices.random(case[i], is_complex):to(device)
    end
    return inputs
  end

  -- A function's results and the gradients of a weighted sum of them, as one vector.
  local function with_gradients(fn)
    return function(...)
      local inputs = { ... }
      for i, x in ipairs(inputs) do
        inputs[i] = x.requires_grad and x or x:detach()
        inputs[i].requires_grad = true
      end
      local y = joined(fn(unpack(inputs)))
      local weights = neap.arange(1, #y, { dtype = "float64", device = device }):cos()
      return joined(y, unpack(neap.gradients((y * weights):sum(), inputs, { create_graph = true })))
    end
  end

  -- One random direction stands for all: the derivative along it against a central difference.
  local function check_along(fn, inputs)
    local directions, found = {}, 0
    for i, x in ipairs(inputs) do
      directions[i], x.requires_grad = matrices.random(x.shape, x:is_complex()):to(device), true
    end
    local y = fn(unpack(inputs))
    local weights = neap.randn_like(y)
    for i, g in ipairs(neap.gradients((y * weights):sum(), inputs)) do
      found = found + (g:conj() * directions[i]):real():sum():item()
    end
    local function at(step)
      local moved = {}
      for i, x in ipairs(inputs) do
        moved[i] = x:detach() + step * directions[i]
      end
      return (fn(unpack(moved)) * weights):sum():item()
    end
    assert.near((at(1e-6) - at(-1e-6)) / 2e-6, found, 1e-6 * (1 + math.abs(found)))
  end

  for _, case in ipairs(CASES) do
    it("hold twice for " .. case[1], function()
      for _, is_complex in ipairs { false, true } do
        check_along(with_gradients(case[2]), draw(case, is_complex))
      end
    end)
  end

  it("agree with jvp, and under vmap with a loop", function()
    for _, case in ipairs(CASES) do
      local function fn(...) return joined(case[2](...)) end
      local inputs, others, both, ahead, behind = draw(case), draw(case), {}, {}, {}
      for i, x in ipairs(inputs) do
        both[i], ahead[i], behind[i] =
          neap.stack { x, others[i] }, x + 1e-6 * others[i], x - 1e-6 * others[i]
      end
      local _, tangent = neap.jvp(fn, inputs, others)
      local off = ((fn(unpack(ahead)) - fn(unpack(behind))) / 2e-6 - tangent):abs():max():item()
      assert(off < 1e-5 * (1 + tangent:abs():max():item()), case[1])
      local function step(...) return with_gradients(case[2])(...):detach() end
      expect.close(
        neap.stack { step(unpack(inputs)), step(unpack(others)) },
        neap.vmap(step)(unpack(both)),
        1e-9
      )
    end
  end)

  it("hold where values repeat, for the functions that are smooth there", function()
    for _, fn in ipairs {
      linalg.det,
      linalg.pinv,
      linalg.polar,
      linalg.matrix_exp,
      function(a) return linalg.matrix_sqrth(hermitian(a)) end,
    } do
      check_along(with_gradients(fn), { neap.eye(3, { dtype = "float64", device = device }) })
    end
  end)

  it("are the cofactors for det, whatever the rank", function()
    local a = neap.tensor({
      { { 1, 2, 0 }, { 2, 4, 0 }, { 0, 0, 3 } },
      { { 0, 1, 0 }, { 0, 0, 1 }, { 0, 0, 0 } },
      { { 1, 1, 1 }, { 1, 1, 1 }, { 1, 1, 1 } },
    }, { device = device, requires_grad = true })
    linalg.det(a):sum():backward()
    expect.close({
      { { 12, -6, 0 }, { -6, 3, 0 }, { 0, 0, 0 } },
      { { 0, 0, 0 }, { 0, 0, 0 }, { 1, 0, 0 } },
      { { 0, 0, 0 }, { 0, 0, 0 }, { 0, 0, 0 } },
    }, a.grad)
    check_along(with_gradients(linalg.det), { a:detach():to "float64" })
  end)

  it("are refused where they do not exist", function()
    local a = neap.randn(3, 2, { device = device, requires_grad = true })
    expect.error(function() linalg.qr(a, { mode = "complete" }):sum():backward() end, "not unique")
    expect.error(function() linalg.geqrf(a):sum():backward() end, "geqrf has no gradient")
  end)

  -- The third call on a GPU is a graph, unless a step waits for the device.
  for _, names in ipairs {
    "solve inv slogdet lu_solve cholesky solve_triangular",
    "svdvals eigh eig matrix_exp",
  } do
    it("are the same under compile for " .. names, function()
      local chosen = {}
      for _, case in ipairs(CASES) do
        if (" " .. names .. " "):find(" " .. case[1] .. " ", 1, true) then
          chosen[#chosen + 1] = case
        end
      end
      local function step(lists)
        local results = {}
        for i, case in ipairs(chosen) do
          results[i] = with_gradients(case[2])(unpack(lists[i])):detach()
        end
        return neap.cat(results)
      end
      local compiled = neap.compile(step)
      for _ = 1, 4 do
        local lists = {}
        for i, case in ipairs(chosen) do
          lists[i] = draw(case, case[1] == "inv")
        end
        expect.close(step(lists), compiled(lists), 1e-10)
      end
    end)
  end
end)
