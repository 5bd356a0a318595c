-- A source of data, which is a file or a folder: its files, their records and their text.
local check = require "neap.base.check"
local disk = require "neap.io.disk"
local jsonl = require "neap.data.jsonl"
local system = require "neap.base.system"
local text = require "neap.data.text"

local source = {}

local ELOOP, MOST_TEXT = 40, 2 ^ 24
local FORMATS = { jsonl = "lines", ndjson = "lines", json = "json", parquet = "parquet" }
local MEDIA = " png jpg jpeg gif webp bmp tif tiff ico heic svg mp3 wav flac ogg mp4 mov webm "
local LITTER = { ["thumbs.db"] = true, ["desktop.ini"] = true }
local PAPERS = { "^readme", "^licen[cs]e", "^citation" }

---@class neap.SourceFile: neap.Status
---@field path string
---@field format "text"|"lines"|"json"|"parquet"
---@field is_gzip boolean by its name

---@param path string
---@param status neap.Status
---@return neap.SourceFile
local function describe(path, status)
  local name, unpacked = path:lower():gsub("%.gz$", "")
  local file = status --[[@as neap.SourceFile]]
  file.path, file.is_gzip = path, unpacked > 0
  file.format = FORMATS[name:match "%.(%w+)$"] or "text"
  return file
end

