-- What Transformers 5 does for each class of tokenizer, beyond what tokenizer.json says.
local added = require "neap.tokenizer.added"
local check = require "neap.base.check"
local json = require "neap.io.json"
local kinds = require "neap.tokenizer.kinds"
local stages = require "neap.tokenizer.stages"

local classes = {}

local refuse = stages.refuse

local END = "<|endoftext|>"

---In the order in which Transformers gives ids to those that are new.
classes.NAMES =
  { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }

---@class neap.TokenizerClass
---@field tokens table<string, string> its default special tokens
---@field takes_prefix_space boolean? whether it reads add_prefix_space
---@field keeps_split boolean? with a prefix space; the others then split as GPT-2 does
---@field resets_flags boolean? of its special tokens
---@field kind string? of model, round which it puts its own parts
---@field set_parts (fun(description: table, config: table))?
---@field has_types boolean? whether it gives a model the types of tokens

---@param spellings string in the order of NAMES, with - for none
---@return table<string, string>
local function roles(spellings)
  local tokens, i = {}, 0
  for token in spellings:gmatch "%S+" do
    i = i + 1
    tokens[classes.NAMES[i]] = token ~= "-" and token or nil
  end
  return tokens
end

---@param config table
---@param key string
---@param default boolean?
---@return any value true, false or null
local function setting(config, key, default)
  local value = config[key]
  if value ~= nil and value ~= json.null and type(value) ~= "boolean" then
    refuse("%s, in tokenizer_config.json, must be true or false", key)
  end
  if value == nil then value = default end
  return value == nil and json.null or value
end

---@param description table
---@param config table
---@param role string
---@return any[] token and the file's id
local function named(description, config, role)
  local token = added.content(config[role])
  local id = kinds.vocab(description.model)[token]
  for _, entry in ipairs(json.is_list(description.added_tokens) and description.added_tokens or {}) do
    if token and json.is_object(entry) and entry.content == token then id = entry.id end
  end
  return { token, id or refuse("its %s %s is not in the vocab", role, check.describe(token)) }
end

---@param description table
---@param config table
local function set_word_pieces(description, config)
  local model = description.model
  model.unk_token, model.continuing_subword_prefix = added.content(config.unk_token), "##"
  model.max_input_chars_per_word = 100
  description.normalizer = {
    type = "BertNormalizer",
    clean_text = true,
    handle_chinese_chars = setting(config, "tokenize_chinese_chars", true) == true,
    strip_accents = setting(config, "strip_accents"),
    lowercase = setting(config, "do_lower_case", true) == true,
  }
  description.pre_tokenizer = { type = "BertPreTokenizer" }
  description.decoder = { type = "WordPiece", prefix = "##", cleanup = true }
end

---@param description table
---@param scheme string of Metaspace
---@param unknown integer the file's id
local function set_unigrams(description, scheme, unknown)
  local steps = stages.normalizers(description.normalizer)
  description.normalizer = json.null
  for i = #steps, 1, -1 do
    if steps[i].type == "Precompiled" then description.normalizer = steps[i] end
  end
  description.model.unk_id, description.model.byte_fallback = unknown, false
  description.decoder =
    { type = "Metaspace", replacement = stages.MARK, prepend_scheme = scheme, split = true }
  description.pre_tokenizer =
    { type = "Sequence", pretokenizers = { { type = "WhitespaceSplit" }, description.decoder } }
end

---@param cls any[] a token and its id
---@param sep any[]
---@param trims boolean
---@param is_spaced boolean
---@return table post_processor
local function as_roberta(cls, sep, trims, is_spaced)
  return {
    type = "RobertaProcessing",
    cls = cls,
    sep = sep,
    trim_offsets = trims,
    add_prefix_space = is_spaced,
  }
end

local PLAIN = { tokens = {} }
classes.PLAIN = PLAIN

local GPT2 = { tokens = roles(END:rep(3, " ")), takes_prefix_space = true }
local NEOX = { tokens = roles(END:rep(3, " ") .. " - <|padding|>"), takes_prefix_space = true }
local QWEN = {
  tokens = { eos_token = END, unk_token = END, pad_token = END },
  takes_prefix_space = true,
  keeps_split = true,
  resets_flags = true,
}
local GEMMA = { tokens = roles "<bos> <eos> <unk> - <pad> - <mask>" }

