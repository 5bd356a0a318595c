-- What neap embed and neap classify make of their flags: the model's options, and the inputs.
local core = require "neap.core"
local ffi = require "ffi"
local flags = require "neap.tools.cli.flags"
local machine = require "neap.train.machine"
local neap = require "neap"
local source = require "neap.data.source"
local text = require "neap.data.text"
local utf8 = require "neap.base.utf8"

local inputs = {}

-- Lua's own reader ends a line at a zero byte, and joins the next line to it.
ffi.cdef [[
  long neap_getline(char **line, size_t *capacity, void *stream) __asm__("getline");
  void neap_free_line(char *line) __asm__("free");
]]

local BATCH, MOST_BYTES = 256, 2 ^ 24 -- that are held at once

inputs.USAGE = "[--data PATH] [--column NAME] [--encoding NAME] [--batch N] [--max-length N] "
  .. "[--quantize TYPE] [--device NAME] [--dtype float32|bfloat16|float16] [<input>]..."

inputs.HELP = [[
  --data PATH         a file with an input on each line, or JSON Lines or Parquet, or a folder of them
  --column NAME       the field of those records (text)
  --encoding NAME     of that file; UTF-8, UTF-16 and Latin-1 need none
  --batch N           inputs that are read before any is answered (256, or 1 at a terminal)
  --max-length N      tokens past which a text is cut (the model's own)
  --quantize TYPE     such as q8_0
  --device NAME       cpu, cuda or vulkan; by default a GPU if there is one
  --dtype NAME        float32, bfloat16 or float16]]

---@param given table the flags
---@return table<string, any> options of `models.embedder` and `models.classifier`
function inputs.options(given)
  return {
    device = machine.device(given.device),
    dtype = given.dtype,
    quantize = given.quantize,
    max_length = given["max-length"],
  }
end

---@alias neap.Visit fun(record: table, place: string)

---Standard input as a text stream gives a file, but a line at a time, as a pipe may wait for each answer.
---@return string?
local function read_input()
  local block = ffi.new "char *[1]"
  local length = ffi.C.neap_getline(block, ffi.new "size_t[1]", io.stdin)
  local line = length >= 0 and ffi.string(block[0], length) or nil
  ffi.C.neap_free_line(block[0])
  return line and (line:gsub("^" .. text.BYTE_ORDER_MARK, ""):gsub("\r\n?", "\n"))
end

---@param read fun(): string? the next piece of text
---@param place string what goes before the number of a line
---@param visit neap.Visit
local function each_line(read, place, visit)
  local count, parts = 0, {}
  local function finish()
    count = count + 1
    visit({ text = table.concat(parts) }, place .. count)
    parts = {}
  end
  for piece in read do
    for part, ending in piece:gmatch "([^\n]*)(\n?)" do
      parts[#parts + 1] = part ~= "" and part or nil
      if ending ~= "" then finish() end
    end
  end
  if parts[1] then finish() end
end

---@param given table the flags
---@param visit neap.Visit
local function each_record(given, visit)
  for i, word in ipairs(given) do
    visit({ text = word }, "argument " .. i)
  end
  for _, file in ipairs(given.data and source.files("read", given.data) or {}) do
    if file.format == "text" then
      local stream = text.open("read", file.path, given.encoding)
      each_line(function() return stream:read() end, file.path .. ":", visit)
    else
      for record, place in neap.data.records(file.path, { encoding = given.encoding }) do
        visit(record, place --[[@as string]])
      end
    end
  end
  if not (given[1] or given.data) then each_line(read_input, "line ", visit) end
end

---Ends the program if the flags do not name one source of inputs, before any model is downloaded.
---@param given table the flags
function inputs.check(given)
  flags.options(given, "batch max-length dimensions top")
  if given.data and given[1] then
    flags.quit "give the inputs as arguments or as --data, not both"
  end
  for _, flag in ipairs(given.data and {} or { "column", "pair-column", "encoding" }) do
    if given[flag] then flags.quit("--%s needs --data", flag) end
  end
  for _, file in ipairs(given.data and source.files("read", given.data) or {}) do
    if file.path:lower():gsub("%.gz$", ""):find "%.[ct]sv$" then
      flags.quit("%s: CSV and TSV are not read; save it as JSON Lines", file.path)
    elseif file.format == "text" and (given.column or given["pair-column"]) then
      flags.quit("%s is plain text, which has no columns; records need .jsonl", file.path)
    end
  end
end

---JSON allows DEL, the C1 controls and Unicode's line separators, but a terminal obeys them, and some
---readers end a line at them.
---@param lines string of JSON
---@return string
local function escape_controls(lines)
  local function escape(byte) return ("\\u%04x"):format(byte:byte()) end
  local separators = { ["\168"] = "\\u2028", ["\169"] = "\\u2029" }
  lines = lines:gsub("\127", escape):gsub("\194([\128-\159])", escape)
  return (lines:gsub("\226\128([\168\169])", separators))
end

---Calls `answer` with the next inputs, and with their pairs, and writes the lines that it gives.
---@param given table the flags
---@param answer fun(texts: string[], seconds: string[]?): string[]
function inputs.answer(given, answer)
  local is_typed = not (given[1] or given.data) and core.is_terminal(0)
  local most, texts, seconds, bytes = given.batch or is_typed and 1 or BATCH, {}, {}, 0
  local function flush()
    if not texts[1] then return end
    local lines = neap.scope(answer, texts, seconds[1] and seconds)
    flags.write(escape_controls(table.concat(lines, "\n")) .. "\n")
    texts, seconds, bytes = {}, {}, 0
  end
  local function field(record, place, column)
    local value = record[column]
    if type(value) ~= "string" or utf8.find_flaw(value) then
      flush()
      local format = type(value) == "string" and "%s is not UTF-8"
        or "%s has no text in the column '%s'"
      flags.quit(format, place, column)
    end
    bytes = bytes + #value
    return value
  end
  each_record(given, function(record, place)
    local first = field(record, place, given.column or "text")
    seconds[#texts + 1] = given["pair-column"] and field(record, place, given["pair-column"])
    texts[#texts + 1] = first
    if #texts >= most or bytes >= MOST_BYTES then flush() end
  end)
  flush()
end

return inputs
