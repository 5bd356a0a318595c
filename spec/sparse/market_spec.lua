local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local samples = require "spec.support.sparse"

local sparse = neap.sparse

describe("Matrix Market files", function()
  local folder, path
  local _, matrix = samples.makers "cpu"

  before_each(function()
    neap.seed(1)
    folder = files.make_folder()
    path = folder .. "a.mtx"
  end)
  after_each(function() files.remove_folder(folder) end)

  local function read(text)
    return sparse.mmread(files.write(path, "%%MatrixMarket matrix " .. text))
  end
  local function dense(a) return neap.is_tensor(a) and a or a:to_dense() end

  it("are read in every field and symmetry", function()
    for text, wanted in pairs {
      ["coordinate real general\n2 3 3\n2 1 .5\n1 3 -2e1\n2 1 1"] = { { 0, 0, -20 }, { 1.5, 0, 0 } },
      ["coordinate integer symmetric\n2 2 2\n1 1 4\n2 1 -3\n"] = { { 4, -3 }, { -3, 0 } },
      ["coordinate real skew-symmetric\n2 2 1\n1 2 7\n"] = { { 0, 7 }, { -7, 0 } },
      ["coordinate pattern symmetric\n2 2 2\n2 1\n2 2\n"] = { { 0, 1 }, { 1, 1 } },
      ["coordinate real general\n1 2 0\n"] = { { 0, 0 } },
      ["array real general\n2 3\n1\n2\n3\n4\n5\n6\n"] = { { 1, 3, 5 }, { 2, 4, 6 } },
      ["array integer symmetric\n3 3\n1\n2\n3\n4\n5\n6\n"] = {
        { 1, 2, 3 },
        { 2, 4, 5 },
        { 3, 5, 6 },
      },
      ["array real skew-symmetric\n3 3\n1\n2\n3\n"] = { { 0, -1, -2 }, { 1, 0, -3 }, { 2, 3, 0 } },
    } do
      assert.same(wanted, dense(read(text)):totable())
    end
    local z = read("coordinate complex hermitian\n2 2 2\n1 1 3 0\n2 1 1 2\n"):to_dense()
    assert.same({ { { 3, 0 }, { 1, -2 } }, { { 1, 2 }, { 0, 0 } } }, z:view_as_real():totable())
  end)

  it("are read as people save them", function()
    local text = "\239\187\191%%matrixmarket MATRIX Coordinate Double General \n% é\n\n  %\n"
      .. " 1\t4  4\n1 1 +1.5D+01\n\n% between\n+1 2 0.25-100 % after\n1.0 3 -Inf\n01 4 1E0\n\n\26"
    for _, ending in ipairs { "\n", "\r\n", "\r" } do
      local a = sparse.mmread(files.write(path, (text:gsub("\n", ending))))
      assert.same({ { 15, 0.25e-100, -math.huge, 1 } }, a:to_dense():totable())
    end
    assert.equal(0, os.execute("gzip " .. path))
    local a = sparse.mmread(path .. ".gz", { dtype = "float32" })
    assert.same({ "float32", 4 }, { a.dtype, a:nnz() })
    files.write(path, files.read(path .. ".gz"):sub(1, -12))
    expect.error(function() sparse.mmread(path) end, path, "cut short")
  end)

  it("are refused by name, and at their line", function()
    for text, message in pairs {
      [""] = "does not begin with '%%MatrixMarket matrix'",
      ["coordinate quaternion general\n"] = "unknown field 'quaternion'",
      ["array pattern general\n"] = "neither an array",
      ["coordinate real general\n"] = "cut short before its sizes",
      ["coordinate real general\n3000000000 1 0"] = "line 2: a size is 3000000000",
      ["coordinate real general\n9 9 2000000000\n1 1 1"] = "it has 1 of its 2000000000 entries",
      ["array real symmetric\n2000000000 2000000000\n1"] = "cut short",
      ["coordinate real general\n2 2 1\n1 1 1\n2 2 2"] = "line 4: the header gives only 1",
      ["coordinate real general\n2 2 1\n0 1 1"] = "line 3: there is no place (0, 1)",
      ["coordinate real general\n2 2 1\n1 nan 1"] = "no place (1, nan)",
      ["coordinate real general\n2 2 1\n1 1"] = "it has 2 numbers, and needs 3",
      ["coordinate real general\n2 2 1\n1 1 1,5"] = "'1,5' is not a number",
      ["coordinate integer general\n2 2 1\n1 1 1.5"] = "1.5 is not an integer",
      ["coordinate integer general\n2 2 1\n1 1 9007199254740993"] = "under 2^53",
      ["coordinate real symmetric\n2 3 0"] = "must be square",
      ["coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1"] = "entries in both",
      ["coordinate real skew-symmetric\n2 2 1\n1 1 1"] = "its diagonal",
      ["coordinate real general\n%" .. ("x"):rep(2 ^ 22)] = "line 2 is over 1 MiB",
    } do
      expect.error(function() read(text) end, "market_spec", "mmread: " .. path, message)
    end
  end)

  it("keep every bit through writing", function()
    for _, dtype in ipairs { "float32", "float64", "complex128", "int32" } do
      local a = dtype == "int32" and (matrix(5, 5, 12, "csc") * 9):to(dtype)
        or matrix(5, 5, 12, "repeated", dtype)
      local forms = {
        general = a,
        symmetric = a + a:t(),
        ["skew-symmetric"] = a - a:t(),
        hermitian = a + a:adjoint(),
      }
      for symmetry, each in pairs(forms) do
        for _, given in ipairs { each, (each:to_dense()) } do
          sparse.mmwrite(path, given, { symmetry = symmetry, comment = "two\nlines" })
          assert.is_true(
            dense(sparse.mmread(path, { dtype = dtype })):eq(dense(given)):all():item()
          )
        end
      end
    end
    local large = matrix(900, 800, 50000, "csr", "float64", true)
    sparse.mmwrite(path, large)
    expect.close(large:values(), sparse.mmread(path):values(), 0)
    sparse.mmwrite(
      path,
      neap.tensor({ { 0, 2 }, { 3, 0 } }):to_sparse(),
      { pattern = true, symmetry = "symmetric" }
    )
    assert.equal(
      "%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n",
      files.read(path)
    )
  end)

  it("are left as they were by a write that fails", function()
    files.write(path, "old")
    local a = neap.tensor({ { 0, 2 }, { 0, 0 } }):to_sparse()
    expect.error(
      function() sparse.mmwrite(path, a, { symmetry = "symmetric" }) end,
      "is not symmetric"
    )
    expect.error(function() sparse.mmwrite(path, a:to "int64" * 2 ^ 52) end, "2^53")
    assert.equal("old", files.read(path))
  end)
end)
