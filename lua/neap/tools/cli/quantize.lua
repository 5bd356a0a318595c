-- neap quantize
local disk = require "neap.io.disk"
local flags = require "neap.tools.cli.flags"
local folder = require "neap.models.folder"
local hub = require "neap.io.hub"
local neap = require "neap"
local sites = require "neap.models.lora.sites"
local tasks = require "neap.models.tasks"

local USAGE = "--model NAME --out FILE [--type NAME]"

local TYPES = "q4_k_m q5_k_m q4_0 q4_1 q5_0 q5_1 q8_0 q4_k q5_k q6_k f16 bf16 f32"
local FLOATS = { f16 = "float16", bf16 = "bfloat16", f32 = "float32" }

local HELP = [[
usage: neap quantize --model NAME --out FILE.gguf [--type NAME]

Writes a model and its tokenizer as one GGUF file, which neap and llama.cpp run.

  --model NAME  a folder, a name on the hub, or a GGUF file
  --out FILE    whose name ends in .gguf
  --type NAME   of the matrices (q4_k_m), one of
                ]] .. TYPES

return function()
  local given = flags.read(USAGE, HELP)
  local name, place = (given.type or "q4_k_m"):lower(), given.out:match "^.*/" or "."
  if name:find " " or not (" " .. TYPES .. " "):find(" " .. name .. " ", 1, true) then
    flags.quit("--type must be one of %s, not '%s'", TYPES, given.type)
  elseif not hub.ends_in_gguf(given.out) then
    flags.quit("--out must be a file whose name ends in .gguf, not '%s'", given.out)
  elseif not disk.is_writable(place) then
    flags.quit("cannot write to the folder %s", place)
  end
  tasks.check("quantize", given.model, "text-generation")
  -- A GGUF file's own tokenizer is carried over as it is.
  local tok = not hub.is_gguf(given.model) and neap.tokenizer.load(given.model) or nil
  local model = folder.load(given.model, { device = "cpu", dropout = 0, as_stored = true })
  if sites.of(model, "LoRA")[1] then neap.lora.merge(model) end
  if not FLOATS[name] then neap.quantize(model, name) end
  neap.models.save(given.out, model, { tokenizer = tok, dtype = FLOATS[name] })
  print(("saved %s, %.1f MB"):format(given.out, disk.size(given.out) / 1e6))
end
