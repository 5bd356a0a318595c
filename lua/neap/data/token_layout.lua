-- Finds where the ids lie in a token file: llm.c's, a .npy vector, or nanoGPT's with no header.
local binary = require "neap.io.binary"
local npy = require "neap.io.npy"
local utf8 = require "neap.base.utf8"

local HEADER_BYTES = 1024
local WIDTHS = { uint16 = 2, uint32 = 4 }

-- By magic number, which in all of llm.c's files is a date in 2024.
local LLM_C = { [20240520] = { version = 1, width = 2 }, [20240801] = { version = 7, width = 4 } }

---@param reader neap.Reader
---@param start string
---@return integer offset
---@return integer width
local function of_llm_c(reader, start)
  local magic, version = binary.number(start, 0, 4), binary.number(start, 4, 4)
  local kind = LLM_C[magic]
  if not kind or kind.version ~= version then
    reader:fail("it is from llm.c, but is no token file (magic %d, version %d)", magic, version)
  end
  reader:expect_size(HEADER_BYTES + binary.number(start, 8, 4) * kind.width, reader.size)
  return HEADER_BYTES, kind.width
end

---@param reader neap.Reader
---@return integer offset
---@return integer width
local function of_npy(reader)
  local array = npy.describe(reader:range(0, reader.size), reader.size)
  local code = array.element.numpy
  if #array.shape ~= 1 or array.is_big_endian or (code ~= "u2" and code ~= "u4") then
    reader:fail "a .npy token file must be a vector of little-endian uint16 or uint32"
  end
  return array.start, array.element.size
end

---With no header to go by, this refuses the two likely mistakes.
---@param reader neap.Reader
---@param start string
local function check_uint16(reader, start)
  if #start < 128 then return end
  if not start:find "[%z\1-\8\14-\31]" and (utf8.find_flaw(start) or math.huge) > #start - 4 then
    reader:fail "it holds text, not token ids"
  end
  local low, high = 0, 0
  for at = 0, #start - 4, 4 do
    low = math.max(low, binary.number(start, at, 2))
    high = math.max(high, binary.number(start, at + 2, 2))
  end
  if high < math.min(low, 8) then
    reader:fail 'every other id is near 0, as if they were uint32; give dtype = "uint32" or "uint16"'
  end
end

---@param reader neap.Reader
---@param dtype string? of the ids, if the caller knows it
---@return integer offset
---@return integer width
return function(reader, dtype)
  if dtype and not WIDTHS[dtype] then
    reader:fail("dtype must be uint16 or uint32, not %s", dtype)
  end
  local start = reader:string(math.min(reader.size, HEADER_BYTES))
  local offset, width = 0, WIDTHS[dtype or "uint16"]
  local year = #start >= 12 and math.floor(binary.number(start, 0, 4) / 10000)
  if year == 2024 and binary.number(start, 4, 4) < 256 then
    offset, width = of_llm_c(reader, start)
  elseif start:sub(1, #npy.SIGNATURE) == npy.SIGNATURE then
    offset, width = of_npy(reader)
  elseif not dtype then
    check_uint16(reader, start)
  end
  if dtype and WIDTHS[dtype] ~= width then reader:fail("its header says it is not %s", dtype) end
  if reader.size == offset then reader:fail "it holds no tokens" end
  if (reader.size - offset) % width ~= 0 then
    reader:fail("it is cut short: %.0f bytes are not whole ids of %d", reader.size, width)
  end
  return offset, width
end
