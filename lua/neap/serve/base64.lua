-- Base64, with padding.
local bit = require "bit"
local ffi = require "ffi"

local DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

---@param bytes string
---@return string
return function(bytes)
  local groups, spare = math.ceil(#bytes / 3), -#bytes % 3
  local padded, text = bytes .. "\0\0", ffi.new("uint8_t[?]", 4 * groups)
  for i = 0, groups - 1 do
    local first, second, third = padded:byte(3 * i + 1, 3 * i + 3)
    local group = first * 65536 + second * 256 + third
    for k = 0, 3 do
      text[4 * i + k] = DIGITS:byte(1 + bit.band(bit.rshift(group, 18 - 6 * k), 63))
    end
  end
  return ffi.string(text, 4 * groups - spare) .. ("="):rep(spare)
end
