local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local samples = require "spec.support.sparse"

local close, LAYOUTS = samples.close, samples.LAYOUTS

on_devices("sparse matrices", function(device)
  local random, matrix = samples.makers(device)
  local on, DENSE = { device = device }, { { 1, 0, 2 }, { 0, 0, 0 }, { 0, 3, 4 } }

  it("count indices and starts from 1", function()
    local csr = neap.sparse_csr_tensor({ 1, 3, 3, 5 }, { 1, 3, 2, 3 }, { 1, 2, 3, 4 }, on)
    assert.same(
      { DENSE, "csr", device, 4 },
      { csr:to_dense():totable(), csr.layout, csr.device, csr:nnz() }
    )
    local csc = csr:to_sparse_csc()
    local parts =
      { csc:ccol_indices():totable(), csc:row_indices():totable(), csc:values():totable() }
    assert.same({ { 1, 2, 3, 5 }, { 1, 3, 1, 3 }, { 1, 3, 2, 4 } }, parts)
    assert.same(
      DENSE,
      neap.sparse_csc_tensor(parts[1], parts[2], parts[3], { 3, 3 }, on):to_dense():totable()
    )
    assert.same({ { 1, 1, 3, 3 }, { 1, 3, 2, 3 } }, csc:to_sparse():indices():totable())
  end)

  it("keep duplicates until they are coalesced", function()
    local a = neap.sparse_coo_tensor({ { 2, 1, 2 }, { 1, 2, 1 } }, { 1, 2, 4 }, on)
    assert.same(
      { false, { { 2, 1, 2 }, { 1, 2, 1 } } },
      { a:is_coalesced(), a:indices():totable() }
    )
    a = a:coalesce()
    assert.same(
      { true, { { 1, 2 }, { 2, 1 } }, { 2, 5 } },
      { a:is_coalesced(), a:indices():totable(), a:values():totable() }
    )
    assert.equal(
      "float32 [2, 2] on " .. device .. ", COO with 2 entries\n(1, 2)  2\n(2, 1)  5",
      tostring(a)
    )
  end)

  it("refuse bad indices", function()
    local coo, csr = neap.sparse_coo_tensor, neap.sparse_csr_tensor
    for message, arguments in pairs {
      ["entry 2 has row 0, which is outside 1..2 (neap counts from 1"] = {
        coo,
        { { 1, 0 }, { 1, 1 } },
      },
      ["entry 1 has column 3, which"] = { coo, { { 1, 2 }, { 3, 1 } } },
      ["row 4294967297"] = { coo, { { 1, 2 ^ 32 + 1 }, { 1, 1 } } },
      ["whole numbers"] = { coo, { { 1, 1.5 }, { 1, 1 } } },
      ["must have an integer dtype"] = { coo, neap.ones(2, 2) },
      ["indices has shape [2, 1]; it must be [2, 2]"] = { coo, { { 1 }, { 1 } } },
      ["must go from 1 to 3, one past the values (neap"] = { csr, { 0, 1, 2 }, { 1, 1 } },
      ["goes from 1 to 4"] = { csr, { 1, 2, 4 }, { 1, 1 } },
      ["crow_indices falls after position 2"] = { csr, { 1, 9, 3 }, { 1, 1 } },
      ["crow_indices has shape [2]; it must be [3]"] = { csr, { 1, 3 }, { 1, 2 } },
      ["must rise within each row, but do not at entry 2"] = { csr, { 1, 3, 3 }, { 2, 2 } },
      ["column -1"] = { csr, { 1, 2, 3 }, { 1, -1 } },
    } do
      local given = { unpack(arguments, 2) }
      given[#given + 1], given[#given + 2], given[#given + 3] = { 5, 6 }, { 2, 2 }, on
      expect.error(function() arguments[1](unpack(given)) end, message, "_tensor: ", "matrix_spec")
    end
    expect.error(function() coo({ { 1 }, { 1 } }, { 1 }, { 2 ^ 31, 1 }) end, "at most")
    expect.error(function() coo({ { 1 }, { 1 } }, { 1 }, { 1, 1, 1 }) end, "two dimensions")
  end)

  it("share no indices with the caller, and outlive scopes", function()
    local ids = neap.tensor({ { 1, 2 }, { 1, 2 } }, { dtype = "int32", device = device })
    local a = neap.scope(
      function() return neap.sparse_coo_tensor(ids, { 1, 2 }):to_sparse_csr() end
    )
    ids:fill_(1000)
    a:col_indices():fill_(1000)
    a:crow_indices():fill_(1000)
    for _ = 1, 2 do
      assert.equal(3, neap.scope(function() return a:t():matmul(neap.ones(2, on)):sum():item() end))
    end
  end)

  it("take no memory for rows without entries", function()
    local a = neap.sparse_coo_tensor({ { 2e9, 1 }, { 2e9 - 1, 2e9 } }, { 1, 2 }, on)
    local sum = (a + a:t()):coalesce()
    assert.same({ { 1, 2e9 - 1, 2e9, 2e9 }, { 2e9, 2e9, 1, 2e9 - 1 } }, sum:indices():totable())
  end)

  for _, dtype in ipairs { "float32", "complex128" } do
    it("convert, scale and add as dense ones do in " .. dtype, function()
      for _, layout in ipairs(LAYOUTS) do
        local a, dense = matrix(4, 5, 12, layout, dtype)
        for _, name in ipairs { "to_sparse", "to_sparse_csr", "to_sparse_csc" } do
          close(dense, a[name](a):to_dense())
          close(dense, dense[name](dense):to_dense())
        end
        close(dense:adjoint(), a:adjoint():to_dense())
        close(dense:to "cpu", a:to("cpu"):to_dense())
        close(dense, a:to("cpu"):to(device):coalesce():to_dense())
        close(dense:diagonal(), a:diagonal())
        close(-dense * 3 / 4, (-(3 * a) / 4):to_dense())
        for _, shape in ipairs { {}, { 5 }, { 4, 1 }, { 4, 5 } } do
          local x = random(shape, dtype)
          close(dense * x * x, (x * a * x):to_dense())
          close(dense / x, (a / x):to_dense())
          close(dense + x, x + a)
          close(dense - x, a - x)
          close(x - dense, x - a)
        end
        for _, dims in ipairs { 1, -1, { 1, 2 } } do
          close(dense:sum(dims), a:sum(dims))
          close(dense:sum(dims, { keepdim = true }), a:sum(dims, { keepdim = true }))
        end
        for _, other in ipairs(LAYOUTS) do
          local b, right = matrix(4, 5, 9, other, dtype)
          close(dense + right, (a + b):to_dense())
          close(dense - right, (a - b):to_dense())
          close(dense * right, (a * b):to_dense())
        end
      end
    end)
  end

  it("pass gradients to their values", function()
    local a, b = matrix(3, 3, 7, "repeated"), matrix(3, 3, 4, "csc")
    assert(neap.gradcheck(function(u, v, x)
      local left, right = a:with_values(u), b:with_values(v)
      return ((left + right) * x - left * right):to_dense() + left:sum(1) + right:diagonal()
    end, { a:values(), b:values(), random { 3, 1 } }))
    local leaf = neap.sparse_coo_tensor(
      { { 1 }, { 2 } },
      { 5 },
      { device = device, requires_grad = true }
    )
    leaf:sum():backward()
    assert.same({ 1 }, leaf:values().grad:totable())
  end)

  it("are made from diagonals", function()
    local diagonals = neap.tensor({ { 1, 2, 3 }, { 4, 5, 6 } }, on)
    local a = neap.sparse.spdiags(diagonals, { 1, -1 }, { 3, 4 }, { layout = "csc" })
    assert.same({ { 0, 2, 0, 0 }, { 4, 0, 3, 0 }, { 0, 5, 0, 0 } }, a:to_dense():totable())
  end)

  it("are refused by ops for tensors", function()
    local a = matrix(2, 2, 2, "csr")
    expect.error(function() neap.exp(a) end, "exp: ", "a sparse matrix")
    expect.error(function() random({ 2, 2 }):add_(a) end, "a sparse matrix")
    expect.error(function() return random { 2, 2 } / a end, "a sparse matrix")
    expect.error(function() return a + 1 end, "add: b must be a tensor")
    expect.error(function() return a[1] end, "cannot be indexed")
    expect.error(function() a:indices() end, "the matrix is CSR; convert it by to_sparse")
  end)
end)
