-- An encoder-decoder's generation_config.json.
local check = require "neap.base.check"
local config = require "neap.models.config"
local fields = require "neap.models.config.fields"
local folder = require "neap.models.folder"
local generation = require "neap.models.generation"
local json = require "neap.io.json"
local module = require "neap.nn.module"
local speech = require "neap.models.seq2seq.speech"

local settings = {}

local GENERATION = "generation_config.json"

---What each loaded model's file said, so that saving keeps the fields that neap does not use.
---@type table<Module, table>
local origin_of = setmetatable({}, { __mode = "k" })

---@param model Module
---@param find fun(name: string): string?
function settings.read(model, find)
  local c, config_path, own_path = model.config, assert(find "config.json"), find(GENERATION)
  local path, of_model = own_path or config_path, folder.read_object(config_path)
  local published = folder.read_object(path)
  local start = fields.given(published.decoder_start_token_id)
  c.start = start and fields.read(path, "decoder_start_token_id", "count", start) + 1 or c.start
  c.stop = config.read_stop(path, published, c.vocab)
    or config.read_stop(config_path, of_model, c.vocab)
  c.generation = generation.read(path, published, c.vocab)
  if module.name(model) == "Whisper" then c.speech = speech.read(path, published, of_model, c) end
  origin_of[model] = own_path and published
end

---@param c table<string, any>
---@param published table either file
local function write_tokens(c, published)
  if check.argument("save", "config.start", "size", c.start) > c.vocab then
    check.fail("save", "the start token %.14g is outside 1..%d", c.start, c.vocab)
  end
  published.decoder_start_token_id = c.start - 1
  published.pad_token_id = published.pad_token_id or 0 -- Whisper's default may be past the vocabulary
  config.write_tokens({ config = c } --[[@as any]], c.vocab, published)
end

---Leaves config.json with no setting that could contradict the other file.
---@param c table<string, any>
---@param published table
function settings.write_config(c, published)
  generation.clear(published)
  published.forced_decoder_ids = nil
  write_tokens(c, published)
end

---@param model Module
---@param draft string a folder, ending in a slash
function settings.write(model, draft)
  local c, published = model.config, {}
  for field, value in pairs(origin_of[model] or {}) do
    published[field] = value
  end
  published._from_model_config = nil -- or Transformers might make it again from config.json
  generation.write(model, published)
  write_tokens({ start = c.start, stop = c.stop, vocab = #model.tokens.weight }, published)
  if module.name(model) == "Whisper" then speech.write(speech.of("save", model), published) end
  json.write("save", draft .. GENERATION, published)
end

return settings
