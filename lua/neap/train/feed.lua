-- Deals a corpus's rows to the ranks, and to the parts of each step. Every part has one shape, and
-- which rows a step has depends on neither their number nor the ranks'.
local check = require "neap.base.check"
local distributed = require "neap.distributed"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"
local scope = require "neap.base.scope"

local IGNORED = -100

---@class neap.Feed
---@field corpus Corpus
---@field batch integer rows in a step, over all ranks
---@field context integer
---@field parts integer of a step, on each rank
---@field rows integer in a part
---@field seed integer
---@field device string
---@field ready { step: integer, part: integer, [integer]: Tensor }?
local Feed = {}
Feed.__index = Feed

---@param corpus Corpus
---@param recipe neap.Recipe
---@param most number rows in a part
---@param seed integer
---@param device string
---@return neap.Feed
function Feed.new(corpus, recipe, most, seed, device)
  local own = math.ceil(recipe.batch / distributed.batch_group().size)
  local parts = math.ceil(own / math.max(math.floor(most), 1))
  for more = parts, 2 * parts do -- parts that divide the rows need no padding
    if own % more == 0 then
      parts = more
      break
    end
  end
  for _, split in ipairs { "training", "validation" } do
    if corpus:count(split, recipe.context) == 0 then
      local message = "the data is too short: its %.0f tokens leave no %s row of %d"
      check.fail("train", message, corpus.size, split, recipe.context)
    end
  end
  return setmetatable({
    corpus = corpus,
    batch = recipe.batch,
    context = recipe.context,
    parts = parts,
    rows = math.ceil(own / parts),
    seed = seed,
    device = device,
  }, Feed)
end

---Starts a part on its way to the device, where it queues behind the work before it.
---@param step integer
---@param part integer
function Feed:fetch(step, part)
  local ranks = distributed.batch_group()
  local before = ((part - 1) * ranks.size + ranks.rank - 1) * self.rows
  local first = (step - 1) * self.batch + before + 1
  local ids, targets, documents =
    self.corpus:rows("training", first, self.rows, self.context, { seed = self.seed })
  local wanted = math.max(self.batch - before, 0)
  if wanted < self.rows then targets:narrow(1, wanted + 1, self.rows - wanted):fill_(IGNORED) end
  local on = self.device
  self.ready = { step = step, part = part, ids:to(on), targets:to(on), documents:to(on) }
end

---@param step integer
---@param part integer
---@return Tensor ids
---@return Tensor targets
---@return Tensor documents
function Feed:take(step, part)
  local ready = self.ready
  if not (ready and ready.step == step and ready.part == part) then self:fetch(step, part) end
  return unpack(assert(self.ready))
end

---@param tokenizer BPE
---@param vocab integer
---@return Tensor bytes of text that each id stands for
local function byte_counts(tokenizer, vocab)
  local counts = tokenizer:byte_counts()
  return counts:pad(1, 0, vocab - #counts)
end

---A validation on the same rows each time, as many as four steps have, within bounds. Bits per byte
---leave out the separators, which stand for no text.
---@param model Module
---@param precision string
---@return fun(): neap.Metrics
function Feed:validator(model, precision)
  local tokens = math.min(math.max(4 * self.batch * self.context, 2 ^ 14), 2 ^ 20)
  local rows =
    math.min(math.ceil(tokens / self.context), self.corpus:count("validation", self.context))
  local bytes_of = byte_counts(self.corpus.tokenizer, model.config.vocab):to(self.device)
  local function sums_from(first)
    local count, on = math.min(self.rows, rows - first + 1), self.device
    local ids, targets, documents =
      self.corpus:rows("validation", first, count, self.context, { seed = 1 })
    local logits = neap.autocast(precision, model, ids:to(on), { documents = documents:to(on) })
    local wide = dtype.widest(logits.device)
    local losses = neap.cross_entropy(logits, targets:to(on), { reduction = "none" }):to(wide)
    local bytes = bytes_of[targets:to(on)]:to(wide)
    return neap.stack({ losses:sum(), (losses * bytes:gt(0)):sum(), bytes:sum() }):to "cpu"
  end
  return function()
    local sums = neap.zeros(3, { dtype = "float64" })
    local ranks = distributed.batch_group()
    for round = 1, rows, ranks.size * self.rows do -- sharded ranks must all make as many passes
      local first = round + (ranks.rank - 1) * self.rows
      local own = scope(sums_from, math.min(first, rows))
      if first <= rows then sums:add_(own) end
    end
    local nats, text_nats, bytes = unpack(distributed.all_reduce(sums, { group = ranks }):totable())
    return {
      loss = nats / (rows * self.context),
      bits_per_byte = text_nats / math.max(bytes, 1) / math.log(2),
    }
  end
end

return Feed
