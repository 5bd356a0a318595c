-- neap finetune
local flags = require "neap.tools.cli.flags"
local neap = require "neap"
local report = require "neap.tools.cli.report"
local system = require "neap.base.system"

local USAGE = "--model NAME --data PATH --out FOLDER [--lora N] [--lora-alpha X] [--lora-dropout X] "
  .. "[--lora-targets NAMES] [--merge] [--reward FILE] [--group N] [--max-tokens N] [--beta X] "
  .. "[--steps N] [--epochs X] [--batch N] [--lr X] [--context N] [--long-rows skip|refuse] "
  .. "[--format auto|bare|plain] [--column NAME] [--encoding NAME] [--held-out N] [--no-shuffle] "
  .. "[--pass-tokens N] [--precision float32|bfloat16|float8] [--save-seconds X] [--validate-steps N] "
  .. "[--log FOLDER] [--seed N] [--device NAME] [--shard] [--shard-weights] [--replicas N] "
  .. "[--tensor-parallel N]"

local HELP = [[
usage: neap finetune --model NAME --data PATH --out FOLDER [FLAG]...

Tunes a model, and writes a folder that neap generate and Transformers or PEFT load. Ctrl-C saves
and stops, and the same command goes on from there. The records decide what is learnt:

  {"messages": [{"role": ..., "content": ...}, ...]}   the assistant's replies
  {"conversations": ...} or {"instruction": ..., ...}  the same, as ShareGPT and Alpaca have them
  {"prompt": ..., "completion": ...}                   the completion
  {"text": ...}, or a text file                        all of it
  {"prompt": ..., "chosen": ..., "rejected": ...}      the preference, by DPO
  {"prompt": ...}, with --reward                       replies that score well, by GRPO

  --model NAME          a folder, a name on the hub, or a GGUF file
  --data PATH           text, JSON Lines (either may be gzipped) or Parquet, or a folder of them
  --out FOLDER          for the result, and under training/ its checkpoint and logs
  --lora N              trains changes of this rank, and saves an adapter; by default, every weight
  --lora-alpha X        scales the changes by X / N (N)
  --lora-dropout X      (0)
  --lora-targets NAMES  such as q_proj,v_proj; by default every matrix of the blocks
  --merge               saves a whole model with the changes added, in place of an adapter
  --reward FILE         Lua that returns function(reply, record), which gives a number
  --group N             replies that are drawn for each prompt (8)
  --max-tokens N        the most in each of them
  --beta X              the pull toward the original model (DPO 0.1, GRPO 0)
  --steps N             the length of the run
  --epochs X            or its passes over the data (1, or up to 3 to fill 100 steps)
  --batch N             rows in a step, over all ranks
  --lr X                AdamW's peak rate
  --context N           the most tokens in a row
  --long-rows refuse    stops at a longer row; by default those are skipped and counted
  --format NAME         auto, the model's chat template; bare, its turns with no system message;
                        plain, a reply straight after its prompt
  --column NAME         the field that holds each text, or with --reward each prompt
  --encoding NAME       of the text files; UTF-8, UTF-16 and Latin-1 need none
  --held-out N          the last rows, which validate (a tenth, up to a few batches)
  --no-shuffle          takes the rows in the order of the data
  --pass-tokens N       the most in one pass; a step adds up its passes
  --precision NAME      float32, bfloat16 or float8
  --save-seconds X      between checkpoints (600)
  --validate-steps N    between validations
  --log FOLDER          for TensorBoard
  --seed N              (1)
  --device NAME         cpu, cuda or vulkan; by default a GPU if there is one
  --shard               under mpirun or srun, shares the optimizer's state among the ranks
  --shard-weights       shares the weights and gradients too, for a model that no one card holds
  --replicas N          with that, keeps N copies of the model, such as one on each machine (1)
  --tensor-parallel N   splits each layer across N ranks

Defaults that are not shown follow the objective and the machine.]]

---@param path string
---@return function?
local function read_reward(path)
  local source, problem = system.read(path)
  if not source then return flags.quit("cannot read the reward: %s", problem) end
  _G.neap = neap
  local chunk, mistake = load((source:gsub("^\239\187\191", "")), "@" .. path)
  if not chunk then return flags.quit("%s", mistake) end
  local ok, reward = pcall(chunk)
  if not ok then flags.quit("%s", tostring(reward)) end
  if type(reward) ~= "function" then
    flags.quit("%s must end with: return function(reply, record) ... end", path)
  end
  return reward
end

return function()
  local given = flags.read(USAGE, HELP) --[[@as table<string, any>]]
  local options = flags.options(
    given,
    "lora group max-tokens steps batch context pass-tokens validate-steps replicas tensor-parallel"
  )
  options.shuffle, options.no_shuffle = not options.no_shuffle, nil
  options.reward = given.reward and read_reward(given.reward)
  options.lora_targets = given["lora-targets"] and {}
  for name in (given["lora-targets"] or ""):gmatch "[^,%s]+" do
    table.insert(options.lora_targets, name)
  end
  options.on_event = report.observer()
  report.exit_if_stopped((neap.train.finetune(options)), true)
  neap.distributed.print("saved " .. given.out)
end
