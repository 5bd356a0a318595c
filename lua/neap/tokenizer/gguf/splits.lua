-- How byte-level BPEs split a text. A GGUF file holds only a name for that: `tokenizer.ggml.pre`.
local json = require "neap.io.json"
local stages = require "neap.tokenizer.stages"

local splits = {}

local ENDINGS, LEAD = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)]], [[[^\r\n\p{L}\p{N}]?]]
local SPACES, SIGNS = [[\s*[\r\n]+|\s+(?!\S)|\s+]], [[ ?[^\s\p{L}\p{N}]+]]
local UPPER, LOWER = [=[[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]]=], [=[[\p{Ll}\p{Lm}\p{Lo}\p{M}]]=]

---@param digits string
---@return string
local function by_words(digits)
  return table.concat({ ENDINGS, LEAD .. [[\p{L}+]], digits, SIGNS .. [[[\r\n]*]], SPACES }, "|")
end

---@param ending string
---@param digits string
---@return string
local function by_case(ending, digits)
  local small = LEAD .. UPPER .. "*" .. LOWER .. "+" .. ending
  local capitals = LEAD .. UPPER .. "+" .. LOWER .. "*" .. ending
  return table.concat({ small, capitals, digits, SIGNS .. [[[\r\n/]*]], SPACES }, "|")
end

---@class neap.GgufSplit
---@field names string apart by spaces; the first is the one to write
---@field patterns string[] which split one after another
---@field takes_whole_words boolean? before any merge
---@field adds_bos boolean? unless the file says
---@field is_nfc boolean? the same

---@type neap.GgufSplit[]
local ALL = {
  { names = "gpt-2 phi-2 exaone4 trillion", patterns = { stages.GPT2_PATTERN } },
  { names = "olmo mpt", patterns = { stages.GPT2_PATTERN }, is_nfc = true },
  {
    names = "smollm starcoder refact command-r codeshell exaone minerva-7b",
    patterns = { [[\p{N}]], stages.GPT2_PATTERN },
  },
  {
    names = "llama-bpe llama3 llama-v3 falcon3",
    patterns = { by_words [[\p{N}{1,3}]] },
    takes_whole_words = true,
    adds_bos = true,
  },
  { names = "smaug-bpe dbrx", patterns = { by_words [[\p{N}{1,3}]] } },
  { names = "qwen2 deepseek-r1-qwen", patterns = { by_words [[\p{N}]] }, is_nfc = true },
  { names = "stablelm2", patterns = { by_words [[\p{N}]] } },
  {
    names = "tekken pixtral",
    patterns = { by_case("", [[\p{N}]]) },
    takes_whole_words = true,
    adds_bos = true,
  },
  { names = "gpt-4o llama4", patterns = { by_case(ENDINGS .. "?", [[\p{N}{1,3}]]) } },
}

---@param name string
---@return neap.GgufSplit
function splits.named(name)
  local known = {}
  for _, split in ipairs(ALL) do
    for each in split.names:gmatch "%S+" do
      if each == name then return split end
      known[#known + 1] = each
    end
  end
  local message = "the pre-tokenizer '%s' is not supported; neap has %s"
  return stages.refuse(message, name:sub(1, 40), table.concat(known, ", "))
end

---@param split neap.GgufSplit
---@return table pre_tokenizer as in a tokenizer.json
function splits.describe(split)
  local steps = {}
  for i, pattern in ipairs(split.patterns) do
    steps[i] =
      { type = "Split", pattern = { Regex = pattern }, behavior = "Isolated", invert = false }
  end
  steps[#steps + 1] =
    { type = "ByteLevel", add_prefix_space = false, trim_offsets = false, use_regex = false }
  return { type = "Sequence", pretokenizers = steps }
end

---@param step table a pre-tokenizer
---@return string? pattern by which it splits; anything else that it does spoils the pattern
local function pattern_of(step)
  if step.type == "Digits" and step.individual_digits == true then return [[\p{N}]] end
  local isolates = step.behavior == "Isolated" or step.behavior == "Removed" and step.invert == true
  if step.type == "Split" and isolates and step.pattern.Regex then return step.pattern.Regex end
  if step.type ~= "ByteLevel" or step.add_prefix_space == true then return step.type end
  return step.use_regex ~= false and stages.GPT2_PATTERN or nil
end

---@param description table a tokenizer.json that is known to be sound
---@return string? name
function splits.name_of(description)
  local patterns, name = json.list {}, nil
  for _, step in ipairs(stages.pre_tokenizers(description.pre_tokenizer)) do
    patterns[#patterns + 1] = pattern_of(step)
  end
  local is_nfc = stages.normal_form(description.normalizer) == "NFC"
  for _, split in ipairs(ALL) do
    local is_alike = json.encode(split.patterns) == json.encode(patterns)
      and (split.takes_whole_words == true) == (description.model.ignore_merges == true)
    if is_alike and (not name or (split.is_nfc == true) == is_nfc) then
      name = split.names:match "%S+"
    end
  end
  return name
end

return splits
