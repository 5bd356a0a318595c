-- Chat templates for models that come with none.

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

local LABELLED = [[
{{- $opening }}
{%- for message in messages %}
  {{- message.role + ":\n" + message.content + ($ending if message.role == "assistant" else "") }}
  {%- if not loop.last or add_generation_prompt %}{{ "\n\n" }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ "assistant:\n" }}{% endif %}
]]

local turns = {}

---@param model Module
---@return integer[] ids at which it stops
function turns.stops(model)
  local stop = model.config.stop
  return type(stop) == "table" and stop or { stop }
end

---A model is taken to chat if it stops at the end of a turn.
---@param model Module
---@param tok BPE
---@return string[]? format
---@return integer? id that ends a reply
function turns.format(model, tok)
  local stop = turns.stops(model)
  for _, id in ipairs(stop) do
    for _, format in ipairs(FORMATS) do
      if tok:id(format[3]) == id then return format, id end
    end
  end
  return nil, stop[1]
end

---The tokens that a tokenizer puts round a text, such as Llama 3's first.
---@param tok BPE
---@return integer[] opening
---@return integer[] closing
function turns.frame(tok)
  local framed, bare = tok:encode("a", { add_special_tokens = true }):totable(), tok:encode "a"
  local count = 0
  while count < #framed - #bare and framed[count + 1] ~= bare:item(1) do
    count = count + 1
  end
  return { unpack(framed, 1, count) }, { unpack(framed, count + #bare + 1) }
end

---@param text string
---@return string literal in Jinja
local function quote(text)
  return '"' .. text:gsub('[%c"\\]', function(c) return ("\\x%02x"):format(c:byte()) end) .. '"'
end

---A chat template that adds nothing to the messages, such as a system message. With no format, it
---writes one after another.
---@param tok BPE
---@param format string[]?
---@param ending integer? id that ends a reply
---@param is_labelled boolean? whether it then writes each one's role too
---@return string
function turns.template(tok, format, ending, is_labelled)
  local opening, closing = turns.frame(tok)
  local parts = {
    opening = quote(tok:decode(opening)),
    closing = quote(tok:decode(closing)),
    ending = quote(ending and tok:decode(ending) or ""),
  }
  if format then
    local head, neck = format[1]:match "^(.*)user(.*)$"
    parts.head, parts.neck = quote(head), quote(neck)
    parts.ending, parts.gap = quote(format[3]), quote(format[2]:sub(#format[3] + 1):match "^%s*")
  end
  return ((format and TURNS or is_labelled and LABELLED or PLAIN):gsub("%$(%a+)", parts))
end

---Whether a model was tuned to chat. One that was, and has no template, is given one. Many base
---models come with a template too, but do not stop where it ends a reply.
---@param model Module
---@param tok BPE
---@return boolean
function turns.chats(model, tok)
  local format, ending = turns.format(model, tok)
  if format then tok.chat_template = tok.chat_template or turns.template(tok, format, ending) end
  if format or not (tok.chat_template and ending) then return format ~= nil end
  local talk = { { role = "user", content = "a" }, { role = "assistant", content = "b" } }
  local ids, is_reply = tok:chat(talk, { replies = true })
  for _, id in ipairs(turns.stops(model)) do
    if ids:eq(id):logical_and(is_reply):any():item() then return true end
  end
  return false
end

return turns
