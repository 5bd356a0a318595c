-- A cache of one long row, in whose pages many sequences keep their keys and values. A prompt's
-- chunks run uncompiled, and a step is recorded for a few numbers of rows, whatever their lengths.
-- B is the batch, G the heads of keys, P the pages of a row and D the width of a head.
local Cache = require "neap.models.cache"
local Pages = require "neap.models.pages"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local compiling = require "neap.compile"
local context = require "neap.base.context"
local core = require "neap.core"
local mix = require "neap.nn.mix"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local rotary = require "neap.nn.rotary"

local PAGE = Pages.SIZE
local MOST_COMPILED_ROWS = 4 -- without graphs, past which padding would cost more than Lua does
local LEAST_GATHERED = 8 -- pages

---@class neap.PagedCache: neap.Cache
---@field device string
---@field can Capabilities
---@field steps table<string, function> compiled, by the shapes of their arguments
local Paged = setmetatable({}, Cache)
Paged.__index = Paged

---@param model Module
---@param pages integer
---@return neap.PagedCache
function Paged.new(model, pages)
  local self = { model = model, rows = 1, capacity = pages * PAGE, slots = {}, steps = {} }
  self.device = parts.device(model)
  self.can = capabilities(self.device)
  return setmetatable(self, Paged)
end

---@param pages integer in all
function Paged:grow(pages)
  local added = pages * PAGE - self.capacity
  for _, slot in ipairs(self.slots) do
    for _, name in ipairs { "keys", "values" } do
      local old = slot[name] -- which is longer already if memory ran out last time
      slot[name] = core.pin(old:pad(3, 0, self.capacity + added - old:size(3)))
      core.free(old)
    end
  end
  self.capacity, self.steps = pages * PAGE, {}
end

---@param from integer a page
---@param to integer
function Paged:copy(from, to)
  local function page(x, number) return x:narrow(3, (number - 1) * PAGE + 1, PAGE) end
  for _, slot in ipairs(self.slots) do
    page(slot.keys, to):copy_(page(slot.keys, from))
    page(slot.values, to):copy_(page(slot.values, from))
  end
end

---@param list table
---@return Tensor
function Paged:integers(list) return neap.tensor(list, { dtype = "int64", device = self.device }) end

---@param pages Tensor [B, P]
---@return Tensor places [B * P * PAGE]
local function places_in(pages)
  local within = neap.arange(1, PAGE, { device = pages.device })
  return ((pages:unsqueeze(3) - 1) * PAGE + within):view(-1)
end

---@param pages integer[]
---@return boolean
local function are_adjacent(pages)
  for i = 2, #pages do
    if pages[i] ~= pages[1] + i - 1 then return false end
  end
  return true
end

