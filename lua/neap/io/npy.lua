-- NumPy's .npy: a signature, a version, a header written as a Python dict, then the elements.
local binary = require "neap.io.binary"
local elements = require "neap.io.elements"

local npy = { SIGNATURE = "\147NUMPY" }

local MOST_HEADER_BYTES = 10000 -- as in NumPy

-- What NumPy's other kinds of dtype hold.
local KINDS = {
  O = "pickled Python objects",
  U = "strings",
  S = "strings",
  M = "dates",
  m = "durations",
}

---@param reader neap.Reader
---@return string header
---@return integer bytes read
local function read_header(reader)
  local start = reader:string(8)
  if start:sub(1, 6) ~= npy.SIGNATURE then reader:fail "it is not a .npy file" end
  local major, minor = start:byte(7, 8)
  if major < 1 or major > 3 or minor ~= 0 then
    reader:fail("it is in version %d.%d of .npy; neap reads 1.0, 2.0 and 3.0", major, minor)
  end
  local width = major == 1 and 2 or 4
  local length = binary.number(reader:string(width), 0, width)
  if length > MOST_HEADER_BYTES then
    reader:fail("its header claims %.0f bytes; the limit is %d", length, MOST_HEADER_BYTES)
  end
  return reader:string(length), 8 + width + length
end

---@param text string such as "2,3", "5," or "5L,"
---@return integer[]?
local function parse_shape(text)
  local shape = {}
  local rest = text:gsub("([^,])$", "%1,"):gsub("([^,]*),", function(size)
    shape[#shape + 1] = tonumber(size:match "^(%d+)L?$")
    return size:find "^%d+L?$" and ""
  end)
  return rest == "" and shape or nil
end

---@param reader neap.Reader
---@param header string
---@return string descr
---@return integer[] shape
---@return boolean is_column_major
local function parse_header(reader, header)
  header = header:gsub("(%d)%s+(%d)", "%1?%2"):gsub("%s", ""):gsub('"', "'")
  if header:find "'descr':[[(]" then
    reader:fail "it holds a structured array, which is no tensor"
  end
  local descr, order = header:match "'descr':'([^']*)'", header:match "'fortran_order':(%a+)"
  local shape = parse_shape(header:match "'shape':%(([^)]*)%)" or "?")
  local _, fields = header:gsub(":", "")
  if not (descr and shape and fields == 3 and (order == "True" or order == "False")) then
    reader:fail "its header is not a dict of descr, fortran_order and shape"
  end
  ---@cast shape -nil
  return descr, shape, order == "True"
end

---@param list integer[]
---@return integer[]
local function reversed(list)
  local result = {}
  for i, value in ipairs(list) do
    result[#list + 1 - i] = value
  end
  return result
end

---@param reader neap.Reader at the start of a range
---@param size integer the bytes that the range yields
---@return { element: neap.Element, shape: integer[], start: integer, is_big_endian: boolean, is_column_major: boolean }
function npy.describe(reader, size)
  local header, start = read_header(reader)
  local descr, shape, is_column_major = parse_header(reader, header)
  local code = descr:match "^[<>|=]?(.*)"
  local element = elements.find("numpy", code)
    or reader:fail(
      "it holds %s ('%.20s')",
      KINDS[code:sub(1, 1)] or "a dtype that neap lacks",
      descr
    )
  reader:expect_size(start + elements.bytes(element, shape), size)
  return {
    element = element,
    shape = shape,
    start = start,
    is_big_endian = descr:sub(1, 1) == ">",
    is_column_major = is_column_major,
  }
end

---@param reader neap.Reader at the start of a range
---@param size integer the bytes that the range yields
---@param may_map boolean?
---@return Tensor
function npy.read(reader, size, may_map)
  local array = npy.describe(reader, size)
  local is_turned = array.is_column_major and #array.shape > 1
  local shape = is_turned and reversed(array.shape) or array.shape
  local x = reader:tensor(array.element, shape, array.is_big_endian, may_map)
  if not is_turned then return x end
  local dims = {}
  for d = 1, #shape do
    dims[d] = -d
  end
  return x:permute(dims):clone()
end

---@param writer neap.Writer
---@param x Tensor
---@return string header which the elements follow
---@return integer size of the two
function npy.header(writer, x)
  local element, shape = elements.of(x), x.shape
  if not element.numpy then
    writer:fail('NumPy has no %s; save x:to "float32", or use .safetensors', x.dtype)
  end
  local sizes = {}
  for d, size in ipairs(shape) do
    sizes[d] = ("%.0f"):format(size)
  end
  local header = ("{'descr': '%s', 'fortran_order': False, 'shape': (%s), }"):format(
    (element.size == 1 and "|" or "<") .. element.numpy,
    table.concat(sizes, ", ") .. (#shape == 1 and "," or "")
  )
  header = header .. (" "):rep(-(#header + 11) % 64) .. "\n"
  header = npy.SIGNATURE .. binary.pack("112", 1, 0, #header) .. header
  return header, #header + elements.bytes(element, shape)
end

---@param writer neap.Writer
---@param x Tensor
function npy.write(writer, x)
  writer:string((npy.header(writer, x)))
  writer:tensor(x)
end

return npy
