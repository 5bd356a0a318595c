-- Gives the logits that follow each of many sequences, from the model as it is now. It empties its
-- cache when anything that the model reads has changed, and does without one where it must.
local Paged = require "neap.models.paged_cache"
local Pages = require "neap.models.pages"
local Watch = require "neap.compile.watch"
local check = require "neap.base.check"
local core = require "neap.core"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local probe = require "neap.models.probe"
local rotary = require "neap.nn.rotary"

---@class neap.TokenReader
---@field model Module
---@field may_cache boolean? nil: unless the model has a hook
---@field pages neap.Pages
---@field cache neap.PagedCache? nil while the model goes without
---@field watch neap.Watch? over all that the model reads
---@field modules Module[]
---@field switches table<integer, boolean> lengths past which a layer turns all its keys another way
---@field passes_trial fun(ids: Tensor): boolean
---@field owners table<neap.History, any>? weak; only a reader that grows has it
local Reader = {}
Reader.__index = Reader

---@param model Module
---@param tokens integer that the cache holds
---@param may_cache boolean?
---@param grows boolean? whether it then doubles, and takes back histories whose owners were collected
---@return neap.TokenReader
function Reader.new(model, tokens, may_cache, grows)
  return setmetatable({
    model = model,
    may_cache = may_cache,
    pages = Pages.new(Pages.enough_for(tokens)),
    modules = {},
    switches = {},
    passes_trial = probe.new(model),
    owners = grows and setmetatable({}, { __mode = "v" }) or nil,
  }, Reader)
end

function Reader:drop_cache()
  self.pages:clear()
  if self.cache then self.cache:free() end
  self.cache = nil
end

function Reader:start_over()
  self.watch = nil
  self:drop_cache()
end

---@param ids Tensor [1, T]
---@return neap.Watch?
function Reader:new_watch(ids)
  local model = self.model
  if self.may_cache == false or not self.may_cache and parts.has_hooks(model) then return nil end
  probe.last_logits(model, ids) -- what it makes on first use cannot be traced
  return Watch.new(function() return model(ids) end)
end

---Decides afresh whether the model can have a cache. If only values have changed, it keeps the
---memory and the recordings of the one that it had.
---@param prompt integer[] for a trial
function Reader:judge(prompt)
  local model, start = self.model, neap.tensor(prompt, { dtype = "int64" })
  self.pages:clear()
  if not (self.watch and self.watch:state()) then
    self:start_over()
    self.watch = self:new_watch(core.pin(probe.ids(model, start, 2):unsqueeze(1)))
  end
  local length = self.watch and probe.length(model, self.modules)
  if not self.watch or length and not self.passes_trial(probe.ids(model, start, length)) then
    return self:drop_cache()
  end
  self.cache, self.switches = self.cache or Paged.new(model, self.pages.count), {}
  for _, part in ipairs(self.modules) do
    local switch = rotary.switch(part)
    if switch then self.switches[switch] = true end
  end
end

---Calls `fn(...)`. What the model changes in itself meanwhile leaves the cache good.
---@param fn function
---@param ... any
function Reader:noting(fn, ...)
  fn(...)
  -- Code that changes what it reads, in a way that guards cannot follow, would never get far.
  if self.watch and not self.watch:note() then self:start_over() end
end

---@param prompt integer[]?
---@param fn function
---@param ... any
function Reader:checked(prompt, fn, ...)
  local watch = self.watch
  if not (watch and parts.evaluating(self.modules, watch.holds, watch)) then
    parts.follow_config(self.model)
    self.modules = self.model:modules()
    if watch or prompt then
      local ok, problem = pcall(parts.evaluating, self.modules, self.judge, self, prompt or { 1 })
      if not ok then self:start_over() end
      check.conclude(ok, problem)
    end
  end
  parts.evaluating(self.modules, self.noting, self, fn, ...)
end

---Calls `fn(...)`, which may use `fill`, `advance` and `forward`, and frees the tensors that it made.
---@param prompt integer[]? of a sequence that is starting, when a model with no cache may get one
---@param fn function
---@param ... any
function Reader:run(prompt, fn, ...)
  local mark = core.mark()
  local ok, problem = pcall(neap.no_grad, self.checked, self, prompt, fn, ...)
  core.keep(mark)
  check.conclude(ok, problem)
