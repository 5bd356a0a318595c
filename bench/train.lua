-- The time of one training step on five models, as one line of JSON.
--
--   luajit bench/train.lua MODEL eager|best [--device cpu] [--deterministic] [--profile]
--     [--distributed] [--shard] [--shard-weights] [--float8]
--
-- A step is forward, loss, backward, clipping at norm 1 and AdamW. Weights and optimizer state are
-- float32; a GPU computes in bfloat16, a CPU in float32. `best` compiles the step, and unless
-- --deterministic is given, lets it time its matrix products. With --distributed, under mpirun, every
-- rank trains on a batch of the same size; --shard also shards state and gradients. --float8
-- computes under autocast("float8"). --shard-weights shards weights, gradients and state.
local ffi = require "ffi"

ffi.cdef "int clock_gettime(int clock, long *time);"

---@return number seconds on the clock of `neap.clock`, which cannot time its own loading
local function now()
  local time = ffi.new "long[2]"
  ffi.C.clock_gettime(1, time)
  return tonumber(time[0]) + 1e-9 * tonumber(time[1])
end

local STARTED = now()

local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local models = neap.models

-- stylua: ignore
local MODELS = {
  tiny = { models.Qwen3, 12, 64, { layers = 4, width = 128, heads = 4, hidden = 384, vocab = 65 } },
  char = { models.GPT2, 64, 256, { layers = 6, width = 384, heads = 6, vocab = 65, context = 256,
                                   bias = false, dropout = 0.2 } },
  gpt2 = { models.GPT2, 32, 1024, { layers = 12, width = 768, heads = 12, vocab = 50304, context = 1024 } },
  qwen3 = { models.Qwen3, 8, 1024, { layers = 28, width = 1024, heads = 16, kv_heads = 8, head_dim = 128,
                                     hidden = 3072, vocab = 151936 } },
  qwen3_large = { models.Qwen3, 8, 1024, { layers = 28, width = 2048, heads = 16, kv_heads = 8,
                                           head_dim = 128, hidden = 6144, vocab = 151936 } },
}

local args = flags.read(
  "<tiny|char|gpt2|qwen3|qwen3_large> <eager|best> [--device NAME] [--deterministic] [--profile] "
    .. "[--distributed] [--shard] [--shard-weights] [--float8]"
)
local name, mode, device = args[1], args[2], args.device or "cuda"
local device_name = flags.try(neap.device_name, device)

local Model, batch_size, context, config = unpack(MODELS[name] --[[@as any[] ]])
local sharding = { shard_gradients = args.shard, shard_weights = args["shard-weights"] }
local on_gpu, distributed =
  device ~= "cpu", (args.distributed or next(sharding)) and neap.distributed
if distributed and device == "cuda" then device = distributed.device() end
local rank, ranks = distributed and distributed.rank() or 1, distributed and distributed.size() or 1
local precision = args.float8 and "float8" or on_gpu and "bfloat16" or "float32"
config.device = device

neap.seed(rank)
local model = Model(config)
local parameters, count = model:parameters(), 0
for _, parameter in ipairs(parameters) do
  if parameter.ndim > 1 then neap.nn.init.normal_(parameter, { std = 0.02 }) end
  count = count + parameter:numel()
end
local batches = neap.randint(1, config.vocab, { 8, 2, batch_size, context }, { device = device })
local batch = batches[1]:clone()
local opt = neap.optim.AdamW(parameters, { lr = 3e-4 })
if distributed then distributed.parallel(model, opt, sharding) end

---@return Tensor
local function step()
  opt:zero_grad()
  local loss = neap.cross_entropy(neap.autocast(precision, model, batch[1]), batch[2])
  loss:backward()
  neap.optim.clip_grad_norm(parameters, 1)
  opt:step()
  return loss:detach()
end

if mode == "best" then
  neap.deterministic(args.deterministic or false)
  step = neap.compile(step)
end

local first_loss = step():item()
local first_step_s = now() - STARTED
for _ = 1, 3 do
  step()
end

local rounds, last_loss = {}, nil
for round = 1, 7 do
  neap.synchronize()
  local begin = now()
  for i = 1, #batches do
    batch:copy_(batches[i])
    last_loss = step()
  end
  neap.synchronize()
  rounds[round] = (now() - begin) / #batches
end
assert(last_loss:item() < first_loss, "the steps that were timed did not lower the loss")
table.sort(rounds)

local report = table.concat({
  ('"model": "%s", "mode": "%s", "neap": "%s"'):format(name, mode, neap.version),
  ('"device": "%s", "precision": "%s", "parameters": %d'):format(device_name, precision, count),
  ('"step_ms": %.3f, "tokens_per_s": %.0f'):format(
    rounds[4] * 1e3,
    ranks * batch_size * context / rounds[4]
  ),
  ('"first_step_s": %.2f, "first_loss": %.3f'):format(first_step_s, first_loss),
  '"peak_gib": ' .. (on_gpu and ("%.2f"):format(neap.memory(device).peak / 2 ^ 30) or "null"),
}, ", ")
if rank == 1 then print(("{%s%s}"):format(report, distributed and ', "ranks": ' .. ranks or "")) end

if args.profile then neap.profile(step) end
