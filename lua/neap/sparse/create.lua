-- Makes sparse matrices. Every index is checked here, since the kernels trust them.
local Matrix = require "neap.sparse.matrix"
local Pattern = require "neap.sparse.pattern"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local make = require "neap.ops.create"

require "neap.sparse.algebra"

local ops = core.ops

---@class neap.sparse.create
local M = {}

local OPTIONS = { dtype = { "string" }, device = { "string" }, requires_grad = false }
local FROM_ONE = " (neap counts from 1: add 1 to 0-based ones)"

---@param format string
---@param ... any
local function fail(format, ...) check.fail("sparse", format, ...) end

---@param given Tensor|table
---@param options MakeOptions
---@param indices Tensor|table whose device a list of values takes
---@return Tensor
local function read_values(given, options, indices)
  local values = given --[[@as Tensor]]
  if not check.is_tensor(given) then
    local device = options.device or check.is_tensor(indices) and indices.device or nil
    values = make.tensor(given, { dtype = options.dtype, device = device })
  end
  values = values:to(options.dtype or values.dtype, options.device)
  if values.ndim ~= 1 then
    fail("the values have shape %s; they must be a vector", check.shape_text(values.shape))
  end
  if options.requires_grad and not values.requires_grad then
    values = values:detach()
    values.requires_grad = true
  end
  return values
end

