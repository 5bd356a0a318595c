local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local replays = require "spec.support.replays"
local samples = require "spec.support.sparse"

local sparse, close, LAYOUTS = neap.sparse, samples.close, samples.LAYOUTS

on_devices("sparse products", function(device)
  local random, matrix = samples.makers(device)

  for _, dtype in ipairs { "float32", "float64", "complex128" } do
    it("are the dense ones in " .. dtype, function()
      for _, layout in ipairs(LAYOUTS) do
        local a, dense = matrix(7, 9, 25, layout, dtype)
        for _, shape in ipairs { { 9 }, { 9, 3 }, { 2, 3, 9, 4 }, { 9, 0 }, { 0, 9, 2 } } do
          local x = random(shape, dtype)
          close(dense:matmul(x), a:matmul(x))
          x = x.ndim > 1 and x:transpose(-1, -2) or x
          close(x:matmul(dense:t()), x:matmul(a:t()))
        end
        for _, other in ipairs(LAYOUTS) do
          local b, right = matrix(9, 5, 15, other, dtype)
          local product = sparse.mm(a, b)
          assert.equal(a.layout, product.layout)
          close(dense:matmul(right), product:to_dense())
        end
        local u, v = random({ 7, 3 }, dtype), random({ 3, 9 }, dtype)
        local sampled = sparse.sampled_addmm(a, u, v, { alpha = 2, beta = 3 })
        close(3 * dense + 2 * u:matmul(v) * dense:ne(0), sampled:to_dense())
      end
    end)
  end

  it("take rows of any length, and dense sides of any width", function()
    for _, dtype in ipairs { "float32", "float64" } do
      local lengths = neap.tensor({ 0, 64, 65, 63, 700, 0, 0, 600, 256, 3, 257, 129 }):to(device)
      local mask = neap.arange(1, 700, { device = device }):le(lengths:unsqueeze(2))
      local dense = (random({ 12, 700 }, dtype) * 3):round():clamp(1) * mask
      local a = dense:to_sparse_csr()
      for _, width in ipairs { 1, 2, 4, 7, 24, 33, 136, 255 } do
        local x = (random({ 2 * 700 * width + 1 }, dtype) * 3):round()
        for first = 1, 2 do
          local y = x:narrow(1, first, 2 * 700 * width):view(2, 700, width)
          expect.close(dense:matmul(y), a:matmul(y), 0)
          local u = y[1]:narrow(1, 1, 12)
          local sampled = sparse.sampled_addmm(a, u, y[2]:t(), { beta = 0 })
          expect.close(u:matmul(y[2]:t()) * mask, sampled:to_dense(), 0)
        end
      end
    end
  end)

  it("of two sparse matrices take long rows and many columns", function()
    for _, case in ipairs {
      { 40, 300, 900, 500, 9000 },
      { 30, 40, 200, 400000, 6000 },
      { 300, 300, 900, 300, 900 },
    } do
      local height, inner, count, width, more = unpack(case)
      local a = matrix(height, inner, count, "csr", "float64", true)
      local b = matrix(inner, width, more, "csr", "float64", true)
      local product, x = a:matmul(b), random { width, 2 }
      close(a:matmul(b:matmul(x)), product:matmul(x))
      local checked = neap.sparse_csr_tensor(
        product:crow_indices(),
        product:col_indices(),
        product:values(),
        product.shape
      )
      assert.is_true(checked:values():ne(0):all():item())
      expect.close(product:values(), a:matmul(b):values(), 0)
    end
  end)

  it("take empty matrices", function()
    for _, size in ipairs { { 0, 3 }, { 3, 0 }, { 0, 0 }, { 2, 3 } } do
      local dense = neap.zeros(size, { device = device })
      local a, x = dense:to_sparse(), random({ size[2], 2 }, "float32")
      close(dense:matmul(x), a:matmul(x))
      close(dense:matmul(dense:t()), a:matmul(a:t()):to_dense())
      close(dense, (a + a:clone():to_sparse_csc() * a):to_dense())
    end
  end)

  it("let no NaN through a place without an entry", function()
    local a = neap.tensor({ { 2, 0 }, { 0, 0 } }):to(device):to_sparse_csr()
    assert.same({ 2, 0 }, a:matmul(neap.tensor({ 1, 0 / 0 }):to(device)):totable())
  end)

  it("reduce each row's terms in other ways", function()
    local a = neap.tensor({ { 2, -1 }, { 0, 0 } }):to(device):to_sparse()
    local x = neap.tensor({ { 1 }, { 4 } }):to(device)
    for reduce, wanted in pairs { sum = -2, mean = -1, amax = 2, amin = -4 } do
      assert.same({ { wanted }, { 0 } }, sparse.mm(a, x, { reduce = reduce }):totable())
    end
    assert.same({ { -1 }, { 12 } }, sparse.addmm(x, a, x, { beta = 3, alpha = 2 }):totable())
  end)

  for _, dtype in ipairs { "float64", "complex128" } do
    it("have first and second gradients in " .. dtype, function()
      local a, b = matrix(3, 4, 6, "repeated", dtype), matrix(4, 3, 5, "csc", dtype)
      local function all(u, v, x)
        local left, right = a:with_values(u), b:with_values(v)
        local square = left:matmul(right)
          + sparse.sampled_addmm(left, x[1]:t(), x[2]:matmul(x[1]:t())):matmul(right)
        return square:matmul(left:matmul(x)):sum() + x[1]:t():matmul(right):sum()
      end
      local inputs = { a:values(), b:values(), random({ 2, 4, 3 }, dtype) / 2 }
      assert(neap.gradcheck(all, inputs))
      for _, x in ipairs(inputs) do
        x.requires_grad = true
      end
      inputs[3].requires_grad = device == "cpu" and dtype == "float64"
      assert(
        neap.gradcheck(
          function(u, v, x)
            return neap.cat(neap.gradients(all(u, v, x):real(), { u, v }, { create_graph = true }))
          end,
          inputs
        )
      )
    end)
  end

  it("have gradients after their matrices are collected", function()
    local dense, x = random { 3, 4 }, random { 3, 2 }
    dense.requires_grad, x.requires_grad = true, true
    local y = dense:to_sparse_csr():matmul(dense:t():to_sparse_csr()):matmul(x):sum()
    collectgarbage()
    collectgarbage()
    local wanted = neap.gradients(dense:matmul(dense:t()):matmul(x):sum(), { dense, x })
    for i, got in ipairs(neap.gradients(y, { dense, x })) do
      close(wanted[i], got)
    end
  end)

  it("are batched by vmap, and have tangents", function()
    local a, dense = matrix(4, 4, 9, "csc")
    local xs, values = random { 3, 4 }, random { 3, a:nnz() }
    close(xs:matmul(dense:t()), neap.vmap(function(x) return a:matmul(x) end)(xs))
    local function loss(v, x)
      local b = a:with_values(v)
      return b:matmul(b):matmul(x:expand(2, 3, 4):transpose(2, 3)):square():sum()
    end
    local slopes = neap.vmap(neap.jacobian(loss))(values, xs)
    for i = 1, 3 do
      close(neap.jacobian(loss)(values[i], xs[i]), slopes[i])
    end
    local _, tangent = neap.jvp(function(x) return a:matmul(x) end, { xs[1] }, { xs[2] })
    close(dense:matmul(xs[2]), tangent)
  end)

  it("are replayed by compile, with gradients", function()
    local runs = replays.compare(4, function()
      local a = matrix(6, 6, 14, "repeated", "float32")
      local values = a:values()
      values.requires_grad = true
      return function(x)
        local b = a:with_values(values)
        local y = (b:matmul(b) + a:t()):matmul(x) + x:t():matmul(b):t()
        return neap.gradients(y:square():sum(), { values })[1]
      end, function() return random({ 6, 3 }, "float32") end
    end)
    assert.equal(1, runs)
  end)

  it("follow a change of matrix under compile", function()
    local x = random { 5 }
    local step = neap.compile(function(a) return a:t():matmul(x), a * 2 end)
    for _ = 1, 3 do
      local a, dense = matrix(5, 5, 8, "repeated")
      for _ = 1, 2 do
        a, dense = -a, -dense
        local y, doubled = step(a)
        close(dense:t():matmul(x), y)
        close(dense * 2, doubled:to_dense())
      end
    end
    expect.error(function() neap.compile(neap.to_sparse)(random { 2, 2 }) end, "compile")
  end)

  it("refuse operands that do not fit", function()
    local a = matrix(2, 3, 3, "csr")
    expect.error(
      function() a:matmul(random { 2 }) end,
      "matmul: shapes [2, 3] and [2]",
      "products_spec"
    )
    expect.error(function() a:matmul(a) end, "cannot be multiplied")
    expect.error(function() random({}):matmul(a) end, "cannot be multiplied")
    expect.error(function() a:to("int64"):matmul(random({ 3 }):to "int64") end, "not int64")
    expect.error(
      function() sparse.sampled_addmm(a, random { 2, 1 }, random { 1, 2 }) end,
      "same columns"
    )
  end)
end)