---@param caller string
---@param folder string ending in a slash
---@param files neap.SourceFile[]
---@param is_seen table<string, boolean> by real path, so that a link leads to no folder twice
local function walk(caller, folder, files, is_seen)
  local real = disk.resolve(folder) or folder
  if is_seen[real] then return end
  is_seen[real] = true
  local stream, problem = io.open(folder)
  if not stream then return check.fail(caller, "%s", problem) end
  stream:close()
  local names = disk.list(folder)
  table.sort(names)
  for _, name in ipairs(names) do
    local status, number = disk.status(folder .. name)
    if name:find "^%." or number == ELOOP then
      status = nil
    elseif number then
      check.fail(caller, "%s: %s", folder .. name, system.explain(number))
    end
    if status and status.kind == "folder" then
      walk(caller, folder .. name .. "/", files, is_seen)
    elseif status and status.kind == "file" then
      files[#files + 1] = describe(folder .. name, status)
    end
  end
end

---@param file neap.SourceFile
---@param has_records boolean whether its folder is a data set, which may describe itself
---@return boolean
local function is_data(file, has_records)
  local name = file.path:match("[^/]*$"):lower()
  if LITTER[name] or MEDIA:find(" " .. (name:match "%.(%w+)$" or "") .. " ", 1, true) then
    return false
  end
  for _, pattern in ipairs(has_records and file.format == "text" and PAPERS or {}) do
    if name:find(pattern .. "%f[^%w_-]") then return false end
  end
  return not name:find "^dataset_infos?%.json$"
end

---@param caller string the public function at work
---@param path string
---@return neap.SourceFile[] files in the order of their names
function source.files(caller, path)
  if path:find "%z" then check.fail(caller, "the path holds a zero byte") end
  local status, number = disk.status(path)
  if not status then return check.fail(caller, "%s: %s", path, system.explain(assert(number))) end
  if status.kind ~= "folder" then return { describe(path, status) } end
  local found, files, has_records = {}, {}, false
  walk(caller, (path:gsub("/*$", "/", 1)), found, {})
  if #found == 0 then check.fail(caller, "%s is an empty folder, hidden files aside", path) end
  for _, file in ipairs(found) do
    has_records = has_records or file.format ~= "text"
  end
  for _, file in ipairs(found) do
    files[#files + 1] = is_data(file, has_records) and file or nil
  end
  if #files == 0 then check.fail(caller, "%s has no text or records", path) end
  return files
end

---@class neap.Rows
---@field next fun(): any, any gives a record and its line or row, or a piece of plain text
---@field share fun(): number of the file, that has been read
---@field close fun()

---@param caller string
---@param file neap.SourceFile
---@param encoding string?
---@param column string? the only one that is needed
---@return neap.Rows
local function open(caller, file, encoding, column)
  if file.format == "parquet" then return require "neap.data.parquet"(caller, file.path, column) end
  local stream = text.open(caller, file.path, encoding)
  return {
    next = file.format == "text" and function() return stream:read() end
      or jsonl.rows(stream, file.format == "lines"),
    share = function() return math.min(stream.bytes.offset / math.max(file.size, 1), 1) end,
    close = function() stream.bytes:close() end,
  }
end

---Plain text as one record, or if it is long as several, which end with a line where they can.
---@param read fun(): string?
---@return fun(): table?, integer?
local function text_records(read)
  local rest, line = "", 1
  return function()
    local parts, bytes, first = { rest }, #rest, line
    rest = ""
    for piece in read do
      if bytes + #piece > MOST_TEXT then
        local cut = piece:match "^.*\n()" or #piece + 1
        parts[#parts + 1], rest = piece:sub(1, cut - 1), piece:sub(cut)
        break
      end
      parts[#parts + 1], bytes = piece, bytes + #piece
    end
    local whole = table.concat(parts)
    line = line + text.count_newlines(whole)
    if whole ~= "" then return { text = whole }, first end
  end
end

---@param path string
---@param encoding string?
---@return fun(): table?, string?
function source.records(path, encoding)
  local files, opened, next_record = source.files("records", path), 0, function() end
  return function()
    local record, line = next_record()
    while not record and opened < #files do
      opened = opened + 1
      next_record = open("records", files[opened], encoding).next
      if files[opened].format == "text" then next_record = text_records(next_record) end
      record, line = next_record()
    end
    if record then return record, ("%s:%d"):format(files[opened].path, line) end
  end
end

---The text of a file's documents: all of a plain file is one, and so is a column of each record.
---Its `next` gives a part that is not empty, and whether that begins a document.
---@param file neap.SourceFile
---@param options { column: string, encoding: string? }
---@return neap.Rows
function source.documents(file, options)
  local rows, column = open("prepare", file, options.encoding, options.column), options.column
  local next_row, has_begun = rows.next, false
  function rows.next()
    for row, line in next_row do
      local part = file.format == "text" and row or row[column]
      if type(part) ~= "string" then
        rows.close()
        local found = part == nil and "its columns with values are " .. check.key_list(row)
          or "it holds " .. check.describe(part)
        local message = "%s:%d has no text in the column %s; %s"
        check.fail("prepare", message, file.path, line, check.describe(column), found)
      elseif part ~= "" then
        local begins = not has_begun
        has_begun = file.format == "text"
        return part, begins
      end
    end
  end
  return rows
end

---@param value any
---@return integer bytes of the strings in it
local function weigh(value)
  local bytes = type(value) == "string" and #value or 0
  for _, item in pairs(type(value) == "table" and value or {}) do
    bytes = bytes + weigh(item)
  end
  return bytes
end

---@param caller string
---@param file neap.SourceFile
---@return number bytes that each of its own unpacks to, going by its start
local function expansion(caller, file)
  local bytes, share = 0, 1
  if file.format == "parquet" then
    local rows = open(caller, file)
    for record in rows.next do
      bytes, share = bytes + weigh(record), rows.share()
      if bytes > 2 ^ 22 then break end
    end
    rows.close()
  else
    local stream = require("neap.data.bytes").open(caller, file.path)
    for piece in stream.read, stream do
      bytes, share = bytes + #piece, stream.offset / file.size
      if bytes > 2 ^ 22 then break end
    end
    stream:close()
  end
  return bytes > 0 and bytes / (share * file.size) or 1
end

---About how many bytes of text there are. The largest packed file of each kind speaks for the rest.
---@param caller string
---@param files neap.SourceFile[]
---@return integer
function source.size(caller, files)
  local total, sizes, largest = 0, {}, {}
  for _, file in ipairs(files) do
    local kind = file.format == "parquet" and "parquet" or file.is_gzip and "gzip" or "plain"
    sizes[kind] = (sizes[kind] or 0) + file.size
    if not largest[kind] or file.size > largest[kind].size then largest[kind] = file end
  end
  for kind, bytes in pairs(sizes) do
    total = total + math.ceil(kind == "plain" and bytes or bytes * expansion(caller, largest[kind]))
  end
  return total
end

return source
