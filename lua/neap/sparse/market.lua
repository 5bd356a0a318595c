-- Matrix Market files, as NIST defines them: a banner, comments, the sizes, and a line an entry.
local Matrix = require "neap.sparse.matrix"
local Pattern = require "neap.sparse.pattern"
local Text = require "neap.sparse.market_text"
local check = require "neap.base.check"
local core = require "neap.core"
local create = require "neap.sparse.create"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local ffi = require "ffi"
local file = require "neap.io.file"
local parts = require "neap.ops.complex.parts"

local ops = core.ops

---@class neap.sparse.market
local M = {}

---@alias MarketSymmetry "general"|"symmetric"|"skew-symmetric"|"hermitian"

---@class MarketHeader
---@field is_dense boolean
---@field field "real"|"integer"|"complex"|"pattern"
---@field symmetry MarketSymmetry
---@field height integer
---@field width integer
---@field count integer of lines of entries

local EXACT = 2 ^ 53
local NUMBERS = { real = 1, integer = 1, complex = 2, pattern = 0 } -- for each value
local SPELLINGS = { double = "real", ["unsigned-integer"] = "integer" }

---What lies across the diagonal from each value.
---@type table<string, fun(x: Tensor): Tensor>
local MIRRORS = {
  symmetric = function(x) return x end,
  ["skew-symmetric"] = function(x) return -x end,
  hermitian = function(x) return x:conj() end,
}

---@param text MarketText
---@return MarketHeader
local function read_banner(text)
  local line = (text:next_line(true) or ""):sub(1, 200):gsub("^\239\187\191", ""):lower()
  local object, format, field, symmetry =
    line:match "^%%%%?matrixmarket%s+(%S+)%s+(%S+)%s+(%S+)%s+(%S+)%s*$"
  if not object then
    text:fail "it does not begin with '%%%%MatrixMarket matrix', a format, a field and a symmetry"
  end
  field = SPELLINGS[field] or field
  if object ~= "matrix" then text:fail("it holds a %s, and not a matrix", object) end
  if format ~= "coordinate" and format ~= "array" then text:fail("unknown format '%s'", format) end
  if not NUMBERS[field] then text:fail("unknown field '%s'", field) end
  if not MIRRORS[symmetry] and symmetry ~= "general" then
    text:fail("unknown symmetry '%s'", symmetry)
  end
  if field == "pattern" and (format == "array" or symmetry == "skew-symmetric") then
    text:fail "a pattern can be neither an array nor skew-symmetric"
  end
  return { is_dense = format == "array", field = field, symmetry = symmetry }
end

---@param text MarketText
---@return MarketHeader
local function read_header(text)
  local header, sizes = read_banner(text), ffi.new "double[3]"
  if not text:next_numbers(sizes, 0, header.is_dense and 2 or 3) then
    text:fail "it is cut short before its sizes"
  end
  for i = 0, 2 do
    if not (sizes[i] % 1 == 0 and sizes[i] >= 0 and sizes[i] <= Pattern.MOST) then
      text:fail_here("a size is %.14g; it must be whole, from 0 to %d", sizes[i], Pattern.MOST)
    end
  end
  local n = sizes[0]
  header.height, header.width, header.count =
    n, sizes[1], header.is_dense and n * sizes[1] or sizes[2]
  if header.symmetry == "general" then return header end
  if n ~= header.width then text:fail_here("a %s matrix must be square", header.symmetry) end
  if header.is_dense then
    header.count = n * (n + (header.symmetry == "skew-symmetric" and -1 or 1)) / 2
  end
  return header
end

