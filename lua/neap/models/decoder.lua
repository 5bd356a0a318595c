-- A cache, and the compiled step that reads a token and draws the next on the model's device.
-- Recording the step takes as long as a GPU needs for many tokens, so a model keeps its last one.
local Cache = require "neap.models.cache"
local compiling = require "neap.compile"
local core = require "neap.core"
local transformer = require "neap.models.transformer"

local decoder = {}

local ROUNDING = 128 -- of the capacity, so that calls of about the same length share a decoder
local MOST_KEPT = 2 ^ 26 -- elements of a cache
local KEEP = { keepdim = true }

---@class neap.Decoder
---@field key string what it was made for
---@field cache neap.Cache
---@field start fun(prompts: Tensor[], longest: integer): Tensor gives the first ids [B, 1]
---@field step fun(ids: Tensor): Tensor gives the next

---Filters by temperature, then top-k, then top-p, as Transformers does.
---@param logits Tensor [B, V]
---@param options table
---@return Tensor ids [B, 1]
local function draw(logits, options)
  local temperature = options.temperature or ((options.top_k or options.top_p) and 1 or 0)
  if temperature == 0 then return logits:argmax(-1):unsqueeze(-1) end
  local vocab, top_p, ids = logits:size(-1), options.top_p or 1, nil
  local top_k = math.min(options.top_k or vocab, vocab)
  if top_k < vocab or top_p < 1 then
    logits, ids = logits:topk(top_k)
  end
  logits = logits:to "float64"
  local chances = ((logits - logits:max(-1, KEEP)) / temperature):softmax()
  if top_p < 1 then -- a token stays if those before it fall short, and the first always does
    local before = chances:cumsum(-1) - chances
    chances = chances:masked_fill(before:ge(math.max(top_p, 2 ^ -1000)), 0)
  end
  local drawn = chances:multinomial(1)
  return ids and ids:gather(-1, drawn) or drawn
end

---@param value any
---@return string
local function word(value)
  if type(value) == "number" then return ("%a"):format(value) end
  return type(value) == "table" and ("%p"):format(value)
    or type(value) == "userdata" and "" -- `compile` guards tensors itself
    or tostring(value)
end

---Text that changes with whatever a recording fixes: these values, and every module's fields.
---@param model Module
---@param ... any
---@return string
local function describe(model, ...)
  local words = {}
  for i = 1, select("#", ...) do
    words[i] = word((select(i, ...)))
  end
  for _, part in ipairs(model:modules()) do
    local fields = { word(part.forward) }
    for key, value in pairs(part) do
      fields[#fields + 1] = word(key) .. "=" .. word(value)
    end
    table.sort(fields)
    words[#words + 1] = table.concat(fields, ",")
  end
  return table.concat(words, " ")
end

---The model's decoder if it suits, or else a new one. Nobody else has it until it is kept again.
---@param model Module
---@param rows integer
---@param length integer of the longest row, when it is finished
---@param is_ragged boolean
---@param options table
---@return neap.Decoder
function decoder.take(model, rows, length, is_ragged, options)
  local last = rawget(model, transformer.DECODER)
  rawset(model, transformer.DECODER, nil)
  local capacity, weight, _, autocast =
    math.ceil(length / ROUNDING) * ROUNDING, model.tokens.weight, core.modes()
  local temperature, top_k, top_p = options.temperature, options.top_k, options.top_p
  local key = describe(
    model,
    rows,
    capacity,
    is_ragged,
    weight.device,
    weight.dtype,
    autocast,
    temperature,
    top_k,
    top_p
  )
  if last and last.key == key then return last end
  local cache = Cache.new(model, rows, capacity, is_ragged)
  local sampling = { temperature = temperature, top_k = top_k, top_p = top_p }
  return {
    key = key,
    cache = cache,
    start = function(prompts, longest) return draw(cache:start(prompts, longest), sampling) end,
    step = compiling.compile(function(ids) return draw(cache:advance(ids), sampling) end),
  }
end

---@param model Module
---@param used neap.Decoder
function decoder.keep(model, used)
  if used.cache.elements <= MOST_KEPT then rawset(model, transformer.DECODER, used) end
end

return decoder
