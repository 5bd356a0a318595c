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

local TURNS = [[
{{- $opening }}
{%- for message in messages %}
  {{- $head + message.role + $neck + message.content + $ending }}
  {%- if not loop.last or add_generation_prompt %}{{ $gap }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ $head + "assistant" + $neck }}{% endif %}
]]

local PLAIN = [[
{{- $opening }}
{%- for message in messages %}
  {{- message.content + ($ending if message.role == "assistant" else $closing) }}
{%- endfor %}
]]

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

---The text of the tokens that a tokenizer puts round a text, such as Llama 3's first.
---@param tok BPE
---@return string opening
---@return string closing
local function frame(tok)
  local framed, bare = tok:encode("a", { add_special_tokens = true }):totable(), tok:encode "a"
  local count = 0
  while count < #framed - #bare and framed[count + 1] ~= bare:item(1) do
    count = count + 1
  end
  return tok:decode { unpack(framed, 1, count) }, tok:decode { unpack(framed, count + #bare + 1) }
end

local AS_TEXT, AS_MARKUP = { split_special_tokens = true }, { split_special_tokens = false }

---@param tok BPE
---@param text string
---@param format string[]?
---@return Tensor
function chat.prompt(tok, text, format)
  if not format then return tok:encode(text, { add_special_tokens = true }) end
  local before, after = frame(tok) .. format[1], format[2]
  -- A template's result is encoded whole, so that a token may span the start of the user's text.
  local plain, marked = tok:encode(text, AS_TEXT), tok:encode(text, AS_MARKUP)
  if #plain == #marked and plain:eq(marked):all():item() then
    return tok:encode(before .. text .. after)
  end
  -- The text spells a special token, which must not act as markup.
  return neap.cat { tok:encode(before, AS_MARKUP), plain, tok:encode(after, AS_MARKUP) }
end

---@param text string
---@return string literal in Jinja
local function quote(text)
  return '"' .. text:gsub('[%c"\\]', function(c) return ("\\x%02x"):format(c:byte()) end) .. '"'
end

---A chat template for Transformers that writes a prompt as `chat.prompt` does, and a reply as
---finetune.lua does. A model's own may add more, such as a system message.
---@param tok BPE
---@param format string[]?
---@param ending integer? id that ends a reply
---@return string
function chat.template(tok, format, ending)
  local opening, closing = frame(tok)
  local parts = {
    opening = quote(opening),
    closing = quote(closing),
    ending = quote(ending and tok:decode(ending) or ""),
  }
  if format then
    local head, neck = format[1]:match "^(.*)user(.*)$"
    parts.head, parts.neck = quote(head), quote(neck)
    parts.ending, parts.gap = quote(format[3]), quote(format[2]:sub(#format[3] + 1):match "^%s*")
  end
  return ((format and TURNS or PLAIN):gsub("%$(%a+)", parts))
end

return chat
