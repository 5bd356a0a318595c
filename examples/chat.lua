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
  local options = { add_generation_prompt = true, chat_template = chat.template(tok, format) }
  return (tok:chat({ { role = "user", content = text } }, options))
end

return chat
