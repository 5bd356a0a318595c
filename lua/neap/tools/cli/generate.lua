-- neap generate
local file = require "neap.io.file"
local flags = require "neap.tools.cli.flags"
local hub = require "neap.io.hub"
local machine = require "neap.train.machine"
local neap = require "neap"
local tasks = require "neap.models.tasks"
local turns = require "neap.tokenizer.turns"
local writing = require "neap.tools.cli.writing"

local sampling_of, show = writing.sampling, writing.show

local USAGE = "--model NAME --prompt TEXT [--tokens N] [--temperature X] [--top-k N] [--top-p X] "
  .. "[--format auto|bare|plain] [--seed N] [--device NAME] [--dtype float32|bfloat16|float16]"

local HELP = [[
usage: neap generate --model NAME --prompt TEXT [FLAG]...

Continues the prompt, or answers it if the model chats or is a T5.

  --model NAME     a folder, a name on the hub, a GGUF file, or a checkpoint of neap train --text
  --tokens N       the most that are written (200, or as many as fit)
  --temperature X  0 takes the likeliest token (the model's own, or 0.8; for a T5, 0)
  --top-k N        draws from this many of the likeliest (the model's own, or 50)
  --top-p X        draws from the fewest whose chances add up to this
  --format NAME    bare leaves out the template's own system message, and plain all of it
  --seed N         by default, the time
  --device NAME    cpu, cuda or vulkan; by default a GPU if there is one
  --dtype NAME     float32, bfloat16 or float16]]

---@param given table the flags
---@param model Module
---@param tok BPE
---@return Tensor ids
---@return string lead that is shown before the new text
local function prompt_of(given, model, tok)
  local plain = tok:encode(given.prompt, { add_special_tokens = true })
  if tasks.of(model) == "t5" then return plain, "" end
  if given.format == "bare" and turns.format(model, tok) then tok.chat_template = nil end
  if given.format == "plain" or not turns.chats(model, tok) then return plain, given.prompt end
  local messages = { { role = "user", content = given.prompt } }
  local ids = tok:chat(messages, { add_generation_prompt = true })
  return ids, tok:decode(ids) == tok:decode(plain) and given.prompt or ""
end

---@param given table the flags
---@param device string
---@return fun(): Tensor write which shows the text, and gives its ids
local function folder_writer(given, device)
  local model, tok = writing.load(given, device, "text-generation t5")
  local prompt, lead = prompt_of(given, model, tok)
  if #prompt == 0 then flags.quit "--prompt is empty" end
  local options, text_of = sampling_of(given, model), tok:stream()
  if lead ~= "" then text_of(prompt) end -- the start of a text may lose its space
  local left = tasks.of(model) == "t5" and math.huge or model.config.context - #prompt
  options.max_tokens = given.tokens or math.max(1, math.min(200, left))
  function options.on_token(id)
    show(lead .. text_of(id))
    lead = ""
  end
  return function()
    local ids = model:generate(prompt, options)
    show(lead .. text_of())
    return ids
  end
end

---@param given table the flags
---@param device string
---@return fun(): Tensor
local function checkpoint_writer(given, device)
  local characters = require "neap.train.characters"
  local model, tok = characters.load(given.model, device)
  model:to(given.dtype or "float32")
  local prompt, options = tok:encode(given.prompt), sampling_of(given, model)
  if #prompt == 0 then flags.quit "--prompt is empty" end
  function options.on_token(id) show(tok:decode { id }) end
  return function()
    show(given.prompt)
    return characters.continue(model, prompt, given.tokens or 200, options)
  end
end

return function()
  local given = flags.read(USAGE, HELP)
  neap.seed(given.seed or os.time())
  local is_file = file.exists(given.model)
    and not file.exists(given.model .. "/")
    and not hub.is_gguf(given.model)
  local write = (is_file and checkpoint_writer or folder_writer)(
    given,
    machine.device(given.device)
  )
  local started = neap.clock()
  local count = #write()
  show "\n"
  io.stderr:write(("%d tokens, %.1f a second\n"):format(count, count / (neap.clock() - started)))
end
