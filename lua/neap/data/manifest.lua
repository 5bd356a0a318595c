-- The file that says what a corpus's folder holds, and how far its making has come.
local check = require "neap.base.check"
local file = require "neap.io.file"
local json = require "neap.io.json"

local manifest = { VERSION = 1, NAME = "neap_corpus.json", TOKENS = "tokens.bin" }

---@class neap.Manifest
---@field version integer
---@field made_from string a digest of the source's files, the options and a tokenizer that was given
---@field separator integer? from 0, as in the token file; absent until the tokenizer is saved
---@field width integer bytes of an id
---@field tokens integer
---@field bytes integer of text
---@field documents integer
---@field crc integer of the token file
---@field files_done integer
---@field bytes_done integer of the next file's text
---@field held_out integer[]? the first and last position of each span; absent until it is finished
---@field fingerprint string?

local COUNTS = { "width", "tokens", "bytes", "documents", "crc", "files_done", "bytes_done" }

---@param folder string
---@return boolean
function manifest.exists(folder)
  return folder ~= "" and not folder:find "%z" and file.exists(folder .. "/" .. manifest.NAME)
end

---@param value any
---@return boolean
local function is_count(value) return type(value) == "number" and value >= 0 and value % 1 == 0 end

---@param found table
---@return boolean
local function is_sound(found)
  for _, name in ipairs(COUNTS) do
    if found.separator and not is_count(found[name]) then return false end
  end
  if
    found.separator and not (is_count(found.separator) and (found.width == 2 or found.width == 4))
  then
    return false
  end
  if found.held_out == nil then return true end
  if not (json.is_list(found.held_out) and #found.held_out % 2 == 0) then return false end
  local last = 0
  for _, position in ipairs(found.held_out) do
    if not is_count(position) or position < math.max(last, 2) then return false end
    last = position
  end
  return found.separator and last <= found.tokens and type(found.fingerprint) == "string"
end

---@param caller string the public function at work
---@param folder string
---@return neap.Manifest
function manifest.read(caller, folder)
  local path = folder:gsub("/*$", "/", 1) .. manifest.NAME
  local found = json.read(caller, path)
  if json.is_object(found) and is_count(found.version) and found.version > manifest.VERSION then
    local message = "%s is of version %d, and this neap reads up to %d"
    check.fail(caller, message, path, found.version, manifest.VERSION)
  elseif not (json.is_object(found) and found.version == manifest.VERSION and is_sound(found)) then
    check.fail(caller, "%s is damaged; remove its folder, and prepare the data again", path)
  end
  return found
end

---@param caller string
---@param folder string
---@return neap.Manifest
function manifest.finished(caller, folder)
  if not manifest.exists(folder) then
    check.fail(caller, "%s is no corpus: it has no %s", folder, manifest.NAME)
  end
  local found = manifest.read(caller, folder)
  if not found.held_out then
    check.fail(caller, "%s is not finished; prepare it again, and that goes on with it", folder)
  end
  return found
end

---@param folder string ending in a slash
---@param state table a manifest, or before the tokenizer is saved its first two fields
function manifest.write(folder, state) json.write("prepare", folder .. manifest.NAME, state) end

return manifest