---Calls the model on new tokens, whose keys and values are stored before `attend` reads them.
---@param ids Tensor [B, T], where B or T is 1
---@param positions Tensor [B, T]
---@param places Tensor [B * T]
---@param reach Tensor|integer [B, 1]: the length of each whole sequence
---@param attend neap.Attend which gets the whole cache
---@return Tensor logits [B, V]
function Paged:run(ids, positions, places, reach, attend)
  local angles = {}
  local function as_row(x, like) return (#ids > 1 and x:transpose(1, 3) or x):to(like.dtype) end
  return self:call(ids, positions, function(layer, q, k, v)
    local index = context.get().attended
    if #q ~= #ids or q:size(3) ~= ids:size(2) then
      check.fail("generate", "a model that adds or removes tokens needs cache = false")
    end
    local slot = self.slots[index] or self:slot_for(index, v)
    q, k = rotary.apply(layer, q, k, positions, angles, reach)
    slot.keys:index_copy_(3, places, as_row(k, slot.keys))
    slot.values:index_copy_(3, places, as_row(v, slot.values))
    return attend(layer, q:to(slot.keys.dtype), slot.keys, slot.values)
  end)
end

---Reads some more tokens of one sequence. If its pages lie apart, each layer copies them together.
---@param history neap.History with pages for them
---@param ids integer[] all of the sequence's
---@param count integer
---@return Tensor logits [1, V] of the last
function Paged:fill(history, ids, count)
  local first, last, pages = #history.ids + 1, #history.ids + count, history.pages
  local places = places_in(self:integers { pages }):narrow(1, 1, last)
  local start = are_adjacent(pages) and (pages[1] - 1) * PAGE + 1
  local function own(x) return start and x:narrow(3, start, last) or x:index_select(3, places) end
  return self:run(
    self:integers { table.move(ids, first, last, 1, {}) },
    neap.arange(first, last, { device = self.device }):unsqueeze(1),
    places:narrow(1, first, count),
    #ids,
    function(layer, q, keys, values) return mix(layer, q, own(keys), own(values), { causal = true }) end
  )
end

---@param lengths Tensor [B, 1]
---@param pages Tensor [B, P]
---@return neap.Attend
local function in_place(lengths, pages)
  return function(layer, q, keys, values)
    local scale, cap = layer.scale or (1 / math.sqrt(q:size(4))), layer.softcap or 0
    cap = cap < math.huge and cap or 0
    return core.ops.attention_pages(q, keys, values, lengths, pages, scale, layer.window or 0, cap)
  end
end

---The same for any device: each row's keys are copied out, lined up at their ends. The places before
---them repeat its first, since a masked value still counts if it is NaN.
---@param lengths Tensor [B, 1]
---@param pages Tensor [B, P]
---@return neap.Attend
local function gathered(lengths, pages)
  local width = pages:size(2) * PAGE
  local positions = neap.arange(1 - width, 0, { device = pages.device }) + lengths
  local places = places_in(pages):view(#pages, width):gather(2, positions:clamp(1, width)):view(-1)
  local mask, all = positions:gt(0):view(#pages, 1, 1, width), lengths:narrow(1, 1, 1) * 0 + width
  local function own(x)
    return x[1]:index_select(2, places):unflatten(2, #pages, width):transpose(1, 2)
  end
  return function(layer, q, keys, values)
    return mix(layer, q, own(keys), own(values), { length = all, mask = mask })
  end
end

---One row whose pages are the cache's first, in order, needs no table of them.
---@param lengths Tensor [1, 1]
---@return neap.Attend
local function from_start(lengths)
  return function(layer, q, keys, values) return mix(layer, q, keys, values, { length = lengths }) end
end

---@param count integer
---@return integer
local function power_of_two(count) return 2 ^ select(2, math.frexp(count - 1)) end

---Chooses how a step finds its keys.
---@param histories neap.History[]
---@param used integer the most pages of one
---@return string name
---@return fun(lengths: Tensor, pages: Tensor): neap.Attend
---@return integer width of the table of pages
function Paged:method(histories, used)
  local most = Pages.enough_for(math.min(self.capacity, parts.context(self.model) or math.huge))
  local pages = histories[1].pages
  if self.can.reads_pages then return "in place", in_place, math.max(most, used) end
  if #histories == 1 and pages[1] == 1 and are_adjacent(pages) then
    return "from start", from_start, math.max(most, used)
  end
  return "gathered", gathered, math.max(power_of_two(used), LEAST_GATHERED)
end

---Reads one more token of each sequence. Rows that pad the batch repeat the first.
---@param histories neap.History[] with pages for it
---@param ids integer[] one for each
---@return Tensor logits [#histories, V]
function Paged:advance(histories, ids)
  local count, used, numbers, tables = #histories, 0, { {}, {}, {} }, {}
  for _, history in ipairs(histories) do
    used = math.max(used, #history.pages)
  end
  local rows = self.can.has_graphs and power_of_two(count) or count
  for row = 1, rows do
    local history = histories[row] or histories[1]
    local length, pages = #history.ids, history.pages
    numbers[1][row], numbers[2][row] = ids[row] or ids[1], length + 1
    numbers[3][row] = (pages[math.floor(length / PAGE) + 1] - 1) * PAGE + length % PAGE + 1
    tables[row] = {}
    for i = 1, used do
      tables[row][i] = pages[i] or 1
    end
  end
  local name, method, width = self:method(histories, used)
  local function step(given, pages)
    local lengths = given[2]:unsqueeze(2)
    return self:run(given[1]:unsqueeze(2), lengths, given[3], lengths, method(lengths, pages))
  end
  local key = ("%s %d %d"):format(name, rows, width)
  if self.slots[1] and (self.can.has_graphs or rows <= MOST_COMPILED_ROWS) then
    self.steps[key] = self.steps[key] or compiling.compile(step)
  end
  local pages = self:integers(tables):pad(2, 0, width - used)
  return (self.steps[key] or step)(self:integers(numbers), pages):narrow(1, 1, count)
end

return Paged
