-- The ratios of LAPACK's own tests: a residual's 1-norm over size, norm and epsilon. It passes them
-- below 30 for systems, 50 for singular and Hermitian problems, and 20 for other eigenvalues.
local matrices = require "spec.support.matrices"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local linalg = neap.linalg

local EPSILON = { float32 = 2 ^ -24, float64 = 2 ^ -53, complex64 = 2 ^ -24, complex128 = 2 ^ -53 }

-- On each side of the sizes at which a device changes its method.
local SQUARES =
  { { 0, 0 }, { 0, 3, 3 }, { 1, 1 }, { 19, 4, 4 }, { 8, 8 }, { 2, 12, 12 }, { 45, 45 } }
local SHAPES =
  { { 0, 3 }, { 2, 3, 0 }, { 7, 3 }, { 2, 3, 7 }, { 40, 9 }, { 2, 9, 40 }, unpack(SQUARES) }

local function wide(x, ...)
  if x then return x:to(x:is_complex() and "complex128" or "float64"), wide(...) end
end

local function norm(x) return x:numel() == 0 and 0 or x:abs():sum(-2):max():item() end

local function unitary(q)
  return norm(q:adjoint():matmul(q) - neap.eye(q:size(-1), { device = q.device }))
end

local function leading(x, dim, count) return x:narrow(dim, 1, count) end

