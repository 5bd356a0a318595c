-- Little-endian unsigned integers in strings.
local binary = {}

---Exact up to 2^53.
---@param bytes string
---@param offset integer from 0
---@param size integer
---@return integer
function binary.number(bytes, offset, size)
  local value = 0
  for i = offset + size, offset + 1, -1 do
    value = value * 256 + bytes:byte(i)
  end
  return value
end

---@param sizes string a digit for each value: its size in bytes
---@param ... integer
---@return string
function binary.pack(sizes, ...)
  local bytes = {}
  for i, value in ipairs { ... } do
    for place = 0, tonumber(sizes:sub(i, i)) - 1 do
      bytes[#bytes + 1] = math.floor(value / 256 ^ place) % 256
    end
  end
  return string.char(unpack(bytes))
end

return binary
