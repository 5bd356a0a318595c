-- Turns a user's text into a prompt: one turn of a conversation for a model that was tuned to
-- chat, and the text itself for any other. `tok:chat` alone follows a model's own template.
require "neap"
local turns = require "neap.tokenizer.turns"

local chat = { format = turns.format, template = turns.template }

---@param tok BPE
---@param text string
---@param format string[]?
---@return Tensor
function chat.prompt(tok, text, format)
  if not format then return tok:encode(text, { add_special_tokens = true }) end
  local own = tok.chat_template
  tok.chat_template = chat.template(tok, format)
  local messages = { { role = "user", content = text } }
  local ok, ids = pcall(tok.chat, tok, messages, { add_generation_prompt = true })
  tok.chat_template = own
  return ok and ids or error(ids, 0)
end

return chat
