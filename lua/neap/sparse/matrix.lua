-- The class of sparse matrices: what one holds, and the forms that it can be turned into.
local Pattern = require "neap.sparse.pattern"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local primitives = require "neap.sparse.primitives"

local ops = core.ops

---@alias SparseLayout "coo"|"csr"|"csc"

---@class SparseMatrix: neap.sparse.algebra
---@field shape integer[]
---@field ndim integer
---@field dtype string
---@field device string
---@field requires_grad boolean
---@field layout SparseLayout
---@field pattern SparsePattern internal, like the rest
---@field is_flipped boolean the pattern is that of the transpose; always so for CSC, never for CSR
---@field stored Tensor the values
---@field places Tensor? of a COO matrix's values in the pattern, if they are not in its order
---@field to_sparse fun(a: SparseMatrix): SparseMatrix
---@field to_sparse_csr fun(a: SparseMatrix): SparseMatrix
---@field to_sparse_csc fun(a: SparseMatrix): SparseMatrix
---@operator add(SparseMatrix|Tensor): SparseMatrix|Tensor
---@operator sub(SparseMatrix|Tensor): SparseMatrix|Tensor
---@operator mul(SparseMatrix|Tensor|number): SparseMatrix
---@operator div(Tensor|number): SparseMatrix
---@operator unm: SparseMatrix
local methods = {}

local Matrix = { methods = methods, metatable = { is_sparse = true } }

---@param layout SparseLayout
---@param pattern SparsePattern
---@param values Tensor
---@param is_flipped boolean
---@param places Tensor?
---@return SparseMatrix
function Matrix.new(layout, pattern, values, is_flipped, places)
  return setmetatable({
    layout = layout,
    pattern = pattern,
    stored = values,
    is_flipped = is_flipped,
    places = places,
  }, Matrix.metatable)
end

---@param a SparseMatrix
---@param values Tensor
---@return SparseMatrix
function Matrix.like(a, values)
  return Matrix.new(a.layout, a.pattern, values, a.is_flipped, a.places)
end

---A vector in which each place has the sum of the values that name it.
---@param count integer
---@param places Tensor
---@param values Tensor
---@return Tensor
function Matrix.sums(count, places, values)
  return ops.full(0, values.dtype, values.device, count):index_add(1, places, values)
end

---The pattern of a matrix, or of its transpose, and one value for each of its entries.
---@param a SparseMatrix
---@param is_flipped boolean
---@return SparsePattern
---@return Tensor
function Matrix.ordered(a, is_flipped)
  local values = a.places and Matrix.sums(a.pattern.count, a.places, a.stored) or a.stored
  if a.is_flipped == is_flipped then return a.pattern, values end
  return primitives.transposed(a.pattern, values)
end

---@param a SparseMatrix
---@param layout SparseLayout
---@return SparseMatrix without duplicates, and in that layout's order
function Matrix.as(a, layout)
  local pattern, values = Matrix.ordered(a, layout == "csc")
  return Matrix.new(layout, pattern, values, layout == "csc")
end

---The row and the column of each stored value. They must not be given out.
---@param a SparseMatrix
---@return Tensor rows
---@return Tensor columns
function Matrix.coordinates(a)
  local rows, columns = a.pattern.rows, a.pattern.columns
  if a.places then
    rows, columns = rows[a.places], columns[a.places]
  end
  if a.is_flipped then return columns, rows end
  return rows, columns
end

---@type table<string, fun(a: SparseMatrix): any>
local getters = {
  ndim = function() return 2 end,
  dtype = function(a) return a.stored.dtype end,
  device = function(a) return a.stored.device end,
  requires_grad = function(a) return a.stored.requires_grad end,
}

function getters.shape(a)
  local height, width = a.pattern.height, a.pattern.width
  return a.is_flipped and { width, height } or { height, width }
end

---@param a SparseMatrix
---@param key any
---@return any
function Matrix.metatable.__index(a, key)
  if type(key) ~= "string" then
    check.fail("sparse", "a sparse matrix cannot be indexed; see its to_dense, values and indices")
  end
  if getters[key] then return getters[key](a) end
  return methods[key]
end

function Matrix.metatable.__newindex()
  check.fail(
    "sparse",
    "a sparse matrix cannot be assigned to; change its values(), or make another"
  )
end

---@param a SparseMatrix
---@return string
function Matrix.metatable.__tostring(a) return require "neap.sparse.format"(a) end

---@param name string
---@param signature string of the arguments after the matrix
---@param body function
---@return function
local function method(name, signature, body) return define(name, "a:sparse " .. signature, {}, body) end

---@type fun(a: SparseMatrix, dim: integer?): integer
methods.size = method(
  "size",
  "dim:number?",
  function(a, dim) return dim and a.shape[check.position("size", "dimension", dim, 2)] or a.shape end
)

