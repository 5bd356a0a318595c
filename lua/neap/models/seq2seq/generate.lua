-- model:generate for an encoder-decoder.
local Decoding = require "neap.models.seq2seq.decoding"
local Sequence = require "neap.models.sequence"
local check = require "neap.base.check"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local prompting = require "neap.models.prompting"
local replies = require "neap.models.replies"
local seq2seq = require "neap.models.seq2seq"

local generate = {}

---@class neap.Translation
---@field input Tensor a batch for the encoder
---@field mask Tensor?
---@field options table from a `replies.reader`
---@field is_asked boolean see `prompting.budget`
---@field prefixes fun(decoding: neap.Decoding): Tensor[] the decoder's first tokens, for each row

---@param model Module
---@param job neap.Translation
---@return neap.Sequence[]
local function run(model, job)
  local options, sequences = job.options, {}
  local decoding = Decoding.new(model, job.input, job.mask, options.cache ~= false)
  local prefixes = job.prefixes(decoding)
  local count =
    prompting.budget("generate", parts.context(model), #prefixes[1], options, job.is_asked)
  for row, ids in ipairs(prefixes) do
    sequences[row] = Sequence.new(options, ids, count)
  end
  if count > 0 then
    replies.draw(sequences, replies.reporter(sequences, options), decoding:start(prefixes, count))
  end
  decoding:close()
  return sequences
end

---@param model Module
---@param job neap.Translation
---@return neap.Sequence[] that have all ended
function generate.run(model, job) return (neap.no_grad(run, model, job)) end

---@param model Module
---@param prefix any the decoder's first ids; the start token by default
---@param rows integer
---@return Tensor[] the same for each row
function generate.same_prefix(model, prefix, rows)
  local ids, prefixes = prompting.read("generate", model, prefix or { model.config.start }), {}
  for row = 1, rows do
    prefixes[row] = ids
  end
  return prefixes
end

---@param rows Tensor[]
---@return Tensor ids [B, S], padded at their ends
---@return Tensor? mask if their lengths differ
local function pad(rows)
  local lengths, shortest, longest, padded = {}, math.huge, 0, {}
  for i, ids in ipairs(rows) do
    lengths[i], shortest, longest = { #ids }, math.min(shortest, #ids), math.max(longest, #ids)
  end
  for i, ids in ipairs(rows) do
    padded[i] = ids:pad(1, 0, longest - #ids, { value = 1 })
  end
  local mask = neap.arange(1, longest):le(neap.tensor(lengths, { dtype = "int64" }))
  return neap.stack(padded), shortest < longest and mask or nil
end

local read_options = replies.reader { mask = { "tensor" }, prefix = { "ids" } }

---For a model whose encoder reads ids.
---@param model Module
---@param input Tensor|integer[]|(Tensor|integer[])[]
---@param given table?
---@param ... nil
---@return Tensor|Tensor[] ids on the CPU
---@return table? details
function generate.from_ids(model, input, given, ...)
  seq2seq.check_receiver("generate", model, ...)
  local options, device = read_options(model, given), parts.device(model)
  local rows, is_batch = prompting.read_all(model, input)
  local ids, mask = pad(rows)
  if options.mask and mask then
    check.fail("generate", "inputs of different lengths take no mask; give a padded matrix")
  elseif options.mask then
    mask = seq2seq.mask_for(model, ids, options.mask):reshape(ids.shape)
  end
  local prefixes = generate.same_prefix(model, options.prefix, #rows)
  local sequences = generate.run(model, {
    input = ids:to(device),
    mask = mask and mask:to(device),
    options = options,
    is_asked = given ~= nil and given.max_tokens ~= nil,
    prefixes = function() return prefixes end,
  })
  return replies.results(sequences, options, is_batch)
end

return generate