on_devices("linalg's residuals", function(device)
  -- `measure(a, hold)` calls `hold(what, residual, scale)`.
  local function each(threshold, kinds, shapes, measure)
    local failures = {}
    local function try(kind, shape, dtype)
      local a = matrices[kind](shape, dtype:find "complex"):to(dtype):to(device)
      measure(a, function(what, residual, scale)
        local size = math.max(shape[#shape], shape[#shape - 1], 1)
        local ratio = residual == 0 and 0 or residual / (size * (scale or 1) * EPSILON[dtype])
        if ratio < threshold then return end
        local sizes = table.concat(shape, " x ")
        failures[#failures + 1] = ("%s of %s %s %s: %.3g"):format(what, kind, dtype, sizes, ratio)
      end, kind)
    end
    for kind in kinds:gmatch "%S+" do
      for _, shape in ipairs(shapes) do
        for dtype in ("float32 float64 complex64 complex128"):gmatch "%S+" do
          neap.scope(try, kind, shape, dtype)
        end
      end
    end
    assert(#failures == 0, table.concat(failures, "\n"))
  end

  local ALL = "random hilbert deficient"

  local function sides(a, columns)
    local shape = a.shape
    shape[#shape] = columns
    return matrices.random(shape, a:is_complex()):to(a.dtype):to(device)
  end

  local function hold_solution(hold, what, a, x, b)
    a, x, b = wide(a, x, b)
    hold(what, norm(a:matmul(x) - b), norm(a) * norm(x))
  end

  it("are small for lu and qr", function()
    local function lu(a, hold)
      local p, l, u = wide(linalg.lu(a))
      hold("lu", norm(p:matmul(l):matmul(u) - a), norm(a))
    end
    each(30, "deficient gapped", { { 300, 4, 4 }, { 2, 125, 125 }, { 70, 66 } }, lu)
    each(30, ALL, SHAPES, function(a, hold)
      lu(a, hold)
      for _, mode in ipairs { "reduced", "complete" } do
        local q, r = wide(linalg.qr(a, { mode = mode }))
        hold(mode .. " qr", norm(q:matmul(r:triu()) - a) + norm(r - r:triu()), norm(a))
        hold(mode .. " q", unitary(q))
      end
      if a:size(-2) < a:size(-1) then return end
      local q, r =
        wide(linalg.householder_product(linalg.geqrf(a)), select(2, linalg.qr(a, { mode = "r" })))
      hold("reflectors", norm(q:matmul(r) - a), norm(a))
    end)
  end)

  it("are small for systems and inverses", function()
    each(30, "random hilbert", SQUARES, function(a, hold)
      local b, lu, pivots = sides(a, 3), linalg.lu_factor(a)
      hold_solution(hold, "solve", a, linalg.solve(a, b), b)
      hold_solution(
        hold,
        "lu_solve",
        a:adjoint(),
        linalg.lu_solve(lu, pivots, b, { adjoint = true }),
        b
      )
      hold_solution(hold, "inv", a, linalg.inv(a), neap.eye(a:size(-1), { device = device }))
      for _, stored in ipairs { a, a:transpose(-1, -2) } do
        local x = linalg.solve_triangular(stored, b, { upper = true })
        if x:isfinite():all():item() then hold_solution(hold, "triangular", stored:triu(), x, b) end
      end
      local symmetric = a + a:transpose(-1, -2) + neap.eye(a:size(-1), { device = device })
      local ld, exchanges = linalg.ldl_factor(symmetric)
      hold_solution(hold, "ldl_solve", symmetric, linalg.ldl_solve(ld, exchanges, b), b)
    end)
  end)

  it("are small for cholesky", function()
    local function measure(a, hold, kind)
      a = kind == "hilbert" and a or matrices.definite(a)
      local l, b = linalg.cholesky(a), sides(a, 2)
      hold("cholesky", norm(wide(l):matmul(wide(l):adjoint()) - a), norm(a))
      hold_solution(hold, "cholesky_solve", a, linalg.cholesky_solve(b, l), b)
    end
    each(30, "random deficient", SQUARES, measure)
    each(30, "hilbert", { { 1, 1 }, { 2, 5, 5 } }, measure)
  end)

  it("are small for svd", function()
    local function measure(a, hold)
      for _, is_full in ipairs { true, false } do
        local u, s, vh = wide(linalg.svd(a, { full_matrices = is_full }))
        local count = s:size(-1)
        local product = (leading(u, -1, count) * s:unsqueeze(-2)):matmul(leading(vh, -2, count))
        hold("svd", norm(product - a), norm(a))
        hold("u", unitary(u))
        hold("vh", unitary(vh:adjoint()))
        hold("order", norm((s - s:abs():sort(-1, { descending = true })):unsqueeze(-2)), 0)
        hold("svdvals", norm((linalg.svdvals(a) - s):unsqueeze(-2)), norm(a))
      end
    end
    each(50, ALL, SHAPES, measure)
    each(50, "unitary", { { 50, 4, 4 }, { 50, 7, 7 }, { 45, 45 } }, measure)
  end)

  it("are small for eigh", function()
    each(50, ALL, SQUARES, function(a, hold)
      a = matrices.hermitian(a)
      local w, v = wide(linalg.eigh(a:tril()))
      hold("eigh", norm((v * w:unsqueeze(-2)):matmul(v:adjoint()) - a), norm(a))
      hold("vectors", unitary(v))
      hold("order", norm((w - w:sort(-1)):unsqueeze(-2)), 0)
      hold("eigvalsh", norm((linalg.eigvalsh(a:triu(), { UPLO = "U" }) - w):unsqueeze(-2)), norm(a))
    end)
  end)

  it("are small for a tall svd, and for matrices that threads share", function()
    local function svd(a, hold)
      local u, s, vh = wide(linalg.svd(a, { full_matrices = false }))
      hold("svd", norm((u * s):matmul(vh) - a), norm(a))
    end
    each(50, "hilbert", { { 200, 9 } }, svd)
    each(30, "gapped", { { 197, 230 } }, function(a, hold)
      svd(a, hold)
      hold("vh", unitary(wide((select(3, linalg.svd(a))))))
      local p, l, u = wide(linalg.lu(a))
      hold("lu", norm(p:matmul(l):matmul(u) - a), norm(a))
      a = matrices.hermitian(leading(a, -1, 197))
      local w, v = wide(linalg.eigh(a))
      hold("eigh", norm((v * w):matmul(v:adjoint()) - a), norm(a))
    end)
  end)

  it("are small for eig", function()
    each(20, ALL, SQUARES, function(a, hold)
      local w, v = wide(linalg.eig(a))
      hold("eig", norm(a:to "complex128":matmul(v) - v * w:unsqueeze(-2)), norm(a) * norm(v))
      hold("lengths", norm(v:norm(-2, { keepdim = true }) - 1))
      hold(
        "eigvals",
        norm((wide(linalg.eigvals(a)):sum(-1) - wide(a):trace()):view(1, -1)),
        norm(a)
      )
    end)
  end)

  it("are small for least squares", function()
    each(30, ALL, SHAPES, function(a, hold)
      local b = a:matmul(sides(a:adjoint(), 2))
      hold_solution(hold, "lstsq", a, linalg.lstsq(a, b), b)
    end)
    each(30, "random deficient", SHAPES, function(a, hold, kind)
      local b, exact, inverse = sides(a, 2), wide(a, linalg.pinv(a))
      local x = wide((linalg.lstsq(a, b, { driver = kind == "random" and "gels" or "gelsd" })))
      local normal = exact:adjoint():matmul(exact:matmul(x) - b)
      hold("normal equations", norm(normal), norm(a:adjoint()) * (norm(b) + norm(a) * norm(x)))
      hold("pinv", norm(exact:matmul(inverse):matmul(exact) - a), norm(a) ^ 2 * norm(inverse))
    end)
  end)

  it("stay small at both ends of a dtype's range", function()
    for dtype, factor in pairs { float32 = 2 ^ 100, float64 = 2 ^ 900 } do
      for _, size in ipairs { 4, 12, 40, 200 } do
        local a = matrices.hermitian(matrices.random { size, size }):to(dtype):to(device)
        for name, values in pairs { svdvals = linalg.svdvals, eigvalsh = linalg.eigvalsh } do
          for _, scale in ipairs { factor, 1 / factor } do
            local off = (values(a * scale) / scale - values(a)):abs():max():item()
            assert(
              off < 50 * size * norm(a) * EPSILON[dtype],
              ("%s of %d at %g"):format(name, size, scale)
            )
          end
        end
      end
    end
  end)

  -- Longley's data (1967) and its certified values, from NIST's Statistical Reference Datasets.
  it("give the Longley regression to 9 digits", function()
    local data = neap.tensor({
      { 60323, 83.0, 234289, 2356, 1590, 107608, 1947 },
      { 61122, 88.5, 259426, 2325, 1456, 108632, 1948 },
      { 60171, 88.2, 258054, 3682, 1616, 109773, 1949 },
      { 61187, 89.5, 284599, 3351, 1650, 110929, 1950 },
      { 63221, 96.2, 328975, 2099, 3099, 112075, 1951 },
      { 63639, 98.1, 346999, 1932, 3594, 113270, 1952 },
      { 64989, 99.0, 365385, 1870, 3547, 115094, 1953 },
      { 63761, 100.0, 363112, 3578, 3350, 116219, 1954 },
      { 66019, 101.2, 397469, 2904, 3048, 117388, 1955 },
      { 67857, 104.6, 419180, 2822, 2857, 118734, 1956 },
      { 68169, 108.4, 442769, 2936, 2798, 120445, 1957 },
      { 66513, 110.8, 444546, 4681, 2637, 121950, 1958 },
      { 68655, 112.6, 482704, 3813, 2552, 123366, 1959 },
      { 69564, 114.2, 502601, 3931, 2514, 125368, 1960 },
      { 69331, 115.7, 518173, 4806, 2572, 127852, 1961 },
      { 70551, 116.9, 554894, 4007, 2827, 130081, 1962 },
    }, { dtype = "float64", device = device })
    local certified = neap.tensor({
      -3482258.63459582,
      15.0618722713733,
      -0.358191792925910e-01,
      -2.02022980381683,
      -1.03322686717359,
      -0.511041056535807e-01,
      1829.15146461355,
    }, { dtype = "float64", device = device })
    local y, design = data:select(2, 1), data:narrow(2, 2, 6):pad(2, 1, 0, { value = 1 })
    for _, driver in ipairs { "gelsd", "gels" } do
      local x, residuals = linalg.lstsq(design, y, { driver = driver })
      local off = (x / certified - 1):abs():max():item()
      assert(off < 1e-9, ("%s is off by %g"):format(driver, off))
      assert.near(1, residuals:item() / 836424.055505915, 1e-9)
    end
  end)
end)
