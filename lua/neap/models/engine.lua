-- Continuous batching: many requests share a paged cache, and each step reads a chunk of their prompts
-- and draws a token for every one that has none left. Requests start in the order that they came.
-- A GPU starts on the next step before the host has the tokens, so that it never waits for Lua.
local Pages = require "neap.models.pages"
local Reader = require "neap.models.reader"
local Sequence = require "neap.models.sequence"
local check = require "neap.base.check"
local parts = require "neap.models.parts"
local prompting = require "neap.models.prompting"
local sampler = require "neap.models.sampler"

local LEAST_CHARGED = 16 -- tokens of a chunk, for each call of the model, which reads all its weights

local read_settings = check.options("engine", {
  capacity = { "size", 8192 },
  rows = { "size", 64 },
  chunk = { "size", 128 },
  cache = { "boolean" },
})

local read_options = Sequence.reader("generate", {
  on_token = { "callable" },
  on_finish = { "callable" },
})

---@class neap.EngineRequest
---@field engine neap.Engine
---@field sequence neap.Sequence
---@field ids integer[] the prompt, and the reply so far
---@field history neap.History? while it runs
---@field is_lent boolean? the history is the caller's, and outlasts the request
---@field prompt_tokens integer
---@field read integer how many of them went through the model
---@field reused integer how many were in the cache
---@field told integer tokens that `on_token` has had
---@field raised any the model's error, if that ended it
---@field has_started boolean?
---@field finish_reason string?
local Request = {}
Request.__index = Request

---@class neap.Engine
---@field reader neap.TokenReader
---@field rows integer
---@field chunk integer
---@field context integer? the most tokens of a request
---@field running neap.EngineRequest[] the oldest first
---@field waiting neap.EngineRequest[]
---@field ahead Tensor? see `Reader:run_ahead`
local Engine = {}
Engine.__index = Engine

---@param reader neap.TokenReader
---@param rows integer
---@param chunk integer
---@return neap.Engine
function Engine.over(reader, rows, chunk)
  local self = { reader = reader, rows = rows, chunk = chunk, running = {}, waiting = {} }
  return setmetatable(self, Engine)
end

---@param model Module
---@param given { capacity: integer?, rows: integer?, chunk: integer?, cache: boolean? }?
---@return neap.Engine
function Engine.new(model, given)
  local settings = read_settings(given)
  local reader = Reader.new(model, settings.capacity, settings.cache)
  reader:prepare()
  local self = Engine.over(reader, settings.rows, settings.chunk)
  self.context = math.min(parts.context(model) or math.huge, settings.capacity)
  return self
end

