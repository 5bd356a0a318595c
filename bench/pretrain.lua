-- What `neap train` keeps of a bare step's tokens a second, as one line of JSON.
--
--   luajit bench/pretrain.lua --data PATH --out FOLDER [--tokenizer NAME] [--depth N] ...
--
-- The job reads its rows from disk, reads its metrics and writes its logs. The bare step is the same
-- model, loss and optimizers on rows that are already on the device. With GPT-2's tokenizer, the
-- default depth gives 124M parameters. --out must be a new folder.
local flags = require "neap.tools.cli.flags"
local machine = require "neap.train.machine"
local neap = require "neap"

local args = flags.read(
  "--data PATH --out FOLDER [--tokenizer NAME] [--depth N] [--context N] [--batch N] [--steps N] "
    .. "[--precision float32|bfloat16|float8] [--device NAME]"
)
local options = flags.options(args, "depth context batch steps")
options.depth, options.context = args.depth or 12, args.context or 1024
options.batch, options.steps = args.batch or 32, args.steps or 100
options.micro_batch, options.validate_steps = options.batch, options.steps

local job_speed
function options.on_event(event)
  job_speed = event.kind == "step" and event.metrics.tokens_per_second or job_speed
end
local _, model = flags.try(neap.train.pretrain, options)
assert(job_speed, "--out must be a new folder, and --steps 2 or more")

local device = model.config.device
local precision = machine.precision(device, args.precision)
local corpus =
  neap.data.corpus(neap.data.is_corpus(args.data) and args.data or args.out .. "/training/corpus")
local update = neap.train.step(
  neap.train.optimizers(model:train()),
  function(ids, targets, documents)
    return neap.cross_entropy(
      neap.autocast(precision, model, ids, { documents = documents }),
      targets
    )
  end
)

local batches = {}
for step = 1, options.steps do
  local first = (step - 1) * options.batch + 1
  local ids, targets, documents =
    corpus:rows("training", first, options.batch, options.context, { seed = 1 })
  batches[step] = { ids:to(device), targets:to(device), documents:to(device) }
end

local started
for step, batch in ipairs(batches) do
  local loss = update(1, function() return unpack(batch) end).loss
  if step == 1 or step == #batches then assert(loss:item() > 0) end
  started = started or neap.clock()
end
local bare_speed = (options.steps - 1) * options.batch * options.context / (neap.clock() - started)

local REPORT =
  '{"device": "%s", "job_tokens_per_s": %.0f, "bare_tokens_per_s": %.0f, "share": %.3f}'
print(REPORT:format(neap.device_name(device), job_speed, bare_speed, job_speed / bare_speed))
