-- A run's examples: all are encoded and checked before it begins, and then dealt to its steps.
local Packer = require "neap.train.tuning.packing"
local Store = require "neap.train.tuning.store"
local check = require "neap.base.check"
local core = require "neap.core"
local data = require "neap.data"
local json = require "neap.io.json"
local neap = require "neap.ops"
local seeded = require "neap.train.tuning.seeded"

local PROGRESS_SECONDS = 10

---@class neap.Dataset
---@field store neap.Store
---@field longest integer inputs of an example
---@field skipped integer examples that were too long
---@field first_skipped string?
---@field count integer examples to train on; those after them are held out
---@field batch integer
---@field seed integer? of their order, if they are shuffled
---@field order { epoch: integer, places: Tensor }?
local Dataset = {}
Dataset.__index = Dataset

---@param options table<string, any> see `train.finetune`
---@return fun(): table?, string? each record, and its place
local function records_of(options)
  local source, index = options.data, 0
  if type(source) == "string" then return data.records(source, { encoding = options.encoding }) end
  return function()
    index = index + 1
    if source[index] == nil then return nil end
    local place = "record " .. index
    return check.argument("finetune", place, "table", source[index]), place
  end
end

---The data is read only once, since it may be a pipe.
---@param options table<string, any>
---@return table? first record
---@return fun(): table?, string? all of them
function Dataset.open(options)
  local next_record = records_of(options)
  local first, first_place = next_record()
  local is_taken = false
  return first,
    function()
      if is_taken then return next_record() end
      is_taken = true
      return first, first_place
    end
end

---@param tuning neap.Tuning
---@param example neap.Example
---@param place string
function Dataset:add(tuning, example, place)
  local reply, vocab = tuning.reply_tokens or 0, tuning.model.config.vocab
  local length = math.max(#example[1], #(example[2] or {})) + (tuning.reply_tokens or -1)
  if length > tuning.context then
    local with = reply > 0 and " with its reply" or ""
    local problem = ("it has %d tokens%s, and the context is %d"):format(
      length,
      with,
      tuning.context
    )
    if tuning.options.long_rows == "refuse" then error(problem, 0) end
    self.skipped, self.first_skipped =
      self.skipped + 1, self.first_skipped or place .. ": " .. problem
    return
  end
  for _, sequence in ipairs(example) do
    for _, id in ipairs(sequence) do
      if math.abs(id) > vocab then error("it has a token that the model lacks", 0) end
    end
  end
  self.store:add(example)
  self.longest = math.max(self.longest, Store.length_of(example) + reply)
end

---@param record table
---@param place string
---@return string? note if it is a file of rows that is being read as plain text
local function misreading(record, place)
  local path = place:match "^(.*):1$"
  local name = path and path:lower():gsub("%.gz$", "")
  if not name or type(record.text) ~= "string" or name:find "jsonl?$" or name:find "%.parquet$" then
    return nil
  elseif name:find "%.[ct]sv$" or record.text:find '^%s*%[?%s*{%s*"[%w_]+"%s*:' then
    local note = "%s is learnt as plain text; for its rows, give JSON Lines in a .jsonl file"
    return note:format(path)
  end
end

---@param tuning neap.Tuning
---@param beside string? see `Store.new`
---@return neap.Dataset
function Dataset.read(tuning, beside)
  local self = setmetatable({ store = Store.new(beside), longest = 0, skipped = 0 }, Dataset)
  local options, index, told_at, has_warned = tuning.options, 0, core.clock(), nil
  for record, place in tuning.records do
    local note = not has_warned and misreading(record, place)
    if note then tuning.say(note) end
    index, has_warned = index + 1, has_warned or note
    local ok, problem = pcall(tuning.objective.read, tuning, record, function(example)
      if options.reward then
        example.note, example.place =
          json.encode(type(options.data) == "table" and index or record), place
      end
      self:add(tuning, example, place)
    end)
    if not ok then
      check.fail("finetune", "%s: %s", place, check.cause(problem))
    elseif core.clock() - told_at >= PROGRESS_SECONDS then
      tuning.say(("encoded %d records"):format(index))
      told_at = core.clock()
    end
  end
  local kept = #self.store.lengths
  if kept == 0 then
    local name = type(options.data) == "string" and options.data or "the data"
    local why = self.first_skipped and "every row is too long; " .. self.first_skipped
    check.fail("finetune", "%s", why or name .. " has nothing to learn")
  elseif self.skipped > 0 then
    local message = "skipped %d of %d rows as too long; the first is %s"
    tuning.say(message:format(self.skipped, self.skipped + kept, self.first_skipped))
  end
  return self
end

---Holds out the last examples, and sets the size of a step.
---@param options table<string, any>
---@param batch integer
---@param most_batches integer that are held out by default
function Dataset:split(options, batch, most_batches)
  local total = #self.store.lengths
  local held = options.held_out or math.min(math.floor(total / 10), most_batches * batch)
  if held >= total then
    check.fail("finetune", "holding out %d of %d rows leaves none to train on", held, total)
  end
  self.count, self.seed = total - held, options.shuffle and options.seed or nil
  self.batch = math.min(batch, self.count)
end

---@param step integer
---@return integer[] indices of its examples, over all ranks
function Dataset:of_step(step)
  local indices = {}
  for i = 1, self.batch do
    local before = (step - 1) * self.batch + i - 1
    local epoch, place = math.floor(before / self.count), before % self.count + 1
    if self.seed and not (self.order and self.order.epoch == epoch) then
      local places = seeded(self.seed, -1 - epoch, neap.randperm, self.count)
      self.order = { epoch = epoch, places = core.pin(places) }
    end
    indices[i] = self.seed and self.order.places:item(place) or place
  end
  return indices
end

---@return integer[] indices that are held out, or if none is, of the first batch
function Dataset:of_validation()
  local indices, held = {}, #self.store.lengths - self.count
  for i = 1, held > 0 and held or self.batch do
    indices[i] = held > 0 and self.count + i or i
  end
  return indices
end

---@param indices integer[]
---@param rank integer
---@return integer[] indices of that rank's share
---@return integer[] lengths
function Dataset:share(indices, rank)
  local lengths, own, own_lengths = {}, {}, {}
  for i, index in ipairs(indices) do
    lengths[i] = self.store.lengths[index]
  end
  for i, place in ipairs(Packer.deal(lengths)[rank]) do
    own[i], own_lengths[i] = indices[place], lengths[place]
  end
  return own, own_lengths
end

return Dataset