---Makes the check of each line. Either triangle may be listed, but entries in both would add up.
---@param text MarketText
---@param header MarketHeader
---@return fun(numbers: ffi.cdata*, at: integer)
local function inspector(text, header)
  local side = 0
  return function(numbers, at)
    local value = header.field == "integer" and numbers[header.is_dense and at or at + 2] or 0
    if value % 1 ~= 0 or math.abs(value) >= EXACT then
      text:fail_here("%.17g is not an integer under 2^53", value)
    end
    if header.is_dense then return end
    local row, column = numbers[at], numbers[at + 1]
    local is_whole = row % 1 == 0 and column % 1 == 0
    if
      not (
        is_whole
        and row >= 1
        and row <= header.height
        and column >= 1
        and column <= header.width
      )
    then
      local format = "there is no place (%.14g, %.14g) in [%d, %d], which counts from 1"
      text:fail_here(format, row, column, header.height, header.width)
    end
    if header.symmetry == "general" or row == column then return end
    if side * (row - column) < 0 then
      text:fail_here(
        "a %s matrix lists one triangle, and this has entries in both",
        header.symmetry
      )
    end
    side = row - column
  end
end

---@param text MarketText
---@param header MarketHeader
---@return Tensor? rows unless it is a general array
---@return Tensor? columns
---@return Tensor values
local function read_entries(text, header)
  local first = header.is_dense and 1 or 3
  local numbers =
    text:table(header.count, first - 1 + NUMBERS[header.field], inspector(text, header))
  local values = header.field == "pattern" and ops.full(1, "float64", "cpu", header.count)
    or header.field == "complex" and parts.join(
      numbers:select(2, first),
      numbers:select(2, first + 1)
    )
    or numbers:select(2, first):clone():to(header.field == "integer" and "int64" or "float64")
  if not header.is_dense then
    return numbers:select(2, 1):to "int32", numbers:select(2, 2):to "int32", values
  end
  if header.symmetry == "general" then return nil, nil, values end
  local listed = ops.full(true, "bool", "cpu", header.width, header.height)
  local places =
    listed:triu({ diagonal = header.symmetry == "skew-symmetric" and 1 or 0 }):nonzero()
  return places:select(2, 2), places:select(2, 1), values
end

---@param text MarketText
---@return SparseMatrix|Tensor
local function read(text)
  local header = read_header(text)
  local rows, columns, values = read_entries(text, header)
  if not (rows and columns) then
    return values:view(header.width, header.height):t():contiguous()
  end
  local mirror = MIRRORS[header.symmetry]
  if mirror then
    local is_off = rows:ne(columns)
    local diagonal = values[is_off:logical_not()]
    if diagonal:ne(mirror(diagonal)):logical_and(diagonal:eq(diagonal)):any():item() then
      text:fail("its diagonal is not that of a %s matrix", header.symmetry)
    end
    rows, columns = ops.cat({ rows, columns[is_off] }, 1), ops.cat({ columns, rows[is_off] }, 1)
    values = ops.cat({ values, mirror(values[is_off]) }, 1)
  end
  local pattern, places = Pattern.gather(header.height, header.width, rows, columns)
  local a = Matrix.new("coo", pattern, values, false, places)
  return header.is_dense and a:to_dense() or a:coalesce()
end

---A COO matrix from a file of coordinates, or a tensor from an array.
---@type fun(path: string, options: { dtype: string?, device: string? }?): SparseMatrix|Tensor
M.mmread = define(
  "mmread",
  "path:string",
  { dtype = { "string" }, device = "cpu" },
  function(path, options)
    local a = read(Text.open(path))
    return a:to(options.dtype or a.dtype, options.device)
  end
)

---@param a SparseMatrix|Tensor on the CPU, and coalesced
---@param symmetry MarketSymmetry
---@return boolean
local function has_symmetry(a, symmetry)
  if a.shape[1] ~= a.shape[2] then return false end
  local x, y = a, a:t()
  if check.is_sparse(a) then -- either may store zeros that the other lacks
    local zeros = a:with_values(a:values():zeros_like())
    x, y = (x + zeros:t()):values(), (zeros + y):values()
  end
  return x:eq(MIRRORS[symmetry](y)):logical_or(x:ne(x):logical_and(y:ne(y))):all():item()
end

