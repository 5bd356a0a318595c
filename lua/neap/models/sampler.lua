-- Draws each row's next token from its logits, with the steps of Transformers in their order.
-- B is the batch, V the vocabulary and S the most tokens in a row.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local KEEP = { keepdim = true }

---@class neap.Sampling
---@field temperature number
---@field top_k integer?
---@field top_p number
---@field min_p number
---@field repetition_penalty number
---@field no_repeat_ngram_size integer
---@field suppress_tokens integer[]
---@field held_back integer[] stop tokens, which must wait for a row's least length

---@class neap.Sampler
---@field options neap.Sampling
---@field suppressed Tensor? [1, N]
---@field held_back Tensor? [1, N]
---@field wait Tensor? [1]: the tokens to go before those are allowed
---@field history Tensor? [B, S]: the rows lined up at their ends, and 0 where there is no token
---@field length Tensor? [1]: the last of its places in use
local Sampler = {}
Sampler.__index = Sampler

---@param options neap.Sampling
---@param batch neap.Batch
---@return neap.Sampler
function Sampler.new(options, batch)
  local self, whole = { options = options }, { dtype = "int64", device = batch.device }
  local function row(ids) return #ids > 0 and core.pin(neap.tensor({ ids }, whole)) or nil end
  self.suppressed, self.held_back = row(options.suppress_tokens), row(options.held_back)
  self.wait = self.held_back and core.pin(neap.zeros({ 1 }, whole))
  if options.repetition_penalty ~= 1 or options.no_repeat_ngram_size > 0 then
    self.history = core.pin(neap.zeros({ batch.rows, batch.capacity }, whole))
    self.length = core.pin(neap.zeros({ 1 }, whole))
  end
  return setmetatable(self, Sampler)
end

---@param prompts Tensor[] on the CPU
---@param longest integer
---@param least integer new tokens before a row may stop
function Sampler:start(prompts, longest, least)
  if self.wait then self.wait:fill_(least) end
  if not self.history then return end
  local history = neap.zeros(self.history.shape, { dtype = "int64" })
  for row, ids in ipairs(prompts) do
    history[{ row, { longest - #ids + 1, longest } }] = ids
  end
  self.history:copy_(history:to(self.history.device))
  self.length:fill_(longest)
end

---@param ids Tensor [B or 1, N], in which 0 and any id past the logits name nothing
---@param logits Tensor [B, V]
---@return Tensor is_named [B or 1, V]
local function flags(ids, logits)
  local vocab = logits:size(-1)
  local none = neap.zeros({ #ids, vocab + 2 }, { dtype = "bool", device = ids.device })
  return none:scatter(2, ids:clamp(0, vocab + 1) + 1, true):narrow(2, 2, vocab)
end

---@param history Tensor [B, S]
---@param length Tensor [1]
---@param size integer
---@return Tensor ids [B, S] that would end a run of `size` tokens that the row already has, and 0s
local function repeats(history, length, size)
  local padded, ids = history:pad(2, size - 1, 0), history
  for i = 1, size - 1 do
    local matches = padded:narrow(2, i, history:size(2)):eq(padded:index_select(2, length + i))
    ids = matches:where(ids, 0)
  end
  return ids
end

---@param logits Tensor [B, V]
---@return Tensor logits with penalties and bans
function Sampler:constrain(logits)
  local penalty, size = self.options.repetition_penalty, self.options.no_repeat_ngram_size
  local function ban(is_banned) logits = logits:masked_fill(is_banned, -math.huge) end
  if penalty ~= 1 then
    logits = logits:to(dtype.compute(logits.dtype))
    local lowered = logits:lt(0):where(logits * penalty, logits / penalty)
    logits = flags(self.history, logits):where(lowered, logits)
  end
  if size > 0 and size <= self.history:size(2) then
    ban(flags(repeats(self.history, self.length, size), logits))
  end
  if self.wait then ban(flags(self.held_back, logits):logical_and(self.wait:sub_(1):ge(0))) end
  if self.suppressed then ban(flags(self.suppressed, logits)) end
  return logits
end

---@param logits Tensor [B, V]
---@param options neap.Sampling
---@return Tensor ids [B, 1]
local function choose(logits, options)
  if options.temperature == 0 then return logits:argmax(-1):unsqueeze(-1) end
  local vocab, top_p, ids = logits:size(-1), options.top_p, nil
  local top_k = math.min(options.top_k or vocab, vocab)
  if top_k < vocab or top_p < 1 then
    logits, ids = logits:topk(top_k)
  end
  logits = logits:to "float64"
  local chances = ((logits - logits:max(-1, KEEP)) / options.temperature):softmax()
  if top_p < 1 then -- a token stays if those before it fall short, and the first always does
    local before = chances:cumsum(-1) - chances
    chances = chances:masked_fill(before:ge(math.max(top_p, 2 ^ -1000)), 0)
  end
  if options.min_p > 0 then
    chances = chances:masked_fill(chances:lt(chances:max(-1, KEEP) * options.min_p), 0)
  end
  local drawn = chances:multinomial(1)
  return ids and ids:gather(-1, drawn) or drawn
end

---Whatever changes from one call to the next is in tensors.
---@param logits Tensor [B, V]
---@return Tensor ids [B, 1]
function Sampler:draw(logits)
  local ids = choose(self:constrain(logits), self.options)
  if self.history then self.history:index_copy_(2, self.length:add_(1), ids) end
  return ids
end

return Sampler
