-- Between the metadata of a GGUF file and the options of a model.
local check = require "neap.base.check"
local ffi = require "ffi"
local generation = require "neap.models.generation"
local variants = require "neap.models.gguf.variants"

local settings = {}

local TOKENS, STOP = "tokenizer.ggml.tokens", "neap.stop_token_ids"

-- Keys that would change the results, each with the value that does not.
local FIXED = {
  expert_count = 0,
  ["attention.clamp_kqv"] = 0,
  ["attention.max_alibi_bias"] = 0,
  ["attention.scale"] = 0,
  ["rope.scaling.attn_factor"] = 1,
}

-- The options of `generate`, and their keys under general.sampling: name, kind, and idle value.
local SAMPLING = {
  temperature = { "temp", "amount" },
  top_k = { "top_k", "count", 0 },
  top_p = { "top_p", "share", 1 },
  min_p = { "min_p", "share", 0 },
  repetition_penalty = { "penalty_repeat", "amount", 1 },
}

-- A file names one end of text, and llama.cpp also stops at any of these.
local IS_END = {}
for token in
  ("<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn>"):gmatch "%S+"
do
  IS_END[token] = true
end

---The number that was meant by one in float32, such as 1e-5.
---@param value any
---@return any
local function shortest(value)
  if type(value) ~= "number" or value % 1 == 0 then return value end
  local short = tonumber(("%.6g"):format(value))
  return short and tonumber(ffi.new("float", short)) == value and short or value
end

---@param header neap.GgufHeader
---@param vocab integer
---@return integer[]?
local function read_stop(header, vocab)
  local ids = header:list(STOP, "number")
  if not ids then
    ids = {}
    for _, name in ipairs { "eos", "eot", "eom" } do
      ids[#ids + 1] = header:get("tokenizer.ggml." .. name .. "_token_id", "whole")
    end
    for _, position in ipairs(header:search(TOKENS, "<", IS_END)) do
      ids[#ids + 1] = position - 1
    end
  end
  local stop, is_seen = {}, {}
  check.argument("load", header.reader.path .. ": " .. STOP, "wholes", ids)
  for _, id in ipairs(generation.read_ids(ids, vocab)) do
    stop[#stop + 1], is_seen[id] = not is_seen[id] and id or nil, true
  end
  return stop[1] and stop
end

---@param header neap.GgufHeader
---@return table
local function read_sampling(header)
  local options = {}
  for option, entry in pairs(SAMPLING) do
    local key = "general.sampling." .. entry[1]
    local is_idle = header.fields[key] == entry[3] or option == "top_k" and header.fields[key] == -1
    options[option] = not is_idle and shortest(header:get(key, entry[2])) or nil
  end
  return options
end

---@param header neap.GgufHeader
---@param family neap.GgufFamily
---@param c table<string, any>
local function refuse_the_rest(header, family, c)
  local head = c.head_dim or c.width / c.heads
  local fixed = { ["attention.value_length"] = head, ["rope.dimension_count"] = head }
  local is_read = { ["rope.scaling.attn_factor"] = family.has_long_rope }
  for _, entry in pairs(family.keys) do
    is_read[entry[1]] = true
  end
  for _, each in ipairs { FIXED, fixed } do
    for name, value in pairs(each) do
      local key = family.name .. "." .. name
      if not is_read[name] and header:get(key, "number", value) ~= value then
        header.reader:fail("%s = %.14g is not supported", key, header.fields[key])
      end
    end
  end
end

---@param header neap.GgufHeader
---@param family neap.GgufFamily
---@return table<string, any> options of its class, except for rope_scaling
function settings.read(header, family)
  local reader, c = header.reader, {}
  for option, entry in pairs(family.keys) do
    local key = family.name .. "." .. entry[1]
    local value = header:get(key, entry[2], entry[3])
    if value == nil then reader:fail("it lacks %s", key) end
    c[option] = shortest(value) or nil
  end
  refuse_the_rest(header, family, c)
  if c.layers > #header.entries then
    reader:fail("it has too few tensors for %.14g layers", c.layers)
  end
  local read_variant = (variants[family.class] or {}).read
  if read_variant then read_variant(header, family.name, c) end
  local tokens = header.named["token_embd.weight"] or reader:fail "it lacks token_embd.weight"
  local listed = header:seek(TOKENS, "string")
  c.vocab, c.tied = tokens.shape[1] or 1, not header.named["output.weight"]
  if listed and listed.count > c.vocab then
    reader:fail("it lists %d tokens, and has weights for %.14g", listed.count, c.vocab)
  end
  c.causal = header:get(family.name .. ".attention.causal", "boolean", true)
  c.stop, c.generation = read_stop(header, c.vocab), read_sampling(header)
  return c
end

---@param model Module
---@param vocab integer
---@param metadata table<string, any>
local function write_generation(model, vocab, metadata)
  local published, options = {}, generation.of_model("save", model)
  require("neap.models.config").write_tokens(model, vocab, published)
  local ids = published.eos_token_id
  metadata[STOP] = type(ids) == "number" and { ids } or { unpack(ids) }
  local first, second = unpack(metadata[STOP])
  local eos = metadata["tokenizer.ggml.eos_token_id"] or first
  metadata["tokenizer.ggml.eos_token_id"] = eos
  metadata["tokenizer.ggml.eot_token_id"] = metadata["tokenizer.ggml.eot_token_id"]
    or first ~= eos and first
    or second
  for option, entry in pairs(SAMPLING) do
    metadata["general.sampling." .. entry[1]] = options[option]
  end
end

---@param model Module
---@param family neap.GgufFamily
---@param actual neap.Live
---@param metadata table<string, any>
function settings.write(model, family, actual, metadata)
  local c = actual.options
  local own = { vocab_size = c.vocab, ["attention.value_length"] = c.head_dim }
  own["rope.dimension_count"] = c.head_dim
  if not c.causal then own["attention.causal"] = false end
  for option, entry in pairs(family.keys) do
    own[entry[1]] = c[option]
    if entry[3] == nil and not c[option] then check.fail("save", "GGUF needs config.%s", option) end
  end
  if variants[actual.class] then variants[actual.class].write(c, own) end
  for key, value in pairs(own) do
    metadata[family.name .. "." .. key] = value
  end
  metadata["general.architecture"] = family.name
  write_generation(model, c.vocab, metadata)
end

return settings
