-- SentencePiece's vocabularies. A GGUF file has no merges for them: any two neighbours that spell a
-- token are joined, and those with the best score first.
local json = require "neap.io.json"
local stages = require "neap.tokenizer.stages"

local scores = {}

local refuse, MARK = stages.refuse, stages.MARK

local KEY = "tokenizer.ggml."
local NORMAL, BYTE = 1, 6 -- kinds of token
local LONGEST_MERGED = 1024 -- bytes

local IS_PHI_PLAIN = { ["<unk>"] = true, ["<s>"] = true, ["<|endoftext|>"] = true }

---By a model's name, llama.cpp has the added tokens of Phi-3 swallow the spaces after them.
---@param name any the general.name
---@param token string an added one
---@return boolean
function scores.strips_right(name, token)
  return tostring(name):lower():find "phi%-?3" ~= nil and not IS_PHI_PLAIN[token]
end

---@param description table
---@return string? name for a model, if its added tokens swallow spaces just as Phi-3's do
function scores.name_for(description)
  local is_alike, has = true, {}
  for _, token in ipairs(description.added_tokens or {}) do
    has[token.content] = true
    is_alike = is_alike and (token.rstrip == true) == not IS_PHI_PLAIN[token.content]
  end
  for token in pairs(IS_PHI_PLAIN) do
    is_alike = is_alike and has[token]
  end
  return is_alike and has["</s>"] and "Phi3" or nil
end

---@param tokens string[]
---@param given number[] their scores
---@param vocab table<string, integer>
---@return string[][] merges
local function merges_of(tokens, given, vocab)
  local order, merges = {}, json.list {}
  for i, token in ipairs(tokens) do
    if given[i] ~= given[i] then refuse "a token's score is not a number" end
    if vocab[token] and #token > LONGEST_MERGED then
      refuse("a token is over %d bytes", LONGEST_MERGED)
    end
    order[#order + 1] = vocab[token] == i - 1 and i or nil
  end
  table.sort(order, function(a, b) return given[a] > given[b] or given[a] == given[b] and a < b end)
  for _, i in ipairs(order) do
    local token = tokens[i]
    for at = #token, 2, -1 do
      local byte = token:byte(at)
      local left = (byte < 0x80 or byte >= 0xc0) and token:sub(1, at - 1)
      if vocab[left] and vocab[token:sub(at)] then merges[#merges + 1] = { left, token:sub(at) } end
    end
  end
  return merges
end

---@param header neap.GgufHeader
---@param description table which gains what is particular to this kind of tokenizer
---@param tokens string[]
---@return boolean adds_bos unless the file says
function scores.describe(header, description, tokens)
  local given, model = header:list(KEY .. "scores", "number") or {}, description.model
  if #given ~= #tokens then refuse("%d tokens have %d scores", #tokens, #given) end
  model.merges, model.byte_fallback, model.fuse_unk =
    merges_of(tokens, given, model.vocab), true, true
  local unknown = tokens[header:get(KEY .. "unknown_token_id", "whole", 0) + 1]
  model.unk_token = model.vocab[unknown] and unknown
  local edits = { { type = "Replace", pattern = { String = " " }, content = MARK } }
  local decoders = {
    { type = "Replace", pattern = { String = MARK }, content = " " },
    { type = "ByteFallback" },
    { type = "Fuse" },
  }
  if header:get(KEY .. "add_space_prefix", "boolean", true) then
    table.insert(edits, 1, { type = "Prepend", prepend = MARK })
    table.insert(decoders, { type = "Strip", content = " ", start = 1, stop = 0 })
  end
  description.normalizer = { type = "Sequence", normalizers = edits }
  description.decoder = { type = "Sequence", decoders = decoders }
  for _, token in ipairs(description.added_tokens) do
    token.rstrip = scores.strips_right(header.fields["general.name"], token.content)
  end
  return true
end

---@param description table
---@return boolean has_prefix whether it puts a space before a text
local function read_stages(description)
  local form, edits = stages.normal_form(description.normalizer)
  local has_prefix, has_marks, is_odd = false, false, form ~= nil
  for _, edit in ipairs(edits) do
    has_prefix, has_marks = has_prefix or edit[1] == "", has_marks or edit[1] == " "
    is_odd = is_odd or edit[2] ~= MARK or edit[1] ~= "" and edit[1] ~= " "
  end
  for _, step in ipairs(stages.pre_tokenizers(description.pre_tokenizer)) do
    if step.type == "Metaspace" and step.split == false then
      has_prefix, has_marks = has_prefix or stages.scheme_of(step) ~= "never", true
    else
      is_odd = is_odd or not stages.is_idle(step, edits[#edits])
    end
  end
  if is_odd or not has_marks or description.model.ignore_merges == true then
    refuse "it has no name for how this one splits a text"
  end
  return has_prefix
end

---@param description table
---@param fields table<string, any> without their prefix, with the tokens and their types
function scores.write(description, fields)
  local model, list = description.model, {}
  fields.model, fields.pre, fields.add_space_prefix = "llama", "default", read_stages(description)
  if model.byte_fallback ~= true then refuse "llama.cpp needs byte_fallback" end
  for byte = 0, 255 do
    local id = model.vocab[("<0x%02X>"):format(byte)]
    if id then fields.token_type[id + 1] = BYTE end
  end
  for rank, merge in ipairs(model.merges) do
    local id = model.vocab[type(merge) == "table" and table.concat(merge) or merge:gsub(" ", "")]
    if id then list[id + 1] = list[id + 1] or -rank end
  end
  for id, token in ipairs(fields.tokens) do
    -- llama.cpp looks for added tokens in the text as it is given, and else merges make these.
    if list[id] and token:find(MARK, 1, true) then fields.token_type[id] = NORMAL end
    list[id] = list[id] or -#model.merges - 1
  end
  fields.scores = list
end

return scores