local ROBERTA =
  { tokens = roles "<s> </s> <unk> </s> <pad> <s> <mask>", takes_prefix_space = true, kind = "BPE" }
function ROBERTA.set_parts(description, config)
  local step = description.post_processor
  if not json.is_object(step) or step.type ~= "RobertaProcessing" then return end
  local trims, is_spaced = setting(config, "trim_offsets", true), config.add_prefix_space == true
  description.post_processor = as_roberta(step.cls, step.sep, trims == true, is_spaced)
end

local BERT =
  { tokens = roles "- - [UNK] [SEP] [PAD] [CLS] [MASK]", kind = "WordPiece", has_types = true }
function BERT.set_parts(description, config)
  set_word_pieces(description, config)
  description.post_processor = {
    type = "BertProcessing",
    cls = named(description, config, "cls_token"),
    sep = named(description, config, "sep_token"),
  }
end
local DISTILBERT = { tokens = BERT.tokens, kind = BERT.kind, set_parts = BERT.set_parts }

local MPNET = { tokens = roles "<s> </s> [UNK] </s> <pad> <s> <mask>", kind = "WordPiece" }
function MPNET.set_parts(description, config)
  set_word_pieces(description, config)
  local cls, sep = named(description, config, "cls_token"), named(description, config, "sep_token")
  description.post_processor = as_roberta(cls, sep, true, false)
end

local XLM_ROBERTA = { tokens = ROBERTA.tokens, kind = "Unigram" }
function XLM_ROBERTA.set_parts(description, config)
  local is_spaced = setting(config, "add_prefix_space", true) == true
  set_unigrams(description, is_spaced and "always" or "never", 3)
  local bos, eos = named(description, config, "bos_token"), named(description, config, "eos_token")
  description.post_processor = as_roberta(bos, eos, false, false)
end

local T5 = { tokens = roles "- </s> <unk> - <pad>", kind = "Unigram" }
function T5.set_parts(description, config)
  set_unigrams(description, "always", 2)
  local stop = { SpecialToken = { id = "</s>", type_id = 0 } }
  local first, second =
    { Sequence = { id = "A", type_id = 0 } }, { Sequence = { id = "B", type_id = 0 } }
  local ids = { named(description, config, "eos_token")[2] }
  description.post_processor = {
    type = "TemplateProcessing",
    single = { first, stop },
    pair = { first, stop, second, stop },
    special_tokens = { ["</s>"] = { id = "</s>", ids = ids, tokens = { "</s>" } } },
  }
  local extra, count = config.additional_special_tokens, config.extra_ids or 100
  if type(count) ~= "number" or count > 2 ^ 16 then
    refuse "extra_ids, in tokenizer_config.json, must be a number up to 65536"
  end
  for i = 1, json.encode(extra):find("<extra_id_", 1, true) and 0 or count do
    extra[#extra + 1] = ("<extra_id_%d>"):format(i - 1)
  end
end

---By tokenizer_class with no "Fast" or "Tokenizer" at its end, and by model_type.
---@type table<string, neap.TokenizerClass>
classes.BY_NAME = {}
for class, names in pairs {
  [PLAIN] = "PreTrained TokenizersBackend Bloom Llama llama mistral phi3",
  [GEMMA] = "Gemma gemma2 gemma3 gemma3_text",
  [GPT2] = "GPT2 CodeGen Whisper gpt2",
  [NEOX] = "GPTNeoX gpt_neox",
  [QWEN] = "Qwen2 Qwen3_5 qwen2 qwen3 qwen3_moe",
  [ROBERTA] = "Roberta Bart roberta bart",
  [BERT] = "Bert Electra bert distilbert electra",
  [DISTILBERT] = "DistilBert",
  [MPNET] = "MPNet mpnet",
  [XLM_ROBERTA] = "XLMRoberta xlm-roberta",
  [T5] = "T5 t5",
} do
  for name in names:gmatch "%S+" do
    classes.BY_NAME[name] = class
  end
end

return classes