---How many values are stored.
---@type fun(a: SparseMatrix): integer
methods.nnz = method("nnz", "", function(a) return #a.stored end)

---The stored values themselves.
---@type fun(a: SparseMatrix): Tensor
methods.values = method("values", "", function(a) return core.share(a.stored) end)

---A matrix with the same indices and other values.
---@type fun(a: SparseMatrix, values: Tensor): SparseMatrix
methods.with_values = method("with_values", "values", function(a, values)
  if values.ndim ~= 1 or #values ~= #a.stored or values.device ~= a.device then
    local format = "the values are %s on %s; they must be [%d] on %s"
    check.fail(
      "with_values",
      format,
      check.shape_text(values.shape),
      values.device,
      #a.stored,
      a.device
    )
  end
  return Matrix.like(a, values)
end)

---@param name string
---@param layout SparseLayout
---@param read fun(a: SparseMatrix): Tensor
---@return fun(a: SparseMatrix): Tensor
local function index_reader(name, layout, read)
  return method(name, "", function(a)
    if a.layout ~= layout then
      local format = "the matrix is %s; convert it by to_sparse%s"
      check.fail(name, format, a.layout:upper(), layout == "coo" and "" or "_" .. layout)
    end
    return read(a):to "int64"
  end)
end

---@param a SparseMatrix
---@return Tensor
local function starts(a) return (a.pattern:inputs()) end

---@param a SparseMatrix
---@return Tensor
local function minors(a) return a.pattern.columns end

---@type fun(a: SparseMatrix): Tensor
methods.crow_indices = index_reader("crow_indices", "csr", starts)
---@type fun(a: SparseMatrix): Tensor
methods.col_indices = index_reader("col_indices", "csr", minors)
---@type fun(a: SparseMatrix): Tensor
methods.ccol_indices = index_reader("ccol_indices", "csc", starts)
---@type fun(a: SparseMatrix): Tensor
methods.row_indices = index_reader("row_indices", "csc", minors)
---@type fun(a: SparseMatrix): Tensor
methods.indices = index_reader("indices", "coo", function(a)
  local rows, columns = Matrix.coordinates(a)
  return ops.cat({ rows:unsqueeze(1), columns:unsqueeze(1) }, 1)
end)

---@type fun(a: SparseMatrix): boolean
methods.is_coalesced = method(
  "is_coalesced",
  "",
  function(a) return a.layout ~= "coo" or not (a.places or a.is_flipped) end
)

---@type fun(a: SparseMatrix): SparseMatrix
methods.coalesce = method("coalesce", "", function(a) return Matrix.as(a, a.layout) end)

---@type fun(a: SparseMatrix): Tensor
methods.to_dense = method("to_dense", "", function(a)
  local shape = a.shape
  local dense = ops.full(0, a.dtype, a.device, shape)
  local rows, columns = Matrix.coordinates(a)
  return dense:flatten():index_add(1, Pattern.ranks(rows, columns, shape[2]), a.stored):view(shape)
end)

local FLIPPED = { coo = "coo", csr = "csc", csc = "csr" }

---The transpose, which shares the values.
---@type fun(a: SparseMatrix): SparseMatrix
methods.t = method(
  "t",
  "",
  function(a) return Matrix.new(FLIPPED[a.layout], a.pattern, a.stored, not a.is_flipped, a.places) end
)

---@type fun(a: SparseMatrix, first: integer, second: integer): SparseMatrix
methods.transpose = method("transpose", "first:whole second:whole", function(a, first, second)
  first = check.position("transpose", "dimension", first, 2)
  return first == check.position("transpose", "dimension", second, 2) and a or a:t()
end)

---@type fun(a: SparseMatrix, target: string, other: string?): SparseMatrix
methods.to = method("to", "target:string other:string?", function(a, target, other)
  local values = a.stored:to(target, other)
  if a.places and values.dtype ~= a.dtype then return a:coalesce():to(target, other) end
  local pattern, places = a.pattern:to(values.device, a.places)
  return Matrix.new(a.layout, pattern, values, a.is_flipped, places)
end)

---@param name string of a linear op of tensors
---@return fun(a: SparseMatrix): SparseMatrix
local function on_values(name)
  return method(name, "", function(a) return Matrix.like(a, a.stored[name](a.stored)) end)
end

---@type fun(a: SparseMatrix): SparseMatrix
methods.clone, methods.detach = on_values "clone", on_values "detach"
---@type fun(a: SparseMatrix): SparseMatrix
methods.neg, methods.conj = on_values "neg", on_values "conj"
---@type fun(a: SparseMatrix): SparseMatrix
methods.real, methods.imag = on_values "real", on_values "imag"

---@type fun(a: SparseMatrix): SparseMatrix
methods.adjoint = method("adjoint", "", function(a) return a:t():conj() end)

return Matrix
