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

local E2BIG, EINVAL, PIECE = 7, 22, 2 ^ 16

---Takes the next bytes. Gives their text as far as the first flaw, and whether there was none.
---@alias neap.Converter fun(bytes: string, is_last: boolean): string, boolean

---@param encoding string one of the names that `iconv -l` lists
---@return neap.Converter? converter nil if there is no such encoding
return function(encoding)
  -- An empty name would mean the locale's, and one with "//IGNORE" would hide flaws.
  local state = encoding:find "^%w[%w_.:-]*$" and ffi.C.neap_iconv_open("UTF-8", encoding)
  if not state or ffi.cast("intptr_t", state) == -1 then return nil end
  ffi.gc(state, ffi.C.neap_iconv_close)
  local left, buffer, held = ffi.new "size_t[1]", ffi.new("char[?]", PIECE), ""

  ---@param source string? nil asks for a last character that waited for a combining mark
  ---@param parts string[]
  ---@return integer? errno
  local function convert(source, parts)
    local rest = source and ffi.cast("const char *", source) + (#source - left[0])
    local input = ffi.new("const char *[1]", rest)
    local output, space = ffi.new("char *[1]", buffer), ffi.new("size_t[1]", PIECE)
    local number = ffi.C.neap_iconv(state, input, left, output, space) == -1 and ffi.errno() or nil
    parts[#parts + 1] = ffi.string(buffer, PIECE - space[0])
    return number
  end

  return function(bytes, is_last)
    local source, parts = held .. bytes, {}
    local number
    left[0] = #source
    repeat
      number = convert(source, parts)
    until number ~= E2BIG
    held = source:sub(#source - tonumber(left[0]) + 1) -- a character that the next bytes finish
    if is_last then convert(nil, parts) end
    local text = table.concat(parts)
    local flaw = utf8.find_flaw(text) -- iconv lets codes past U+10FFFF by
    if flaw then return text:sub(1, flaw - 1), false end
    return text, not number or number == EINVAL and not is_last
  end
end
