-- Lets a published or fine-tuned model continue a text, or answer it if the model chats.
local chat = dofile(require("neap.base.system").resource "examples/chat.lua")
local flags = require "neap.tools.cli.flags"
local neap = require "neap"
return function()
  local args = flags.read(
    "--model NAME --prompt TEXT [--tokens N] [--temperature X] [--top-k N] [--top-p X] "
      .. "[--format auto|plain] [--seed N] [--device NAME] [--dtype float32|bfloat16|float16]"
  )
  local device = args.device or neap.best_device()
  local dtype = args.dtype or (device == "cpu" and "float32" or "bfloat16")
  neap.seed(args.seed or os.time())

  local tok = flags.try(neap.tokenizer.load, args.model)
  local model = flags.try(neap.models.load, args.model, { device = device, dtype = dtype })
  local format = args.format ~= "plain" and chat.format(model, tok) or nil
  local prompt = flags.try(chat.prompt, tok, args.prompt, format)
  if #prompt == 0 then flags.quit "--prompt is empty" end

  ---Writes all but the control characters, which a terminal would obey.
  ---@param text string
  local function show(text)
    flags.write((text:gsub("[%z\1-\8\11-\31\127]", ""):gsub("\194[\128-\159]", "")))
  end

  local has_own_sampling = model.config.generation.temperature ~= nil
  local text_of, started = tok:stream(), neap.clock()
  local lead = format and "" or args.prompt
  local ids = flags.try(model.generate, model, prompt, {
    max_tokens = args.tokens or math.max(1, math.min(200, model.config.context - #prompt)),
    temperature = args.temperature or not has_own_sampling and 0.8 or nil,
    top_k = args["top-k"] or not (args["top-p"] or has_own_sampling) and 50 or nil,
    top_p = args["top-p"],
    on_token = function(id)
      show(lead .. text_of(id))
      lead = ""
    end,
  })
  show(lead .. text_of() .. "\n")
  io.stderr:write(("%d tokens, %.1f a second\n"):format(#ids, #ids / (neap.clock() - started)))
end
