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

---@class neap.PagedStep
---@field state Tensor [2 + P, B]: each row's new id, its length with that, and its pages
---@field run fun(): Tensor

---@class neap.PagedCache: neap.Cache
---@field device string
---@field can Capabilities
---@field steps table<string, neap.PagedStep> by their shapes
local Paged = setmetatable({}, Cache)
Paged.__index = Paged

---@param model Module
---@param pages integer
---@return neap.PagedCache
function Paged.new(model, pages)
  local self = { model = model, rows = 1, capacity = pages * PAGE, slots = {}, steps = {} }
  self.device = parts.device(model)
  self.can, self.tickets = capabilities(self.device), Cache.new_tickets(self.device)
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

---@alias neap.PagedAttend fun(layer: Module, slot: neap.Slot, q: Tensor, k: Tensor, v: Tensor): Tensor

---Calls the model on new tokens.
---@param ids Tensor [B, T], where B or T is 1
---@param positions Tensor [B, T]
---@param reach Tensor|integer [B, 1]: the length of each whole sequence
---@param attend neap.PagedAttend which gets them rotated
---@return Tensor logits [B, V]
function Paged:run(ids, positions, reach, attend)
  local angles = {}
  return self:call(ids, positions, function(layer, q, k, v)
    local index = context.get().attended
    if #q ~= #ids or q:size(3) ~= ids:size(2) then
      check.fail("generate", "a model that adds or removes tokens needs cache = false")
    end
    q, k = rotary.apply(layer, q, k, positions, angles, reach)
    return attend(layer, self.slots[index] or self:slot_for(index, v), q, k, v)
  end)
end

---Stores the new keys and values, and attends to those that `own` picks from the cache.
---@param places Tensor [B * T]
---@param own fun(x: Tensor): Tensor
---@param options AttentionOptions
---@return neap.PagedAttend
local function through_copies(places, own, options)
  local function as_row(x, like) return (#x > 1 and x:transpose(1, 3) or x):to(like.dtype) end
  return function(layer, slot, q, k, v)
    slot.keys:index_copy_(3, places, as_row(k, slot.keys))
    slot.values:index_copy_(3, places, as_row(v, slot.values))
    return mix(layer, q:to(slot.keys.dtype), own(slot.keys), own(slot.values), options)
  end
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
    #ids,
    through_copies(places:narrow(1, first, count), own, { causal = true })
  )
end

---For heads that the device has no kernel for: each row's keys are copied out, lined up at their
---ends. The places before them repeat its first, since a masked value still counts if it is NaN.
---@param lengths Tensor [B, 1]
---@param pages Tensor [B, P]
---@return neap.PagedAttend
local function gathered(lengths, pages)
  local width = pages:size(2) * PAGE
  local positions = neap.arange(1 - width, 0, { device = pages.device }) + lengths
  local places = places_in(pages):reshape(#pages, width):gather(2, positions:clamp(1, width))
  local function own(x)
    return x[1]:index_select(2, places:view(-1)):unflatten(2, #pages, width):transpose(1, 2)
  end
  local mask = positions:gt(0):view(#pages, 1, 1, width)
  return through_copies(places:select(2, width), own, { mask = mask })
end

---@param count integer
---@return integer
local function power_of_two(count) return 2 ^ select(2, math.frexp(count - 1)) end

---@return boolean
function Paged:can_append()
  for _, slot in ipairs(self.slots) do
    if not slot.can_append then return false end
  end
  return self.slots[1] ~= nil
end

---@param rows integer
---@param used integer the most pages of one
---@return neap.PagedStep
function Paged:step_for(rows, used)
  local most = Pages.enough_for(math.min(self.capacity, parts.context(self.model) or math.huge))
  local appends = self:can_append()
  local width = appends and math.max(most, used) or math.max(power_of_two(used), LEAST_GATHERED)
  local key = ("%s %d %d"):format(appends, rows, width)
  if self.steps[key] then return self.steps[key] end
  local state = neap.ones({ 2 + width, rows }, { dtype = "int64", device = self.device })
  local function run()
    local where = { length = state[2], pages = state:narrow(1, 3, width):t() }
    local lengths = where.length:unsqueeze(2)
    local function append(layer, slot, q, k, v) return self:append(layer, slot, { q, k, v }, where) end
    local attend = appends and append or gathered(lengths, where.pages)
    return self:run(state[1]:unsqueeze(2), lengths, lengths, attend)
  end
  if not (self.slots[1] and (self.can.has_graphs or rows <= MOST_COMPILED_ROWS)) then
    return { state = state, run = run }
  end
  self.steps[key] = { state = core.pin(state), run = compiling.compile(run) }
  return self.steps[key]
end

---Reads one more token of each sequence. Rows that pad the batch repeat the last.
---@param histories neap.History[] with pages for it
---@param ids integer[]|Tensor one for each, as [B, 1] if they are on the device
---@return Tensor logits [#histories, V]
function Paged:advance(histories, ids)
  local count, used, numbers, is_list = #histories, 0, {}, not check.is_tensor(ids)
  for _, history in ipairs(histories) do
    used = math.max(used, Pages.enough_for(#history.ids + 1))
  end
  local rows = self.can.has_graphs and power_of_two(count) or count
  for line = 1, 2 + used do
    for row = 1, rows do
      local history = histories[row] or histories[count]
      numbers[#numbers + 1] = line == 1 and is_list and (ids[row] or ids[count])
        or line == 2 and #history.ids + 1
        or history.pages[line - 2]
        or 1
    end
  end
  local step = self:step_for(rows, used)
  step.state:view(-1):narrow(1, 1, #numbers):copy_(self:integers(numbers))
  if not is_list then
    local own, drawn = step.state[1], ids --[[@as Tensor]]
    own:narrow(1, 1, count):copy_(drawn:view(-1))
    if rows > count then own:narrow(1, count + 1, rows - count):copy_(drawn[count]) end
  end
  return step.run():narrow(1, 1, count)
end

return Paged
