-- Random sparse matrices, with their dense equals.
local expect = require "spec.support.expect"
local neap = require "neap"

-- "repeated" is COO as it was given, with duplicates; "flipped" is the transpose of such a one.
local samples = { LAYOUTS = { "repeated", "flipped", "coo", "csr", "csc" } }

function samples.close(wanted, got, tolerance)
  assert(wanted.dtype == got.dtype and wanted.device == got.device, got.dtype .. " " .. got.device)
  if not got:is_complex() then return expect.close(wanted, got, tolerance) end
  expect.close(wanted:view_as_real(), got:view_as_real(), tolerance)
end

function samples.makers(device)
  local function random(shape, dtype)
    return neap.randn(shape, { dtype = dtype or "float64" }):to(device)
  end

  -- A skewed matrix has most of its entries in its first rows.
  local function matrix(height, width, count, layout, dtype, is_skewed)
    local rows = (neap.rand(count):pow(is_skewed and 4 or 1) * height):floor():to "int64" + 1
    local columns, values = neap.randint(1, width, { count }), random({ count }, dtype)
    local a = layout == "flipped"
        and neap.sparse_coo_tensor(neap.stack { columns, rows }, values, { width, height }):t()
      or neap.sparse_coo_tensor(neap.stack { rows, columns }, values, { height, width })
    local convert = ({ coo = a.coalesce, csr = a.to_sparse_csr, csc = a.to_sparse_csc })[layout]
    a = convert and convert(a) or a
    if is_skewed then return a end
    local dense = neap.zeros({ height, width }, { dtype = values.dtype, device = device })
    for i = 1, count do
      dense[{ rows:item(i), columns:item(i) }]:add_(values[i])
    end
    return a, dense
  end

  return random, matrix
end

return samples