---@param ids integer[] which become the request's
---@param sequence neap.Sequence
---@param history neap.History? of the caller's, which holds some of the ids and not the last
---@return neap.EngineRequest
function Engine:enqueue(ids, sequence, history)
  local request = { engine = self, sequence = sequence, ids = ids, prompt_tokens = #ids }
  request.read, request.reused, request.told = 0, 0, 0
  request.history, request.is_lent = history, history ~= nil
  table.insert(history and self.running or self.waiting, setmetatable(request, Request))
  return request
end

---@param prompt Tensor|integer[]
---@param given table? the options of a `Sequence`, `on_token(id, request)` and `on_finish(request)`
---@return neap.EngineRequest
function Engine:add(prompt, given)
  local model = self.reader.model
  local options, ids = read_options(model, given), prompting.read("generate", model, prompt)
  options.max_tokens = options.max_tokens or not options.max_length and self.context or nil
  local is_asked = given ~= nil and given.max_tokens ~= nil
  local count = prompting.budget("generate", self.context, #ids, options, is_asked)
  return self:enqueue(ids:totable(), Sequence.new(options, ids, count))
end

---@param list any[]
---@param value any
local function remove(list, value)
  for i = 1, #list do
    if list[i] == value then return table.remove(list, i) end
  end
end

function Request:give_back()
  if self.history and not self.is_lent then self.engine.reader.pages:close(self.history) end
  self.history = nil
end

---@param reason string?
function Request:close(reason)
  if self.finish_reason then return end
  self.sequence:finish()
  self.finish_reason = reason or self.sequence.finish_reason
  remove(self.history and self.engine.running or self.engine.waiting, self)
  self:give_back()
  if not self.engine.running[1] then self.engine.ahead = nil end
  local on_finish = self.sequence.options.on_finish
  if on_finish then on_finish(self) end
end

function Request:cancel() self:close "cancelled" end

---@return integer tokens that the model has yet to read
function Request:unread() return #self.ids - #self.history.ids end

---A lent history takes in its prompt even if no reply is wanted.
---@return boolean
function Request:is_over()
  local sequence = self.sequence
  local reads_on = self.is_lent and sequence.count == 0 and not sequence.failure
  return sequence.finish_reason ~= nil
    and not (reads_on and self.engine.reader.cache and self:unread() > 0)
end

---Runs the callbacks that are due. The engine is sound at each, which may raise, yield or call it.
function Engine:report()
  for _, request in ipairs(table.move(self.running, 1, #self.running, 1, {})) do
    local sequence, on_token = request.sequence, request.sequence.options.on_token
    if request.told < #sequence.ids and not request.finish_reason then
      request.told = #sequence.ids
      if on_token and on_token(sequence.ids[request.told], request) == false then
        sequence:finish()
      end
    end
    if not request.finish_reason and request:is_over() then request:close() end
  end
end

---Starts requests while the free pages will do for the prompts of all that run.
function Engine:admit()
  local pages, owed = self.reader.pages, 0
  for _, request in ipairs(self.running) do
    owed = owed + pages:needed(request.history, request:unread() + 1)
  end
  while self.waiting[1] and #self.running < self.rows do
    local request = self.waiting[1]
    request.history = pages:open()
    self.reader:seek(request.history, request.ids)
    owed = owed + pages:needed(request.history, request:unread() + 1)
    if self.running[1] and owed > pages.free then return request:give_back() end
    table.insert(self.running, table.remove(self.waiting, 1))
  end
end

---Finds pages for more of a request's tokens, by sending the youngest requests back to wait.
---@param request neap.EngineRequest
---@param count integer
---@return boolean still_runs
function Engine:reserve(request, count)
  while request.history and not self.reader:reserve(request.history, count) do
    local youngest = table.remove(self.running)
    youngest:give_back()
    table.insert(self.waiting, 1, youngest)
  end
  return request.history ~= nil
end

---@param requests neap.EngineRequest[]
---@param logits Tensor a row for each
---@param meanwhile fun(ids: Tensor)? to call if the next step should have them all
local function draw(requests, logits, meanwhile)
  local sequences = {}
  for i, request in ipairs(requests) do
    sequences[i] = request.sequence
  end
  sampler.draw(sequences, logits, meanwhile and sampler.will_go_on(sequences) and meanwhile or nil)
  for i, request in ipairs(requests) do
    local reply = sequences[i].ids
    request.ids[#request.ids + 1] = reply[#request.ids + 1 - request.prompt_tokens]
  end
end

---@param first integer of the tokens that the model reads
---@param count integer
function Request:count_read(first, count)
  self.read = self.read + math.max(math.min(count, self.prompt_tokens + 1 - first), 0)
  self.reused = math.max(math.min(first + count - 1, self.prompt_tokens) - self.read, 0)
end

---@param batch neap.EngineRequest[] with one token to read
function Engine:advance(batch)
  local reader, used = self.reader, self.ahead
  local function go_on(ids) self.ahead = reader:run_ahead(batch, ids) end
  local may_go_on = reader.cache.can.has_streams and #batch == #self.running
  self.ahead = nil
  draw(batch, reader:advance(batch, used), may_go_on and go_on or nil)
  if used then used:free() end
end

---Pages go to the oldest first, so a request that has got its own is never sent back in that step.
---@param budget integer tokens of prompts
function Engine:work(budget)
  local reader, batch = self.reader, {}
  for _, request in ipairs(self.running) do
    local history, ids = assert(request.history), request.ids
    reader:seek(history, ids)
    local first, unread = #history.ids + 1, request:unread()
    local count = request:is_over() and 0 or unread == 1 and 1 or math.min(unread, budget)
    if not reader.cache and count > 0 then
      request:count_read(1, #ids)
      draw({ request }, reader:forward(ids))
    elseif count > 0 and self:reserve(request, count) then
      request:count_read(first, count)
      if unread == 1 then
        batch[#batch + 1] = request
      else
        local logits = reader:fill(history, ids, count)
        if count == unread then draw({ request }, logits) end
        budget = budget - math.max(count, LEAST_CHARGED)
      end
    end
  end
  if batch[1] then self:advance(batch) end
end

---@param chunk integer? the most tokens of prompts to read, in place of the engine's
---@return boolean is_busy whether any request is still open
function Engine:step(chunk)
  self:report()
  self:admit()
  if not self.running[1] then return false end
  local newest = nil
  for _, request in ipairs(self.running) do
    newest, request.has_started = not request.has_started and request.ids or newest, true
  end
  local ok, problem =
    pcall(self.reader.run, self.reader, newest, self.work, self, chunk or self.chunk)
  for _, request in ipairs(ok and {} or self.running) do
    request.raised = problem
    request.sequence:fail(tostring(problem))
  end
  self:report()
  return #self.running + #self.waiting > 0
end

---@return { running: integer, waiting: integer, pages: integer, free_pages: integer, capacity: integer }
function Engine:stats()
  local pages = self.reader.pages
  return {
    running = #self.running,
    waiting = #self.waiting,
    pages = pages.count,
    free_pages = pages.free,
    capacity = pages.count * Pages.SIZE,
  }
end

return Engine