---@param what string
---@param given Tensor|table
---@param device string
---@param shape integer[]? that it must have, if not any vector's
---@return Tensor int64
local function read_indices(what, given, device, shape)
  local ids = given --[[@as Tensor]]
  if not check.is_tensor(given) then
    ids = make.tensor(given, { dtype = "float64" })
    if not ids:eq(ids:floor()):logical_and(ids:abs():lt(2 ^ 53)):all():item() then
      fail("%s must be whole numbers", what)
    end
  elseif not dtype.is_integer(ids.dtype) then
    fail("%s is %s; it must have an integer dtype", what, ids.dtype)
  end
  local found, wanted = check.shape_text(ids.shape), shape and check.shape_text(shape)
  if shape and found ~= wanted or not shape and (ids.ndim ~= 1 or #ids == 0) then
    fail("%s has shape %s; it must be %s", what, found, wanted or "a vector, and not empty")
  end
  return ids:to("int64", device)
end

---@param size integer[]?
---@return integer? rows
---@return integer? columns
local function read_size(size)
  if size and (#size ~= 2 or math.min(unpack(size)) < 0) then
    fail("the size is %s; a sparse matrix has two dimensions", check.shape_text(size))
  end
  return size and size[1], size and size[2]
end

---Checks that positions lie in a dimension.
---@param what "row"|"column"
---@param ids Tensor
---@param size integer? by default, the largest of them
---@return integer size
local function extent(what, ids, size)
  if #ids == 0 then return size or 0 end
  local least, most = ids:min():item(), ids:max():item()
  size = size or math.max(most, 1)
  if least < 1 or most > size then
    local place = (least < 1 and ids:argmin() or ids:argmax()):item()
    local format = "entry %d has %s %.0f, which is outside 1..%.0f%s"
    fail(format, place, what, ids:item(place), size, least == 0 and FROM_ONE or "")
  end
  return size
end

---A matrix from the row and column of each value, in any order. Duplicates add up.
---@type fun(indices: Tensor|table, values: Tensor|table, size: integer[]?, options: MakeOptions?): SparseMatrix
M.sparse_coo_tensor = define(
  "sparse_coo_tensor",
  "indices:ids values:values size:shape?",
  OPTIONS,
  function(indices, values, size, options)
    values = read_values(values, options, indices)
    indices = read_indices("indices", indices, values.device, { 2, #values })
    local height, width = read_size(size)
    height, width = extent("row", indices[1], height), extent("column", indices[2], width)
    local pattern, places = Pattern.gather(height, width, indices[1], indices[2])
    return Matrix.new("coo", pattern, values, false, places)
  end
)

---The row or column of each entry, from where each starts.
---@param what string
---@param starts Tensor
---@param count integer of entries
---@return Tensor
local function expanded(what, starts, count)
  local first, last, lines = starts:item(1), starts:item(-1), #starts - 1
  if first ~= 1 or last ~= count + 1 then
    local format = "%s goes from %.0f to %.0f; it must go from 1 to %d, one past the values%s"
    fail(format, what, first, last, count + 1, first == 0 and FROM_ONE or "")
  end
  local falls = starts:narrow(1, 1, lines):gt(starts:roll(-1, 1):narrow(1, 1, lines)):nonzero()
  if #falls > 0 then fail("%s falls after position %d", what, falls:item(1, 1)) end
  return starts:searchsorted(ops.ramp(1, 1, "int64", starts.device, count), { right = true }) - 1
end

---@param layout "csr"|"csc"
---@param names { starts: string, ids: string, major: "row"|"column", minor: "row"|"column" }
---@return fun(starts: Tensor|table, ids: Tensor|table, values: Tensor|table, size: integer[]?, options: MakeOptions?): SparseMatrix
local function compressed(layout, names)
  local signature = ("%s:ids %s:ids values:values size:shape?"):format(names.starts, names.ids)
  local function body(starts, ids, values, size, options)
    values = read_values(values, options, ids)
    local lines, length = read_size(size)
    if layout == "csc" then
      lines, length = length, lines
    end
    starts = read_indices(names.starts, starts, values.device, lines and { lines + 1 })
    ids = read_indices(names.ids, ids, values.device, { #values })
    length = extent(names.minor, ids, length)
    local majors = expanded(names.starts, starts, #values)
    local pattern, places = Pattern.gather(#starts - 1, length, majors, ids)
    if places then
      local ranks = Pattern.ranks(majors, ids, length)
      local place = ranks:diff():le(0):nonzero():item(1, 1) + 1
      local format =
        "%s must rise within each %s, but do not at entry %d; sparse_coo_tensor takes any order"
      fail(format, names.ids, names.major, place)
    end
    return Matrix.new(layout, pattern, values, layout == "csc")
  end
  return define(("sparse_%s_tensor"):format(layout), signature, OPTIONS, body)
end

M.sparse_csr_tensor = compressed(
  "csr",
  { starts = "crow_indices", ids = "col_indices", major = "row", minor = "column" }
)
M.sparse_csc_tensor = compressed(
  "csc",
  { starts = "ccol_indices", ids = "row_indices", major = "column", minor = "row" }
)

---@param name string
---@param layout SparseLayout
---@return fun(x: Tensor|SparseMatrix): SparseMatrix
local function converter(name, layout)
  local convert = define(name, "x:matrix", {}, function(x)
    if check.is_sparse(x) then return x.layout == layout and x or Matrix.as(x, layout) end
    if x.ndim ~= 2 then fail("x has shape %s; it must be a matrix", check.shape_text(x.shape)) end
    if layout == "csc" then x = x:t() end
    local ids, width = x:ne(0):nonzero(), x:size(2)
    local rows, columns = ids:select(2, 1), ids:select(2, 2)
    local values = x:flatten()[Pattern.ranks(rows, columns, width)]
    return Matrix.new(layout, Pattern.new(#x, width, rows, columns), values, layout == "csc")
  end)
  Matrix.methods[name] = convert
  return convert
end

M.to_sparse = converter("to_sparse", "coo")
M.to_sparse_csr = converter("to_sparse_csr", "csr")
M.to_sparse_csc = converter("to_sparse_csc", "csc")

---A matrix whose diagonal `offsets[k]` holds `diagonals[k]`, each value in its own column.
---@type fun(diagonals: Tensor, offsets: Tensor|integer[], size: integer[], options: { layout: SparseLayout? }?): SparseMatrix
local spdiags = define(
  "spdiags",
  "diagonals offsets:ids size:shape",
  { layout = "coo" },
  function(diagonals, offsets, size, options)
    if not ({ coo = true, csr = true, csc = true })[options.layout] then
      fail("the layout is '%s'; it must be coo, csr or csc", options.layout)
    end
    if diagonals.ndim == 1 then diagonals = diagonals:unsqueeze(1) end
    if diagonals.ndim ~= 2 then fail("the diagonals must be a vector or a matrix") end
    read_size(size)
    local height, width = size[1], size[2]
    offsets = read_indices("offsets", offsets, diagonals.device, { #diagonals })
    if #offsets:unique() < #offsets then fail "an offset is listed twice" end
    diagonals = diagonals:narrow(2, 1, math.min(width, diagonals:size(2)))
    local columns =
      ops.ramp(1, 1, "int64", diagonals.device, diagonals:size(2)):expand(diagonals.shape)
    local rows = columns - offsets:unsqueeze(2)
    local is_in = rows:ge(1):logical_and(rows:le(height))
    local pattern, places = Pattern.gather(height, width, rows[is_in], columns[is_in])
    return Matrix.as(Matrix.new("coo", pattern, diagonals[is_in], false, places), options.layout)
  end
)

-- The others are names of `neap` itself.
return setmetatable({ spdiags = spdiags }, { __index = M })
