-- What sharding costs and saves: a rank's peak memory, the bytes that it sends, and a GPU's plan.
--
--   mpirun -n N luajit bench/sharding.lua cost|plan [--shard] [--compile] [--bfloat16] [--check]
--
-- `cost` trains a Llama of 16 blocks in float32 on the CPU, on so few tokens that weights, gradients
-- and AdamW's state are nearly all of its memory, and compares with one process. It reads the bytes
-- from the loopback interface, so give the job a network namespace of its own, and MPI only TCP.
-- It shards the weights, or with --shard only the optimizer and the gradients.
-- `plan` shows where a step in bfloat16 gathers its weights on sm_90. --check fails if a figure is
-- past its limit.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local distributed = neap.distributed

local args = flags.read "<cost|plan> [--shard] [--compile] [--bfloat16] [--check]"
local ranks, STEPS = distributed.size(), 2
local ids = neap.randint(1, 256, { 1, 4 })

---@param layers integer
---@return Module
local function new_model(layers)
  return neap.models.Llama { vocab = 256, layers = layers, width = 192, heads = 12, tied = false }
end

---@param layers integer
---@param options table? for `distributed.parallel`
---@param precision string
---@return function step
---@return integer bytes of the weights
local function new_step(layers, options, precision)
  local is_sharded = options and options.shard_weights
  local model = is_sharded and distributed.sharded(new_model, layers) or new_model(layers)
  local parameters, bytes = model:parameters(), 0
  for _, parameter in ipairs(parameters) do
    bytes = bytes + 4 * parameter:numel()
  end
  local opt = neap.optim.AdamW(parameters)
  if options then distributed.parallel(model, opt, options) end
  return function()
    opt:zero_grad()
    neap.cross_entropy(neap.autocast(precision, model, ids), ids):backward()
    neap.optim.clip_grad_norm(parameters, 1)
    opt:step()
  end,
    bytes
end

---@return number bytes that all ranks have sent
local function sent()
  distributed.barrier()
  local bytes = nil
  for line in io.lines "/proc/net/dev" do
    bytes = bytes or tonumber(line:match "^%s*lo:%s*(%d+)")
  end
  distributed.barrier()
  return bytes --[[@as number]]
end

---@param options table?
---@return number peak bytes, from before the model is made, if those are the most so far
---@return number copies of its weights that the ranks send in a step, over N - 1
local function measure(options)
  jit.flush() -- machine code may hold the last model
  for _ = 1, 4 do -- a sharded weight's part outlives it by some collections
    collectgarbage()
  end
  local start = neap.memory("cpu").live
  local step, bytes = new_step(16, options, args.bfloat16 and "bfloat16" or "float32")
  step = args.compile and neap.compile(step) or step
  neap.scope(step)
  local before = sent()
  for _ = 1, STEPS do
    neap.scope(step)
  end
  return neap.memory("cpu").peak - start, (sent() - before) / STEPS / bytes / (ranks - 1)
end

local function cost()
  local peak, copies = measure { shard_gradients = args.shard, shard_weights = not args.shard }
  local alone, theory = measure(), (args.shard or args.bfloat16) and 2 or 3
  local share = distributed.all_reduce(neap.tensor(peak / alone), { op = "max" }):item()
  local format =
    "%d ranks, %s: a peak of %.3f of one process's %.1f MB; each sends %.3f G(N - 1)/N, against %d"
  distributed.print(
    format:format(ranks, table.concat(arg, " "), share, alone / 1e6, copies, theory)
  )
  assert(not args.check or args.shard or share <= 1 / ranks + 0.1, "the peak is too high")
  assert(not args.check or math.abs(copies / theory - 1) <= 0.05, "the traffic is off by over 5%")
end

local function plan()
  local rows = neap.explain(
    new_step(4, { shard_weights = true }, "bfloat16"),
    {},
    { target = "sm_90" }
  )
  local kernels, late = { [0] = 0 }, 0 -- up to each launch
  for at, row in ipairs(rows) do
    local is_collective = row.name:find "^all_" or row.name == "reduce_scatter"
    kernels[at] = kernels[at - 1] + (is_collective and 0 or 1)
  end
  for at, row in ipairs(rows) do
    local use = tonumber(row.name:match "^all_gather for launch (%d+)")
    local between = use and kernels[use - 1] - kernels[at]
    late = late + (between == 0 and kernels[at] > 0 and 1 or 0)
    if use or row.name == "reduce_scatter" then
      local note = use and (", with %d kernels between"):format(between) or ""
      distributed.print(("%4d  %s%s"):format(at, row.name, note))
    end
  end
  distributed.print(("%d ranks, %d launches"):format(ranks, #rows))
  assert(not args.check or late == 0, "a gather in the middle of the step overlaps nothing")
end

if args[1] == "cost" then
  cost()
else
  plan()
end
