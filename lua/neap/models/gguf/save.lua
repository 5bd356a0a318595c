-- A model as a GGUF file that llama.cpp runs.
local bpe = require "neap.tokenizer.bpe"
local check = require "neap.base.check"
local families = require "neap.models.gguf.families"
local file = require "neap.io.file"
local gguf = require "neap.io.gguf"
local live = require "neap.models.live"
local neap = require "neap.ops"
local rope = require "neap.models.gguf.rope"
local settings = require "neap.models.gguf.settings"
local types = require "neap.io.gguf.types"
local weights = require "neap.models.weights"

local QUANTIZATION_VERSION = 2 -- of the blocks' layouts

---@param weight Quantized
---@param link neap.GgufLink
---@return neap.WeightPart? part with just those rows, unless they lie in several
local function rows_of(weight, link)
  local first, count = link.first, link.shape[1]
  for _, part in ipairs(weight.parts) do
    local head = part.interleaved or 1
    if
      first >= 1
      and first + count - 1 <= #part.data
      and (first - 1) % head == 0
      and count % head == 0
    then
      return {
        type = part.type,
        data = part.data:narrow(1, first, count),
        interleaved = part.interleaved,
      }
    end
    first = first - #part.data
  end
end

---@param name string in the model
---@param own Tensor|Quantized
---@param link neap.GgufLink
---@param dtype string? of every matrix
---@return neap.GgufOutput
local function output_of(name, own, link, dtype)
  local is_matrix = link.is_stack or families.is_matrix(name, link.shape)
  local part = is_matrix
    and not dtype
    and check.is_quantized(own)
    and rows_of(own --[[@as Quantized]], link)
  local stored = part and part.type or is_matrix and (dtype or own.dtype) or "float32"
  local kind = types.find(stored)
    or check.fail("save", "GGUF has no %s; give another dtype", stored)
  local function make()
    if part then return gguf.reorder(part, link.interleaved) end
    local x = weights.convert(name, own, stored)
    x = link.is_stack and x:transpose(2, 3):narrow(2, link.first, link.shape[2]):flatten(1, 2)
      or x:narrow(1, link.first, link.shape[1])
    if link.shift then x = x + link.shift end
    return gguf.reorder({ data = x:reshape(#x, -1):contiguous() }, link.interleaved)
  end
  return { name = link.name, shape = link.shape, type = kind, make = make }
end

---@param model Module
---@param actual neap.Live
---@param family neap.GgufFamily
---@param dtype string?
---@return neap.GgufOutput[]
local function outputs_of(model, actual, family, dtype)
  local state, outputs = weights.held(model, actual), {}
  for _, named in ipairs(actual.skeleton:named_parameters()) do
    local name, shape = named[1], named[2].shape
    local is_copy = name == "head.weight" and actual.options.tied
    for _, link in ipairs(is_copy and {} or families.links(family, actual.skeleton, name, shape)) do
      outputs[#outputs + 1] = output_of(name, state[name] or neap.zeros(shape), link, dtype)
    end
  end
  return outputs
end

---A file is known by its narrowest type.
---@param outputs neap.GgufOutput[]
---@return integer
local function file_type_of(outputs)
  local least = outputs[1].type
  for _, output in ipairs(outputs) do
    if types.bytes(output.type, { 256 }) < types.bytes(least, { 256 }) then least = output.type end
  end
  return least.file_type
end

---The keys of the file that the model came from, less those that may no longer hold.
---@param origin neap.GgufHeader?
---@param vocab integer
---@param has_tokenizer boolean whether a new one is given
---@return table<string, any>
local function inherit(origin, vocab, has_tokenizer)
  local metadata = origin and origin:metadata() or {}
  local own = tostring(metadata["general.architecture"]) .. "."
  local is_stale = has_tokenizer or #(metadata["tokenizer.ggml.tokens"] or {}) ~= vocab
  for key in pairs(metadata) do
    if
      key:sub(1, #own) == own
      or key:find "^quantize%."
      or is_stale and key:find "^tokenizer%."
    then
      metadata[key] = nil
    end
  end
  metadata["tokenizer.ggml.model"] = metadata["tokenizer.ggml.model"] or "none"
  return metadata
end

---@param path string
---@param model Module
---@param options table see `models.save`
---@param origin neap.GgufHeader?
return function(path, model, options, origin)
  local actual, tok = live.read(model), options.tokenizer
  local family, c = families.find("class", actual.class), actual.options
  if not family then return check.fail("save", "neap cannot write a %s as GGUF", actual.class) end
  if tok and not bpe.is_tokenizer(tok) then
    check.fail("save", "the tokenizer must come from tokenizer.load or tokenizer.train")
  end
  local outputs, metadata =
    outputs_of(model, actual, family, options.dtype), inherit(origin, c.vocab, tok ~= nil)
  if tok then require("neap.tokenizer.gguf").write(tok, c.vocab, metadata) end
  settings.write(model, family, actual, metadata)
  metadata["general.file_type"] = file_type_of(outputs)
  metadata["general.quantization_version"] = QUANTIZATION_VERSION
  for _, output in ipairs { rope.write(family, c, metadata) } do
    outputs[#outputs + 1] = output
  end
  file.write("save", path, gguf.write_outputs, outputs, metadata)
end
