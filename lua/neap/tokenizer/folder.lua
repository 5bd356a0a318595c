-- Finds and reads the files of a tokenizer.
local check = require "neap.base.check"
local core = require "neap.core"
local disk = require "neap.io.disk"
local file = require "neap.io.file"
local hub = require "neap.io.hub"
local json = require "neap.io.json"
local utf8 = require "neap.base.utf8"

local folder = {}

-- What Transformers keeps beside a tokenizer.json.
folder.COMPANIONS = {
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "chat_template.jinja",
  "chat_template.json",
}

---@param path string
---@return string
function folder.read(path)
  return file.read("load", path, function(reader)
    if reader.size > 2 ^ 26 then reader:fail "it is over the limit of 64 MiB for a tokenizer" end
    return (reader:string(reader.size):gsub("^\239\187\191", ""))
  end)
end

---The files of a folder's named templates.
---@param path string ending in a slash
---@return string[] paths within it
function folder.named_templates(path)
  local paths = {}
  for _, name in ipairs(disk.list(path .. "additional_chat_templates")) do
    if name:find "^[^.].*%.jinja$" then paths[#paths + 1] = "additional_chat_templates/" .. name end
  end
  return paths
end

---As `hub.open_model`, for a model with a tokenizer.json, or else with a vocab.txt.
---@param source string
---@param revision string?
---@return any find or the path of a GGUF file
---@return fun() settle
---@return string name of the file that it has
function folder.open(source, revision)
  local ok, find, settle = pcall(hub.open_model, source, revision, "tokenizer.json")
  if ok then return find, settle, "tokenizer.json" end
  local problem = tostring(find)
  if
    problem:find "has no tokenizer%.json" or problem:find "tokenizer%.json of .* not in the cache"
  then
    ok, find, settle = pcall(hub.open_model, source, revision, "vocab.txt")
    if ok then return find, settle, "vocab.txt" end
  end
  return check.fail("load", "%s", check.cause(problem))
end

---@param find fun(name: string): string?
---@param path string of the vocabulary
---@return table<string, string> files beside it, by name
---@return fun(): table read_model gives config.json
function folder.read_companions(find, path)
  local files, beside = {}, path:match "^.*/"
  for _, name in ipairs(folder.COMPANIONS) do
    local found = find(name)
    files[name] = found and folder.read(found)
  end
  for _, name in ipairs(folder.named_templates(beside)) do
    files[name] = folder.read(beside .. name)
  end
  return files,
    function()
      local found = find "config.json"
      local config = found and json.read("load", found)
      return json.is_object(config) and config or {}
    end
end

---A tokenizer.json that has only the WordPiece model of a vocab.txt; its class gives the rest.
---@param path string
---@return table
function folder.read_vocab(path)
  local stripper = core.new_bpe "WordPiece"
  stripper:add_edit "strip_right"
  local text, vocab, count = folder.read(path), {}, 0
  local flaw = utf8.find_flaw(text)
  if flaw then check.fail("load", "%s: it is not UTF-8 at byte %d", path, flaw) end
  for line in (text:sub(-1) == "\n" and text or text .. "\n"):gmatch "([^\n]*)\n" do
    if count == 2 ^ 22 then check.fail("load", "%s: it has over 2^22 lines", path) end
    vocab[stripper:normalise(line)], count = count, count + 1
  end
  local model = { type = "WordPiece", vocab = vocab, unk_token = "[UNK]" }
  model.continuing_subword_prefix, model.max_input_chars_per_word = "##", 100
  return { version = "1.0", model = model }
end

return folder
