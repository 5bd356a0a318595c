-- Fine-tunes a published model, in full or with LoRA, and saves a whole model that Transformers loads.
-- `neap finetune` does the same with checkpoints, adapters and more objectives.
local flags = dofile(arg[0]:gsub("[^/]*$", "", 1) .. "flags.lua")
local neap = require "neap"

local args = flags.read(
  "--model NAME --data FILE --out FOLDER [--lora N] [--steps N] [--batch N] [--context N] "
    .. "[--lr X] [--format auto|plain] [--seed N] [--device NAME]"
)

-- Quits now, rather than after the training, if the result could not be saved or would replace one.
local out, is_folder = args.out, io.open(args.out .. "/.")
if io.open(out .. "/config.json") then flags.quit("%s already holds a model", out) end
if not is_folder and io.open(out) then flags.quit("%s is a file, not a folder", out) end
local probe = (is_folder and out .. "/" or out:gsub("/+$", "")) .. ".neap-probe"
local _, cause = io.open(probe, "a")
if cause then flags.quit("cannot write %s: %s", out, cause:match "[^:]*$":sub(2)) end
os.remove(probe)

local options, bar = flags.options(args, "lora steps batch context"), nil
options.out, options.merge, options.long_rows = nil, args.lora ~= nil, "refuse"
options.format = args.format == "plain" and "plain" or "bare"
options.batch = args.batch or (args.device or neap.best_device()) == "cpu" and 2 or 16
options.steps, options.lr = args.steps or 100, args.lr or (args.lora and 1e-3 or 5e-5)

function options.on_event(event)
  local loss = event.metrics and event.metrics.loss
  if event.kind == "start" then
    print("training " .. event.text)
  elseif event.kind == "validation" and event.step == 0 then
    print(("validation loss before: %.5f"):format(loss))
    bar = neap.progress(event.steps)
  elseif event.kind == "step" then
    assert(bar):update(event.step, function() return ("loss %.4f"):format(loss), loss end)
  end
end

local outcome, model, tok = flags.try(neap.train.finetune, options)
if outcome.signal then flags.quit "interrupted, so nothing was saved" end
print(("validation loss after: %.5f"):format(outcome.validation.loss))
flags.try(neap.models.save, out, model, { tokenizer = tok })
print("saved " .. out)
