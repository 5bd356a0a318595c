-- model:session(): one sequence whose cache lasts between calls. A model's sessions share one paged
-- cache and its recordings, for as long as any of them lives.
local Engine = require "neap.models.engine"
local Pages = require "neap.models.pages"
local Reader = require "neap.models.reader"
local Sequence = require "neap.models.sequence"
local check = require "neap.base.check"
local core = require "neap.core"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local prompting = require "neap.models.prompting"

local FIRST_CAPACITY, SLICE, WHOLE_SLICE = 512, 32, 512
local INT64 = { dtype = "int64" }

local read_settings = check.options("session", { reserve = { "size" }, cache = { "boolean" } })
local read_options = Sequence.reader("session", {
  on_token = { "callable" },
  on_text = { "callable" },
  details = { "boolean" },
})

---For each value of the option `cache`.
---@type table<string, table<Module, neap.TokenReader>>
local readers = {}

---@class neap.Conversation
---@field read integer tokens of the last prompt that went through the model
---@field package engine neap.Engine
---@field package history neap.History
---@field package held integer[] the last prompt and its reply
---@field package request neap.EngineRequest? the last
local Session = { __name = "session" }
Session.__index = Session

---@param reader neap.TokenReader
---@param from neap.Conversation?
---@return neap.Conversation
local function open(reader, from)
  local self = { engine = Engine.over(reader, 1, SLICE), read = 0 }
  self.history = reader.pages:open(from and from.history)
  self.held = from and table.move(from.held, 1, #from.held, 1, {}) or {}
  reader.owners[self.history] = self
  return setmetatable(self, Session)
end

---@param self any
---@return neap.TokenReader
local function reader_of(self)
  if getmetatable(self) ~= Session then
    check.fail("session", "call its methods with a colon, as in session:step()")
  end
  return self.engine.reader
end

---Ends the reply that is under way, if one is. The session keeps its tokens so far.
function Session:stop()
  reader_of(self)
  if self.request then self.request:close() end
end

---@param sequence neap.Sequence
local function tell_text(sequence)
  local on_text = sequence.options.on_text
  local text = on_text and sequence:take_text() or ""
  if text ~= "" then on_text(text) end
end

---Begins a reply, and leaves all the work to `step`.
---@param prompt Tensor|integer[] the whole conversation
---@param given table? as for `generate`
function Session:start(prompt, given)
  local reader = reader_of(self)
  local model, cached = reader.model, self.history.ids
  local options, ids =
    read_options(model, given), prompting.read("session", model, prompt):totable()
  local is_asked, on_token = given ~= nil and given.max_tokens ~= nil, options.on_token
  local count = prompting.budget("session", parts.context(model), #ids, options, is_asked)
  local sequence, same = Sequence.new(options, ids, count), 0
  options.on_token = on_token and function(id) return on_token(id) end
  function options.on_finish() tell_text(sequence) end
  self:stop()
  while same < #ids - 1 and cached[same + 1] == ids[same + 1] do
    same = same + 1
  end
  reader.pages:cut(self.history, same)
  self.held, self.read, self.request = ids, 0, self.engine:enqueue(ids, sequence, self.history)
end

---Reads a slice of the prompt, and draws one token if none of it is left.
---@param tokens integer? the most of the prompt
---@return boolean is_open whether the reply needs more steps
function Session:step(tokens)
  reader_of(self)
  local request = self.request
  if tokens ~= nil then check.argument("session", "the slice", "size", tokens) end
  if not request or request.finish_reason then return false end
  self.engine:step(tokens)
  if request.raised then error(request.raised, 0) end
  if request.sequence.failure then check.fail("session", "%s", request.sequence.failure) end
  self.read = self.request.read
  tell_text(request.sequence)
  return not self.request.finish_reason
end

---@param request neap.EngineRequest
---@return Tensor ids
---@return table details
local function results(request)
  return neap.tensor(request.sequence.ids, INT64), request.sequence:details()
end

---The last reply, as far as it has come.
---@return Tensor ids
---@return table details see `generate`
function Session:reply()
  reader_of(self)
  return results(self.request or check.fail("session", "it has no reply yet; call start"))
end

---@param prompt Tensor|integer[] the whole conversation
---@param given table? as for `generate`
---@return Tensor ids that follow, on the CPU
---@return table? details
function Session:generate(prompt, given)
  Session.start(self, prompt, given)
  local request = self.request --[[@as neap.EngineRequest]]
  while not request.finish_reason do
    self:step(WHOLE_SLICE)
  end
  local options = request.sequence.options
  if options.details or options.log_probs then return results(request) end
  return (results(request))
end

---@return Tensor ids of the last prompt and its reply
function Session:ids()
  reader_of(self)
  return neap.tensor(self.held, INT64)
end

---Keeps only the first tokens, and gives back the pages of the rest.
---@param length integer
function Session:rewind(length)
  local pages = reader_of(self).pages
  if check.argument("session", "the length", "count", length) > #self.held then
    check.fail("session", "it cannot rewind to %.14g tokens, as it has %d", length, #self.held)
  end
  self:stop()
  self.held = table.move(self.held, 1, length, 1, {})
  pages:cut(self.history, length)
end

---@return neap.Conversation twin which starts with the same tokens, and shares their pages
function Session:fork() return open(reader_of(self), self) end

for name, method in pairs(Session) do
  if type(method) == "function" then core.name_function(method, name) end
end

---@param model Module
---@param given { reserve: integer?, cache: boolean? }?
---@param ... nil
---@return neap.Conversation
local function session(model, given, ...)
  if not module.is_module(model) then
    check.fail("session", "call it with a colon, as in model:session()")
  elseif select(1, ...) ~= nil then
    check.fail("session", "argument 2 is one too many")
  end
  local settings = read_settings(given)
  local kind, context = tostring(settings.cache), parts.context(model)
  readers[kind] = readers[kind] or setmetatable({}, { __mode = "kv" })
  local reserve = math.min(settings.reserve or 0, context or (2 ^ 24))
  local first = settings.reserve and reserve or math.min(FIRST_CAPACITY, context or math.huge)
  local reader = readers[kind][model] or Reader.new(model, first, settings.cache, true)
  readers[kind][model] = reader
  reader:grow(reader.pages.count - reader.pages.free + Pages.enough_for(reserve))
  reader:prepare()
  return open(reader)
end
core.name_function(session, "session")

return session
