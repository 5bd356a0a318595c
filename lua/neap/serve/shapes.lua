-- A choice of an answer, or a piece of one, in the shapes of OpenAI's two kinds of completion.
local json = require "neap.io.json"
local utf8 = require "neap.base.utf8"

local LEAST_LOG_PROB = -9999 -- JSON has no infinity

---@class neap.Piece
---@field text string
---@field log_probs table[]? of its tokens, as a Sequence has them
---@field offset integer characters of the prompt and the reply before its first token

---@param entry { log_prob: number }
---@return number
local function log_prob_of(entry) return math.max(entry.log_prob, LEAST_LOG_PROB) end

---@param byte string
---@return string
local function escape(byte) return ("\\x%02x"):format(byte:byte()) end

---@param tok BPE
---@param id integer
---@return string spelling which is text, even for part of a character
---@return string bytes
local function spell(tok, id)
  local bytes = tok:bytes(id) or ""
  return utf8.find_flaw(bytes) and "bytes:" .. bytes:gsub(".", escape) or bytes, bytes
end

local shapes = {
  text = { prefix = "cmpl-", whole = "text_completion", chunk = "text_completion" },
  chat = { prefix = "chatcmpl-", whole = "chat.completion", chunk = "chat.completion.chunk" },
}

---@param bytes string
---@return integer count of the characters that start in them
function shapes.characters(bytes) return select(2, bytes:gsub("[^\128-\191]", "")) end

---@param tok BPE
---@param piece neap.Piece whose offset it advances
---@return table
local function text_log_probs(tok, piece)
  local tokens, values, tops, offsets = json.list {}, json.list {}, json.list {}, json.list {}
  for i, entry in ipairs(piece.log_probs) do
    local token, bytes = spell(tok, entry.id)
    tokens[i], values[i], tops[i], offsets[i] = token, log_prob_of(entry), {}, piece.offset
    for _, other in ipairs(entry.top) do
      local key = spell(tok, other.id)
      tops[i][key] = tops[i][key] or log_prob_of(other)
    end
    tops[i][token], piece.offset = values[i], piece.offset + shapes.characters(bytes)
  end
  return { tokens = tokens, token_logprobs = values, top_logprobs = tops, text_offset = offsets }
end

---@param tok BPE
---@param piece neap.Piece
---@return table
function shapes.text.choice(tok, piece)
  return {
    text = piece.text,
    logprobs = piece.log_probs and text_log_probs(tok, piece) or json.null,
  }
end

---@param tok BPE
---@param entries table[]
---@return table[]
local function chat_log_probs(tok, entries)
  local written = json.list {}
  for i, entry in ipairs(entries) do
    local token, bytes = spell(tok, entry.id)
    written[i] = {
      token = token,
      bytes = json.list { bytes:byte(1, -1) },
      logprob = log_prob_of(entry),
      top_logprobs = entry.top and chat_log_probs(tok, entry.top),
    }
  end
  return written
end

---@param tok BPE
---@param piece neap.Piece
---@param is_streamed boolean
---@return table
function shapes.chat.choice(tok, piece, is_streamed)
  local message = { content = piece.text }
  if not is_streamed then
    message.role, message.refusal = "assistant", json.null
  end
  return {
    [is_streamed and "delta" or "message"] = message,
    logprobs = piece.log_probs
        and { content = chat_log_probs(tok, piece.log_probs), refusal = json.null }
      or json.null,
  }
end

---A chat's stream gives the role and the finish reason in chunks of their own. OpenAI's client
---would count the logprobs of a first chunk twice.
---@param index integer from 0
---@param reason string? for the last chunk; without it, this is the first
---@return table
function shapes.chat.edge(index, reason)
  return {
    index = index,
    delta = reason and {} or { role = "assistant", content = "" },
    logprobs = json.null,
    finish_reason = reason or json.null,
  }
end

return shapes
