-- The objects in a file of JSON, one at a time: a line each, or in one array.
local core = require "neap.core"
local json = require "neap.io.json"
local text = require "neap.data.text"

local jsonl = {}

local MOST_BYTES = 2 ^ 26
local LIST = getmetatable(json.list {})
local QUOTE, BACKSLASH, NEWLINE = ('"\\\n'):byte(1, 3)
local DEPTHS = { ["{"] = 1, ["["] = 1, ["}"] = -1, ["]"] = -1 }

---@class neap.JsonRows
---@field stream neap.TextStream
---@field piece string? nil past the end
---@field at integer the first byte of `piece` that has not been taken
---@field line integer of that byte
local Rows = {}
Rows.__index = Rows

---Takes the text up to a place, which may be some pieces away.
---@param find_end fun(piece: string, from: integer): integer? gives the last byte, if it is there
---@return string
function Rows:take(find_end)
  local parts, bytes = nil, 0
  while self.piece do
    local last = find_end(self.piece, self.at)
    local part = self.piece:sub(self.at, last)
    bytes = bytes + #part
    if bytes > MOST_BYTES then
      self.stream:fail(": line %d is over the limit of 64 MiB for a row", self.line)
    end
    if last then
      self.at = last + 1
      return parts and table.concat(parts) .. part or part
    end
    parts = parts or {}
    parts[#parts + 1], self.piece, self.at = part, self.stream:read(), 1
  end
  return table.concat(parts or {})
end

---Passes over white space, and the byte-order marks of files that were joined.
---@return string? character the next
function Rows:peek()
  while self.piece do
    local character = self.piece:sub(self.at, self.at)
    if character == "" then
      self.piece, self.at = self.stream:read(), 1
    elseif character == "\n" then
      self.at, self.line = self.at + 1, self.line + 1
    elseif character:find "%s" then
      self.at = self.at + 1
    elseif self.piece:sub(self.at, self.at + 2) == text.BYTE_ORDER_MARK then
      self.at = self.at + 3
    else
      return character
    end
  end
end

---@param find_end fun(piece: string, from: integer): integer?
---@return table record
---@return integer line
function Rows:parse(find_end)
  local line, source = self.line, self:take(find_end)
  local record, cause = core.parse_json(source, nil, LIST, json.layouts)
  if cause then
    cause = cause:gsub(
      "%(line (%d+), ([^(]*)$",
      function(within, rest)
        return (within == "1" and "(" or ("(line %d, "):format(line + within - 1)) .. rest
      end
    )
    self.stream:fail(": line %d is not JSON: %s", line, cause)
  elseif type(record) ~= "table" or getmetatable(record) == LIST then
    self.stream:fail(": line %d is not a JSON object", line)
  end
  self.line = line + text.count_newlines(source)
  return record, line
end

---@param piece string
---@param from integer
---@return integer? last before the line's end
local function find_line_end(piece, from)
  local at = piece:find("\n", from, true)
  return at and at - 1
end

---Makes a finder of the bracket that closes an object. A string that is not closed ends it too.
---@return fun(piece: string, from: integer): integer?
local function object_end()
  local depth, is_quoted, skipped = 0, false, 0
  return function(piece, from)
    from, skipped = from + skipped, 0
    while true do
      local at = piece:find(is_quoted and '["\\\n]' or '[][{}"]', from)
      if not at then return nil end
      local byte = piece:byte(at)
      from = at + 1
      if byte == BACKSLASH then
        from, skipped = at + 2, at == #piece and 1 or 0
      elseif byte == QUOTE then
        is_quoted = not is_quoted
      elseif byte == NEWLINE then
        return at
      else
        depth = depth + DEPTHS[string.char(byte)]
        if depth == 0 then return at end
      end
    end
  end
end

---Passes over what must come between the rows of an array.
---@param marks string any one of these
---@return string mark
function Rows:expect(marks)
  local mark = self:peek()
  if not mark then
    return self.stream:fail(": it is cut short: its array is still open on line %d", self.line)
  elseif not marks:find(mark, 1, true) then
    self.stream:fail(": line %d is not JSON: a comma or ] must follow each row", self.line)
  end
  self.at = self.at + 1
  return mark
end

---Objects laid out in any way, one after another or in an array that is all of the file.
---@param rows neap.JsonRows
---@return fun(): table?, integer?
local function objects(rows)
  local is_array, is_first = rows:peek() == "[", true
  if is_array then rows:expect "[" end
  return function()
    if is_array and (not is_first or (rows:peek() or "]") == "]") and rows:expect ",]" == "]" then
      is_array = false
      if rows:peek() then
        rows.stream:fail(": line %d goes on after the file's array", rows.line)
      end
    end
    is_first = false
    local start = rows:peek()
    if not start and is_array then rows:expect "{" end
    if not start then return nil end
    if start ~= "{" then rows.stream:fail(": line %d is not a JSON object", rows.line) end
    return rows:parse(object_end())
  end
end

---@param stream neap.TextStream
---@param is_lines boolean whether each row must be a line
---@return fun(): table?, integer? rows which gives each with its line
function jsonl.rows(stream, is_lines)
  local rows = setmetatable({ stream = stream, piece = "", at = 1, line = 1 }, Rows)
  if not is_lines then return objects(rows) end
  return function()
    if rows:peek() then return rows:parse(find_line_end) end
  end
end

---@param path string
---@param encoding string?
---@return table[]
function jsonl.read(path, encoding)
  local records, is_lines = {}, not path:lower():gsub("%.gz$", ""):find "%.json$"
  for record in jsonl.rows(text.open("read_jsonl", path, encoding), is_lines) do
    records[#records + 1] = record
  end
  return records
end

return jsonl
