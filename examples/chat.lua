-- Turns a user's text into a prompt: one turn of a conversation for a model that was tuned to
-- chat, and the text itself for any other.
local neap = require "neap"

-- Each is what comes before the user's text, what comes after it, and the token that ends a turn.
local FORMATS = {
  { "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>" },
  {
    "<|start_header_id|>user<|end_header_id|>\n\n",
    "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|eot_id|>",
  },
}

local chat = {}

---A model is taken to chat if it stops at the end of a turn.
---@param model Module
---@param tok BPE
---@return string[]? format
---@return integer? id that ends a reply
function chat.format(model, tok)
  local stop = model.config.stop or {}
  for _, id in ipairs(stop) do
    for _, format in ipairs(FORMATS) do
      if tok:id(format[3]) == id then return format, id end
    end
  end
  return nil, stop[1]
end

---@param tok BPE
---@param text string
---@param format string[]?
---@return Tensor
function chat.prompt(tok, text, format)
  if not format then return tok:encode(text, { add_special_tokens = true }) end
  return neap.cat {
    tok:encode(format[1], { add_special_tokens = true }),
    tok:encode(text, { split_special_tokens = true }),
    tok:encode(format[2]),
  }
end

return chat
