-- Texts and pairs as a model takes them: cut to a length, framed by special tokens, and padded.
local added = require "neap.tokenizer.added"
local check = require "neap.base.check"
local neap = require "neap.ops"
local new_table = require "table.new"

local rows = {}

local INT64 = { dtype = "int64" }
local MOST_IDS = 2 ^ 25
local STRATEGIES = { longest_first = 0, only_first = 1, only_second = 2 }

---@class neap.RowOptions
---@field add_special_tokens boolean?
---@field split_special_tokens boolean?
---@field max_length integer?
---@field truncation ("longest_first"|"only_first"|"only_second")?

---@class neap.EncodeOptions: neap.RowOptions
---@field pair string?

---@class neap.BatchOptions: neap.RowOptions
---@field pairs string[]?
---@field pad_to integer?
---@field padding_side ("left"|"right")?
---@field offsets boolean?

---@class neap.TokenBatch
---@field ids Tensor
---@field mask Tensor
---@field types Tensor
---@field offsets Tensor?

---@class neap.TokenRow
---@field length integer
---@field frame neap.FramePart[]
---@field texts { ids: integer[], offsets: integer[]?, first: integer, count: integer }[]

---The frame for one text or two, with or without its special tokens.
---@param name string
---@param loaded neap.Loaded
---@param count integer of texts
---@param options neap.RowOptions
---@return neap.FramePart[]
local function frame_for(name, loaded, count, options)
  local only = STRATEGIES[options.truncation or "longest_first"]
  if not only then
    local message = "truncation must be 'longest_first', 'only_first' or 'only_second', not %s"
    check.fail(name, message, check.describe(options.truncation))
  elseif options.truncation and not options.max_length then
    check.fail(name, "truncation needs a max_length, such as tok.max_length")
  end
  local frame = {}
  for _, part in
    ipairs(loaded.frames[count] or check.fail(name, "the tokenizer has no template for a pair"))
  do
    if part.text or options.add_special_tokens then frame[#frame + 1] = part end
  end
  if only > count then
    check.fail(name, "the truncation 'only_second' needs a pair")
  elseif options.max_length and options.max_length < #frame - count then
    local message = "max_length is %d, and the special tokens alone are %d"
    check.fail(name, message, options.max_length, #frame - count)
  end
  return frame
end

---How many tokens each of two texts keeps, when together they have more than `room`.
---@param first integer
---@param second integer
---@param room integer
---@param strategy string?
---@return integer first 0 or less if the strategy cannot do it
---@return integer second
local function share(first, second, room, strategy)
  if strategy == "only_first" then return room - second, second end
  if strategy == "only_second" then return first, room - first end
  local shorter = math.min(first, second, math.floor(room / 2))
  if first > second then return room - shorter, shorter end
  return shorter, room - shorter
end

---@param loaded neap.Loaded
---@param frame neap.FramePart[]
---@param sources string[] one or two
---@param options neap.BatchOptions
---@return neap.TokenRow? row
---@return string? cause
local function make_row(loaded, frame, sources, options)
  local splits, texts = options.split_special_tokens, {}
  if splits == nil then splits = loaded.settings.splits_special end
  for i, source in ipairs(sources) do
    local ids, offsets = loaded.encoder:locate(source, splits, options.offsets)
    if not ids then return nil, (i == 2 and "in the pair, " or "") .. offsets end
    texts[i] = { ids = ids, offsets = offsets, first = 1, count = #ids }
  end
  local specials, counts = #frame - #texts, { texts[1].count, texts[2] and texts[2].count or 0 }
  local room = (options.max_length or math.huge) - specials
  if counts[1] + counts[2] > room then
    counts = { share(counts[1], counts[2], room, options.truncation) }
    if (counts[STRATEGIES[options.truncation]] or 1) < 1 then
      local message = "the truncation '%s' would leave nothing of its text at a max_length of %d"
      return nil, message:format(options.truncation, options.max_length)
    end
    for i, text in ipairs(texts) do
      text.first = loaded.settings.truncates_left and text.count - counts[i] + 1 or 1
      text.count = counts[i]
    end
  end
  return { length = specials + counts[1] + counts[2], frame = frame, texts = texts }
end

---Writes a row into flat lists, after `at` tokens.
---@param row neap.TokenRow
---@param at integer
---@param ids integer[]
---@param types integer[]
---@param offsets integer[]?
local function write_row(row, at, ids, types, offsets)
  for _, part in ipairs(row.frame) do
    local text = row.texts[part.text]
    local count = text and text.count or 1
    if text then
      local last = text.first + count - 1
      table.move(text.ids, text.first, last, at + 1, ids)
      if offsets then
        table.move(text.offsets or {}, 2 * text.first - 1, 2 * last, 2 * at + 1, offsets)
      end
    else
      ids[at + 1] = part.id
    end
    for i = at + 1, at + count do
      types[i] = part.type
    end
    at = at + count
  end
end

---@param loaded neap.Loaded
---@param text string
---@param options neap.EncodeOptions
---@return Tensor
function rows.encode(loaded, text, options)
  local frame = frame_for("encode", loaded, options.pair and 2 or 1, options)
  local row, cause = make_row(loaded, frame, { text, options.pair }, options --[[@as any]])
  local ids = {}
  write_row(row or check.fail("encode", "%s", cause), 0, ids, {})
  return neap.tensor(ids, INT64)
end

---The mask hides padding, so a tokenizer that has no token for it may use another.
---@param loaded neap.Loaded
---@return integer
local function padding_id(loaded)
  local config, ids = loaded.settings.config, loaded.literal_ids
  return ids[added.content(config.pad_token)]
    or ids["[PAD]"]
    or ids["<pad>"]
    or ids[added.content(config.eos_token)]
    or 1
end

---@param list any
---@param what string
---@return integer count
local function count_texts(list, what)
  local count = 0
  for _ in pairs(list) do
    count = count + 1
    if type(list[count]) ~= "string" then
      local message = "%s must be a list of strings, and entry %d is %s"
      check.fail("batch", message, what, count, check.describe(list[count]))
    end
  end
  return count
end

---@param loaded neap.Loaded
---@param texts string[]
---@param options neap.BatchOptions
---@return neap.TokenRow[]
---@return integer width
local function make_rows(loaded, texts, options)
  local count, seconds = count_texts(texts, "texts"), options.pairs
  if seconds and count_texts(seconds, "pairs") ~= count then
    check.fail("batch", "there are %d texts and %d pairs", count, #seconds)
  end
  local frame = frame_for("batch", loaded, seconds and 2 or 1, options)
  local list, width = {}, options.pad_to or 0
  for i, text in ipairs(texts) do
    local row, cause = make_row(loaded, frame, { text, seconds and seconds[i] }, options)
    list[i] = row or check.fail("batch", "text %d: %s", i, cause)
    width = math.max(width, list[i].length)
    if width > (options.pad_to or width) then
      local message = "text %d has %d tokens, and pad_to is %d; set max_length to cut it"
      check.fail("batch", message, i, width, options.pad_to)
    elseif count * width > MOST_IDS then
      check.fail("batch", "%d rows of %.14g tokens are over the limit of 2^25", count, width)
    end
  end
  return list, width
end

---@param size integer
---@param odd any for the odd places
---@param even any
---@return any[]
local function filled(size, odd, even)
  local list = new_table(size, 0)
  for i = 1, size do
    list[i] = i % 2 == 1 and odd or even
  end
  return list
end

---@param loaded neap.Loaded
---@param texts string[]
---@param options neap.BatchOptions
---@return neap.TokenBatch
function rows.batch(loaded, texts, options)
  local side = options.padding_side or loaded.settings.pads_left and "left" or "right"
  if side ~= "left" and side ~= "right" then
    check.fail("batch", "padding_side must be 'left' or 'right', not %s", check.describe(side))
  end
  local list, width = make_rows(loaded, texts, options)
  local starts, lengths, total = {}, {}, 0
  for i, row in ipairs(list) do
    starts[i], lengths[i], total = total, row.length, total + row.length
  end
  -- The lists hold the rows end to end, and then one token of padding.
  local size, padding = total + 1, padding_id(loaded)
  local ids, types = filled(size, padding, padding), filled(size, 1, 1)
  local offsets = options.offsets and filled(2 * size, 1, 0) or nil
  for i, row in ipairs(list) do
    write_row(row, starts[i], ids, types, offsets)
  end
  local counts = neap.tensor(lengths, INT64):unsqueeze(2)
  local columns = neap.arange(1, width) - (side == "left" and width - counts or 0)
  local mask = columns:ge(1):logical_and(columns:le(counts))
  local places = mask:where(columns + neap.tensor(starts, INT64):unsqueeze(2), size):flatten()
  local function padded(values, ...)
    return neap.tensor(values, INT64):view(size, -1):index_select(1, places):view(#list, width, ...)
  end
  return {
    ids = padded(ids),
    mask = mask,
    types = padded(types),
    offsets = offsets and padded(offsets, 2),
  }
end

return rows
