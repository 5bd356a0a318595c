-- What neap embed and neap classify make of their flags: the model's options, and the inputs.
local core = require "neap.core"
local flags = require "neap.tools.cli.flags"
local machine = require "neap.train.machine"
local neap = require "neap"
local source = require "neap.data.source"
local text = require "neap.data.text"
local utf8 = require "neap.base.utf8"

local inputs = {}

local BATCH, MOST_BYTES = 256, 2 ^ 24 -- that are held at once

inputs.USAGE = "[--data PATH] [--column NAME] [--encoding NAME] [--batch N] [--max-length N] "
  .. "[--quantize TYPE] [--device NAME] [--dtype float32|bfloat16|float16] [<input>]..."

inputs.HELP = [[
  --data PATH         a file with an input on each line, or JSON Lines or Parquet, or a folder of them
  --column NAME       the field of those records (text)
  --encoding NAME     of that file; UTF-8, UTF-16 and Latin-1 need none
  --batch N           inputs that are read before any is answered (256, or 1 at a terminal)
  --max-length N      tokens past which a text is cut (the model's own)
  --quantize TYPE     such as q8_0; it then runs on the CPU
  --device NAME       cpu or cuda; by default a GPU if there is one
  --dtype NAME        float32, bfloat16 or float16]]

---@param given table the flags
---@return table<string, any> options of `models.embedder` and `models.classifier`
function inputs.options(given)
  return {
    device = machine.device(given.device or given.quantize and "cpu"),
    dtype = given.dtype,
    quantize = given.quantize,
    max_length = given["max-length"],
  }
end

---@alias neap.Visit fun(record: table, place: string)

---@param given table the flags
---@param path string
---@param visit neap.Visit
local function each_line(given, path, visit)
  local stream, count, parts = text.open("read", path, given.encoding), 0, {}
  local function finish()
    count = count + 1
    visit({ [given.column or "text"] = table.concat(parts) }, ("%s:%d"):format(path, count))
    parts = {}
  end
  for piece in stream.read, stream do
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
  local column, count = given.column or "text", 0
  for i, word in ipairs(given) do
    visit({ [column] = word }, "argument " .. i)
  end
  for _, file in ipairs(given.data and source.files("read", given.data) or {}) do
    if file.format == "text" then
      each_line(given, file.path, visit)
    else
      for record, place in neap.data.records(file.path, { encoding = given.encoding }) do
        visit(record, place --[[@as string]])
      end
    end
  end
  if given[1] or given.data then return end
  for line in io.stdin:lines() do
    count, line = count + 1, line:gsub("^" .. text.BYTE_ORDER_MARK, ""):gsub("\r$", "")
    visit({ [column] = line }, "line " .. count)
  end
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
  if given.data then source.files("read", given.data) end
end

---Calls `answer` with the next inputs, and with their pairs, and writes the lines that it gives.
---@param given table the flags
---@param answer fun(texts: string[], seconds: string[]?): string[]
function inputs.answer(given, answer)
  local is_typed = not (given[1] or given.data) and core.is_terminal(0)
  local most, texts, seconds, bytes = given.batch or is_typed and 1 or BATCH, {}, {}, 0
  local function flush()
    if not texts[1] then return end
    flags.write(table.concat(neap.scope(answer, texts, seconds[1] and seconds), "\n") .. "\n")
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
