-- Texts as rows of ids, and rows of like lengths as batches.
local check = require "neap.base.check"
local core = require "neap.core"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local utf8 = require "neap.base.utf8"

local rows = {}

local WINDOW = 1024 -- rows that are held and sorted at once
local MOST_PADDING = 1 / 8 -- of a batch, unless it is so small that another would cost more
local SMALL_BATCH = 64
local RELATIVE_LENGTH = 512 -- for a model with no context, such as T5, which was trained at this

---@class neap.Row
---@field ids integer[]
---@field types integer[]?
---@field offsets integer[][]?
---@field unpooled integer? tokens at its start that are left out of its vector
---@field index integer? among the caller's inputs

---The most tokens of a row: those asked for, or else the first limit that is known, within the model's.
---@param name string of the function
---@param model Module
---@param asked integer?
---@param usual number?
---@return integer
function rows.max_length(name, model, asked, usual)
  local learned = parts.weight_of(model.positions)
  local most = learned and #learned - (model.config.pad or 0) or model.config.context
  if not most then return asked or usual or RELATIVE_LENGTH end
  if asked and asked > most then
    check.fail(name, "a length of %.14g tokens is more than the model's %d", asked, most)
  end
  return asked or math.min(usual or most, most)
end

---@param name string of the function
---@param what string such as "text 3"
---@param text any
---@return string
function rows.check_text(name, what, text)
  local flaw = utf8.find_flaw(check.argument(name, what, "string", text))
  if flaw then check.fail(name, "%s is not UTF-8 at byte %d", what, flaw) end
  return text
end

---@param tok BPE
---@param text string
---@param options { pair: string?, max_length: integer, offsets: boolean? }
---@return neap.Row
function rows.encode(tok, text, options)
  local mark = core.mark()
  local batch = tok:batch({ text }, {
    pairs = options.pair and { options.pair },
    max_length = options.max_length,
    offsets = options.offsets,
  })
  local row = {
    ids = batch.ids:totable()[1],
    types = options.pair and batch.types:totable()[1],
    offsets = options.offsets and batch.offsets:totable()[1],
  }
  core.keep(mark)
  return row
end

---Pads on the right, so that a row's positions do not depend on the rows beside it.
---@param model Module
---@param batch neap.Row[]
---@return Tensor ids [B, T]
---@return table<string, Tensor> options for the model
function rows.pad(model, batch)
  local longest, shortest, has_types, has_prompt = 0, math.huge, false, false
  for _, row in ipairs(batch) do
    longest, shortest = math.max(longest, #row.ids), math.min(shortest, #row.ids)
    has_types, has_prompt = has_types or row.types ~= nil, has_prompt or row.unpooled ~= nil
  end
  local device, pad = parts.device(model), model.config.pad or 1
  local function tensor(dtype, value_at)
    local values = {}
    for i, row in ipairs(batch) do
      values[i] = {}
      for t = 1, longest do
        values[i][t] = value_at(row, t)
      end
    end
    return neap.tensor(values, { dtype = dtype, device = device })
  end
  local options = {}
  if shortest < longest then
    options.mask = tensor("bool", function(row, t) return t <= #row.ids end)
  end
  if has_types and (model.config.types or 1) > 1 then
    options.types = tensor("int64", function(row, t) return row.types and row.types[t] or 1 end)
  end
  if has_prompt then
    options.pooled = tensor("bool", function(row, t) return t > (row.unpooled or 0) end)
  end
  return tensor("int64", function(row, t) return row.ids[t] or pad end), options
end

---@param a neap.Row
---@param b neap.Row
---@return boolean
function rows.is_longer(a, b)
  if #a.ids ~= #b.ids then return #a.ids > #b.ids end
  return a.index < b.index
end

---Calls `visit` with batches of rows, each of which has its `index`.
---@param count integer
---@param row_of fun(index: integer): neap.Row
---@param most integer tokens in a batch of several rows, with its padding
---@param visit fun(batch: neap.Row[])
function rows.each_batch(count, row_of, most, visit)
  for first = 1, count, WINDOW do
    local window, batch, tokens = {}, {}, 0
    for index = first, math.min(first + WINDOW - 1, count) do
      window[#window + 1] = row_of(index)
      window[#window].index = index
    end
    table.sort(window, rows.is_longer)
    for i, row in ipairs(window) do
      batch[#batch + 1], tokens = row, tokens + #row.ids
      local later, padded = window[i + 1], (#batch + 1) * #batch[1].ids
      local waste = later and padded - tokens - #later.ids
      if not later or padded > most or waste > math.max(SMALL_BATCH, MOST_PADDING * padded) then
        visit(batch)
        batch, tokens = {}, 0
      end
    end
  end
end

return rows