---The numbers on each line of entries.
---@param a SparseMatrix|Tensor
---@param field string
---@param symmetry MarketSymmetry
---@return Tensor[] columns of one length
local function lines_of(a, field, symmetry)
  local lists, gap = {}, symmetry == "skew-symmetric" and 1 or 0
  local values, is_listed
  if check.is_sparse(a) then
    lists, values = {
      Matrix.coordinates(a --[[@as SparseMatrix]]),
    }, a:values()
    is_listed = lists[1]:ge(lists[2] + gap)
  else
    values = (a --[[@as Tensor]]):t():flatten()
    is_listed = ops.full(true, "bool", "cpu", a:t().shape):triu({ diagonal = gap }):flatten()
  end
  if field ~= "pattern" then
    lists[#lists + 1], lists[#lists + 2] = parts.split(values)
  end
  for i, list in ipairs(lists) do
    lists[i] = symmetry == "general" and list or list[is_listed]
  end
  return lists
end

---The shorter of two forms, if it reads back the same.
---@param value number
---@return string
local function double_text(value)
  local short = ("%.15g"):format(value)
  return tonumber(short) == value and short or ("%.17g"):format(value)
end

---@param writer neap.Writer
---@param lists Tensor[]
local function write_lines(writer, lists)
  local BLOCK, count = 2 ^ 14, #lists[1]
  for first = 1, count, BLOCK do
    local mark, words, length = core.mark(), {}, math.min(BLOCK, count - first + 1)
    for k, list in ipairs(lists) do
      local format = dtype.is_integer(list.dtype) and "%.0f" or list.dtype ~= "float64" and "%.9g"
      local ending = k == #lists and "\n" or " "
      for i, value in ipairs(list:narrow(1, first, length):totable()) do
        if format == "%.0f" and math.abs(value) >= EXACT then
          writer:fail "an integer is 2^53 or more"
        end
        words[(i - 1) * #lists + k] = (format and format:format(value) or double_text(value))
          .. ending
      end
    end
    writer:string(core.keep(mark, table.concat(words)))
  end
end

---Writes a sparse matrix as coordinates, or a dense one as an array.
---@type fun(path: string, a: SparseMatrix|Tensor, options: { symmetry: MarketSymmetry?, pattern: boolean?, comment: string? }?)
M.mmwrite = define(
  "mmwrite",
  "path:string a:matrix",
  { symmetry = "general", pattern = false, comment = { "string" } },
  function(path, a, options)
    local function fail(format, ...) check.fail("mmwrite", "%s: " .. format, path, ...) end
    local symmetry, is_sparse = options.symmetry, check.is_sparse(a)
    if a.ndim ~= 2 then fail("shape %s is not a matrix's", check.shape_text(a.shape)) end
    if path:find "%.gz$" then fail "gzip is read, but not written" end
    if symmetry ~= "general" and not MIRRORS[symmetry] then
      fail("unknown symmetry '%s'", symmetry)
    end
    if options.pattern and (not is_sparse or symmetry == "skew-symmetric") then
      fail "a pattern can be neither dense nor skew-symmetric"
    end
    a = a:detach():to "cpu"
    a = is_sparse and create.to_sparse(a):coalesce() or a
    if not dtype.has_gradient(a.dtype) then a = a:to "int64" end
    if options.pattern then a = a:with_values(a:values():ones_like()) end
    if symmetry ~= "general" and not has_symmetry(a, symmetry) then
      fail("the matrix is not %s", symmetry)
    end
    local field = options.pattern and "pattern"
      or dtype.is_complex(a.dtype) and "complex"
      or a.dtype == "int64" and "integer"
      or "real"
    if symmetry == "hermitian" and field ~= "complex" then symmetry = "symmetric" end
    local lists = lines_of(a, field, symmetry)
    file.write("mmwrite", path, function(writer)
      local format = is_sparse and "coordinate" or "array"
      writer:string(("%%%%MatrixMarket matrix %s %s %s\n"):format(format, field, symmetry))
      for line in (options.comment or ""):gmatch "[^\r\n]+" do
        writer:string("% " .. line .. "\n")
      end
      writer:string(
        ("%d %d%s\n"):format(a.shape[1], a.shape[2], is_sparse and " " .. #lists[1] or "")
      )
      write_lines(writer, lists)
    end)
  end
)

return M