end

---@param count integer pages in all, at least
function Reader:grow(count)
  if count <= self.pages.count then return end
  if self.cache then self.cache:grow(count) end
  self.pages:grow(count)
end

---Takes back the pages of dropped owners, and grows if those are too few.
---@param needed fun(): integer free pages
function Reader:make_free(needed)
  local pages, owners = self.pages, self.owners or {}
  if next(owners, (next(owners))) then collectgarbage() end
  for history in pairs(pages.histories) do
    if not owners[history] then pages:close(history) end
  end
  local lacking = needed() - pages.free
  if lacking > 0 then self:grow(pages.count + math.max(pages.count, lacking)) end
end

---Gives a history all of a sequence's tokens that the cache has, short of the last.
---@param history neap.History
---@param ids integer[] which start as the history's do
function Reader:seek(history, ids)
  local kind = 0
  for length in pairs(self.switches) do
    kind = kind + (#ids > length and 1 or 0)
  end
  if kind ~= history.kind then self.pages:cut(history, 0) end
  history.kind = kind
  self.pages:share(history, ids)
end

---Makes room for more of a sequence's tokens.
---@param history neap.History
---@param count integer
---@return boolean has_room
function Reader:reserve(history, count)
  local pages = self.pages
  if pages:needed(history, count) > pages.free then
    if not self.owners then return false end
    self:make_free(function() return pages:needed(history, count) end)
  end
  local from, to = pages:reserve(history, count)
  if from and to then self.cache:copy(from, to) end
  return true
end

---@param history neap.History with room
---@param ids integer[] all of the sequence's
---@param count integer of them to read
---@return Tensor logits [1, V]
function Reader:fill(history, ids, count)
  local logits = core.keep(core.mark(), self.cache:fill(history, ids, count))
  self.pages:commit(history, ids, count)
  return logits
end

---@param rows { history: neap.History }[]
---@return neap.History[]
local function histories_of(rows)
  local histories = {}
  for i, row in ipairs(rows) do
    histories[i] = row.history
  end
  return histories
end

---Reads the last token of each.
---@param rows { history: neap.History, ids: integer[] }[] with room
---@param ahead Tensor? from `run_ahead`, when some of them last drew
---@return Tensor logits [B, V]
function Reader:advance(rows, ahead)
  local last, places = {}, {}
  for i, row in ipairs(rows) do
    last[i], places[i], ahead = row.ids[#row.ids], row.history.ahead, row.history.ahead and ahead
  end
  local logits = ahead or self.cache:advance(histories_of(rows), last)
  if ahead and #ahead > #rows then logits = ahead:index_select(1, self.cache:integers(places)) end
  for _, row in ipairs(rows) do
    self.pages:commit(row.history, row.ids, 1)
  end
  return logits
end

---Reads the tokens that have just been drawn, before the host knows them, if pages are free for them.
---They count for nothing until `advance` is given the result.
---@param rows { history: neap.History }[]
---@param ids Tensor [B, 1]
---@return Tensor? logits [B, V], pinned
function Reader:run_ahead(rows, ids)
  local histories, needed = histories_of(rows), 0
  for _, history in ipairs(histories) do
    needed = needed + self.pages:needed(history, 1)
  end
  if needed > self.pages.free then return nil end
  for _, history in ipairs(histories) do
    self:reserve(history, 1)
  end
  local logits = core.pin(self.cache:advance(histories, ids))
  for row, history in ipairs(histories) do
    history.ahead = row
  end
  return logits
end

---With no cache.
---@param ids integer[]
---@return Tensor logits [1, V]
function Reader:forward(ids)
  local all = neap.tensor({ ids }, { dtype = "int64", device = parts.device(self.model) })
  return core.keep(core.mark(), probe.last_logits(self.model, all))
end

---Allocates the cache and records the step of one row, which would otherwise hold up a reply.
function Reader:prepare()
  self:run({ 1 }, function()
    local pages = self.pages
    if not self.cache or next(self.cache.steps) or pages.free == 0 then return end
    local history = pages:open()
    self:reserve(history, 1)
    if not self.cache.slots[1] then self.cache:fill(history, { 1 }, 1) end
    self.cache:advance({ history }, { 1 })
    pages:close(history)
  end)
end

return Reader
