-- neap train
local absent = require "neap.base.absent"
local flags = require "neap.tools.cli.flags"
local neap = require "neap"
local report = require "neap.tools.cli.report"

local SHARED = "[--out PATH] [--steps N] [--log FOLDER] [--seed N] [--device NAME] [--shard] "
  .. "[--shard-weights] [--replicas N] [--tensor-parallel N] "
  .. "[--precision float32|bfloat16|float8]"
local OF_DATA = "[--depth N] [--tokenizer NAME] [--vocab N] [--column NAME] [--encoding NAME] [--context N] "
  .. "[--batch N] [--micro-batch N] [--lr X] [--save-seconds X] [--validate-steps N]"

local HELP = [[
usage: neap train --data PATH --out FOLDER [FLAG]...
       neap train --text FILE [--out FILE] [--recipe cpu|gpu] [FLAG]...

With --data, trains a language model from nothing, and writes a folder that neap generate and
Transformers load. Ctrl-C saves and stops, and the same command goes on from there.

  --data PATH         text, JSON Lines (either may be gzipped) or Parquet, or a folder of them
  --out FOLDER        for the model, and under training/ its checkpoint, tokens and logs
  --depth N           the model's size: N layers, 64 N wide; 12 has about 110M parameters
  --tokenizer NAME    a published tokenizer; by default one is trained
  --vocab N           the size of the one that is trained
  --column NAME       the field of each record that holds its text (text)
  --encoding NAME     of the text files; UTF-8, UTF-16 and Latin-1 need none
  --context N         tokens in a row
  --batch N           rows in a step, over all ranks
  --micro-batch N     the most rows in one pass; a step adds up its passes
  --lr X              Muon's peak rate, which AdamW's follows (0.02)
  --save-seconds X    between checkpoints (600)
  --validate-steps N  between validations

With --text, trains a character-level GPT-2 on one file, and keeps a checkpoint in --out.

Both take:
  --steps N           the length of the run
  --log FOLDER        for TensorBoard
  --seed N            (1)
  --device NAME       cpu, cuda or vulkan; by default a GPU if there is one
  --precision NAME    float32, bfloat16, or float8, which is faster for a wide model on Hopper
  --shard             under mpirun or srun, shares the optimizers' state among the ranks
  --shard-weights     shares the weights and gradients too, for a model that no one card holds
  --replicas N        with that, keeps N copies of the model, such as one on each machine (1)
  --tensor-parallel N splits each layer across N ranks

Defaults that are not shown follow the depth, the data and the machine.]]

---@param options table<string, any>
local function on_characters(options)
  local characters = require "neap.train.characters"
  local outcome, model, tokenizer, first = characters.train(options)
  report.exit_if_stopped(outcome, options.out ~= nil)
  if neap.distributed.rank() > 1 then return end
  if not absent.any(model:parameters()) then
    local ids = characters.continue(model, first, 400, { temperature = 0.8 })
    local sample = tokenizer:decode(first) .. tokenizer:decode(ids)
    print("\n" .. sample:gsub("[%z\1-\8\11-\31\127]", "?") .. "\n")
  end
  print(("best validation loss %.4f"):format(outcome.best))
end

---@param options table<string, any>
local function on_data(options)
  local outcome, model, tokenizer = neap.train.pretrain(options)
  report.exit_if_stopped(outcome, true)
  if neap.distributed.rank() > 1 then return end
  assert(model and tokenizer)
  if absent.any(model:parameters()) then return print("saved " .. options.out) end
  print(("saved %s, which writes:\n"):format(options.out))
  local count = math.min(160, model.config.context - 1)
  local sampling =
    { max_tokens = count, min_tokens = math.ceil(count / 2), temperature = 0.7, top_k = 40 }
  local ids = model:generate({ model.config.stop[1] }, sampling)
  print(report.printable(tokenizer:decode(ids, { skip_special_tokens = true })))
end

return function()
  local given = flags.read(
    ("[--data PATH] [--text FILE] [--recipe cpu|gpu] %s %s"):format(SHARED, OF_DATA),
    HELP
  )
  if not (given.data or given.text) then flags.quit "--data or --text is missing; see --help" end
  if given.data and not given.out then
    flags.quit "--out is missing; it names the model's folder"
  end
  for flag in (given.data and "--text --recipe" or OF_DATA):gmatch "%-%-([%w-]+)" do
    if given[flag] then
      flags.quit("--%s does not go with %s", flag, given.data and "--data" or "--text")
    end
  end
  local options = flags.options(
    given,
    "steps depth vocab context batch micro-batch validate-steps replicas tensor-parallel"
  )
  options.on_event = report.observer()
  return (given.data and on_data or on_characters)(options)
end
