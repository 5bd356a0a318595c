-- Turns texts and conversations into sequences: lists of ids, in which those to learn are negated.
local turns = require "neap.tokenizer.turns"

local AS_TEXT = { split_special_tokens = true }
local SAMPLE = { { role = "user", content = "a" }, { role = "assistant", content = "b" } }

---@class neap.Speech
---@field model Module
---@field tok BPE
---@field format string as in `train.finetune`
---@field opening integer[] what the tokenizer puts before a text
---@field closing integer[]
---@field ending integer? id after a text, or a plain reply
---@field is_plain boolean? nil until the template is settled
local Speech = {}
Speech.__index = Speech

---@param model Module
---@param tok BPE
---@param format string
---@return neap.Speech
function Speech.new(model, tok, format)
  local self = setmetatable({ model = model, tok = tok, format = format }, Speech)
  self.opening, self.closing = turns.frame(tok)
  self.ending = select(2, turns.format(model, tok))
  return self
end

---@param sequence integer[]
---@param ids integer[]
---@param sign integer
local function append(sequence, ids, sign)
  for _, id in ipairs(ids) do
    sequence[#sequence + 1] = sign * id
  end
end

---A base model may have a template whose replies end in a token at which it does not stop.
function Speech:stop_after_replies()
  local ok, sequence = pcall(self.conversation, self, SAMPLE, 1) -- a template may demand more
  local stop = { unpack(turns.stops(self.model)) }
  for i = ok and #sequence or 0, 1, -1 do
    local id = -sequence[i]
    if id > 0 and self.tok:decode(id, { skip_special_tokens = true }) == "" then
      for _, known in ipairs(stop) do
        if known == id then return end
      end
      stop[#stop + 1], self.model.config.stop = id, stop
      return
    end
  end
end

---Chooses the template, which is saved with the model, if that has not been done.
---@param has_roles boolean whether the data is messages, and not strings
function Speech:settle(has_roles)
  if self.is_plain ~= nil then return end
  local tok, is_auto = self.tok, self.format == "auto"
  local format = self.format ~= "plain" and turns.format(self.model, tok) or nil
  tok.chat_template = is_auto and tok.chat_template
    or turns.template(tok, format, self.ending, has_roles and self.format ~= "plain")
  self.is_plain = tok.chat_template == turns.template(tok, nil, self.ending)
  self:stop_after_replies()
end

---With nothing between a prompt and its reply, each is encoded alone, as it is when generating.
---@param messages table[]
---@return integer[]
function Speech:plain(messages)
  local sequence = { unpack(self.opening) }
  for _, message in ipairs(messages) do
    local is_reply = message.role == "assistant"
    append(sequence, self.tok:encode(message.content, AS_TEXT):totable(), is_reply and -1 or 1)
    append(sequence, is_reply and { self.ending } or self.closing, is_reply and -1 or 1)
  end
  return sequence
end

---@param messages table[]
---@param count integer how many replies are learnt, from the last back
---@param tools table[]?
---@return integer[]
function Speech:conversation(messages, count, tools)
  local sequence
  if self.is_plain then
    sequence = self:plain(messages)
  elseif count == 0 then
    return self.tok:chat(messages, { tools = tools, add_generation_prompt = true }):totable()
  else
    local ids, is_reply = self.tok:chat(messages, { tools = tools, replies = true })
    sequence = assert(is_reply):where(ids:neg(), ids):totable()
  end
  for i = #sequence, 1, -1 do
    local is_first = sequence[i] < 0 and (sequence[i - 1] or 1) > 0
    if count == 0 then sequence[i] = math.abs(sequence[i]) end
    if count > 0 and is_first then count = count - 1 end
  end
  return sequence
end

---Calls `visit` with each window of a text. Every token but the first is learnt once.
---@param text string
---@param width integer the most inputs in a window
---@param visit fun(sequence: integer[])
function Speech:text(text, width, visit)
  local ids = self.tok:encode(text)
  local window = #ids > 0 and ids:item(1) ~= self.opening[1] and { unpack(self.opening) } or {}
  local function add(id)
    window[#window + 1] = window[1] and -id or id
    if #window > width then
      visit(window)
      window = { id }
    end
  end
  for first = 1, #ids, width do
    for _, id in ipairs(ids:narrow(1, first, math.min(width, #ids - first + 1)):totable()) do
      add(id)
    end
  end
  if #ids > 0 and self.ending and ids:item(-1) ~= self.ending then add(self.ending) end
  if #window > 1 then visit(window) end
end

return Speech
