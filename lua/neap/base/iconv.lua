-- Text in any encoding to UTF-8, by the C library's iconv.
local ffi = require "ffi"
local utf8 = require "neap.base.utf8"

-- Under names of our own, so that a host may declare the same functions in its own way.
ffi.cdef [[
  void *neap_iconv_open(const char *to, const char *from) __asm__("iconv_open");
  ptrdiff_t neap_iconv(void *state, const char **input, size_t *input_left, char **output,
                       size_t *output_left) __asm__("iconv");
  int neap_iconv_close(void *state) __asm__("iconv_close");
]]

local E2BIG, PIECE = 7, 2 ^ 16

---@param bytes string
---@param encoding string one of the names that `iconv -l` lists
---@return string? text as far as the first flaw; nil if there is no such encoding
---@return boolean? is_whole whether there was no flaw
return function(bytes, encoding)
  -- An empty name would mean the locale's, and one with "//IGNORE" would hide flaws.
  local state = encoding:find "^%w[%w_.:-]*$" and ffi.C.neap_iconv_open("UTF-8", encoding)
  if not state or ffi.cast("intptr_t", state) == -1 then return nil end
  ffi.gc(state, ffi.C.neap_iconv_close)
  local left, buffer, parts = ffi.new("size_t[1]", #bytes), ffi.new("char[?]", PIECE), {}

  ---@param source string? nil asks for a last character that waited for a combining mark
  ---@return boolean is_done
  ---@return boolean is_full
  local function convert(source)
    local rest = source and ffi.cast("const char *", source) + (#source - left[0])
    local input = ffi.new("const char *[1]", rest)
    local output, space = ffi.new("char *[1]", buffer), ffi.new("size_t[1]", PIECE)
    local is_done = ffi.C.neap_iconv(state, input, left, output, space) ~= -1
    local is_full = not is_done and ffi.errno() == E2BIG
    parts[#parts + 1] = ffi.string(buffer, PIECE - space[0])
    return is_done, is_full
  end
  local is_whole, is_full
  repeat
    is_whole, is_full = convert(bytes)
  until not is_full
  convert(nil)

  local text = table.concat(parts)
  local flaw = text:find "[\244-\255]" and utf8.find_flaw(text) -- iconv lets codes past U+10FFFF by
  return flaw and text:sub(1, flaw - 1) or text, is_whole and not flaw
end
