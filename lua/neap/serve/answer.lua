-- One completion under way: it follows its choices in the engine, and writes them to its client.
local json = require "neap.io.json"
local problem = require "neap.serve.problem"
local shapes = require "neap.serve.shapes"

local STREAM_HEADERS = {
  ["Content-Type"] = "text/event-stream; charset=utf-8",
  ["Cache-Control"] = "no-cache",
  ["X-Accel-Buffering"] = "no", -- for nginx in front
}

---@class neap.OpenChoice: neap.Choice
---@field request neap.EngineRequest? the engine's, until the choice has been written to its end
---@field written integer? tokens so far
---@field offset integer? see `neap.Piece`

---@class neap.Answer
---@field exchange neap.Exchange
---@field given table<string, any>
---@field served neap.Served
---@field shape table
---@field has_usage boolean? whether a stream ends with it
---@field id string
---@field created integer
---@field choices neap.OpenChoice[]
---@field whole table[] the choices that have ended, unless they are streamed
---@field counts { prompt: integer, cached: integer, drawn: integer } of those that have ended
local Answer = {}
Answer.__index = Answer

local made = 0

---@param exchange neap.Exchange
---@param status integer
---@param body string JSON
---@param headers table?
function Answer.send(exchange, status, body, headers)
  headers = headers or {}
  headers["Content-Type"], headers["X-Content-Type-Options"] = "application/json", "nosniff"
  exchange:respond(status, headers, body)
end

---@param exchange neap.Exchange
---@param given table<string, any> see `fields.read`
---@param choices neap.Choice[]
---@param served neap.Served
---@return neap.Answer
function Answer.new(exchange, given, choices, served)
  local shape = given.messages and shapes.chat or shapes.text
  made = made + 1
  return setmetatable({
    exchange = exchange,
    given = given,
    served = served,
    shape = shape,
    id = ("%s%x%012x%x"):format(shape.prefix, os.time(), exchange.started * 1e6, made),
    created = os.time(),
    choices = choices,
    has_usage = (given.stream_options or {}).include_usage,
    whole = {},
    counts = { prompt = 0, cached = 0, drawn = 0 },
  }, Answer)
end

---Frees whatever it holds in the engine.
function Answer:cancel()
  for _, choice in ipairs(self.choices) do
    if choice.request then choice.request:cancel() end
    choice.request = nil
  end
end

---@return table
function Answer:usage()
  local counts = self.counts
  return {
    prompt_tokens = counts.prompt,
    completion_tokens = counts.drawn,
    total_tokens = counts.prompt + counts.drawn,
    prompt_tokens_details = { cached_tokens = counts.cached },
  }
end

---@param choices table[]
---@param usage table?
---@return string
function Answer:encode(choices, usage)
  return json.encode {
    id = self.id,
    object = self.given.stream and self.shape.chunk or self.shape.whole,
    created = self.created,
    model = self.served.name,
    choices = json.list(choices),
    usage = usage,
  }
end

---@param choice neap.OpenChoice
---@return neap.Piece? piece that is new, if it has text or ends the choice
function Answer:take_piece(choice)
  local request, is_first = assert(choice.request), choice.written == nil
  local sequence = request.sequence
  local piece = { text = sequence:take_text() }
  if piece.text == "" and not request.finish_reason then return nil end
  if is_first and self.given.echo then piece.text = choice.text .. piece.text end
  if choice.options.log_probs then
    piece.log_probs, piece.offset = {}, choice.offset or shapes.characters(choice.text or "")
    for i = (choice.written or 0) + 1, #sequence.log_probs do
      table.insert(piece.log_probs, sequence.log_probs[i])
    end
  end
  choice.written = #sequence.ids
  return piece
end

---Counts the tokens of a choice that has ended. A prompt counts once, however many choices it has.
---@param index integer
---@param request neap.EngineRequest
function Answer:count(index, request)
  local counts = self.counts
  counts.drawn = counts.drawn + request.sequence.drawn
  if (index - 1) % (self.given.n or 1) == 0 then
    counts.prompt = counts.prompt + request.prompt_tokens
    counts.cached = counts.cached + request.reused
  end
end

---@param data string
function Answer:write_event(data) self.exchange:write("data: " .. data .. "\n\n") end

---@param written table a piece of a choice
function Answer:write_chunk(written)
  self:write_event(self:encode({ written }, self.has_usage and json.null or nil))
end

---@param engine neap.Engine
function Answer:start(engine)
  for _, choice in ipairs(self.choices) do
    local param = choice.options.schema and "response_format" or nil
    choice.request = problem.blaming(param, engine.add, engine, choice.prompt, choice.options)
  end
  if not self.given.stream then return end
  self.exchange:respond(200, STREAM_HEADERS)
  for index = 1, self.shape.edge and #self.choices or 0 do
    self:write_chunk(self.shape.edge(index - 1))
  end
end

---Writes what a choice has that is new, or keeps it for the whole answer.
---@param index integer
function Answer:follow(index)
  local choice, is_streamed = self.choices[index], self.given.stream
  local request, edge = assert(choice.request), is_streamed and self.shape.edge
  local reason = request.finish_reason
  if reason == "error" then error(request.sequence.failure, 0) end
  local piece = (reason or is_streamed) and self:take_piece(choice)
  if not piece then return end
  local written = self.shape.choice(self.served.tok, piece, is_streamed)
  written.index, written.finish_reason = index - 1, not edge and reason or json.null
  choice.offset = piece.offset
  if is_streamed then
    self:write_chunk(written)
  else
    self.whole[index] = written
  end
  if not reason then return end
  if edge then self:write_chunk(edge(index - 1, reason)) end
  self:count(index, request)
  choice.request = nil
end

---Writes what the engine's last step made.
---@return boolean is_done
function Answer:advance()
  local is_done = true
  for index, choice in ipairs(self.choices) do
    if choice.request then self:follow(index) end
    is_done = is_done and not choice.request
  end
  if is_done and self.given.stream then
    if self.has_usage then self:write_event(self:encode({}, self:usage())) end
    self:write_event "[DONE]"
    self.exchange:finish()
  elseif is_done then
    Answer.send(self.exchange, 200, self:encode(self.whole, self:usage()))
  end
  return is_done
end

return Answer
