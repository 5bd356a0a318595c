-- Trains a character-level GPT on a text file, then lets it write. With --out it keeps a checkpoint
-- in that file, and the same command run again goes on from there. Under mpirun or srun the ranks
-- share each batch, and with --shard the optimizer's state too.
local flags = dofile((arg[0]:gsub("[^/]*$", "flags.lua", 1)))
local neap = require "neap"

local optim, distributed = neap.optim, neap.distributed

local RECIPES = {
  gpu = {
    layers = 6,
    heads = 6,
    width = 384,
    batch = 64,
    context = 256,
    dropout = 0.2,
    steps = 5000,
  },
  cpu = { layers = 4, heads = 4, width = 128, batch = 12, context = 64, dropout = 0, steps = 2000 },
}

local args = flags.read(
  "--text FILE [--out FILE] [--log FOLDER] [--recipe cpu|gpu] [--steps N] [--seed N] [--device NAME] [--shard]"
)
local rank, ranks = flags.try(distributed.rank), distributed.size()
local device = args.device or (args.recipe == "cpu" and "cpu" or neap.best_device())
if device == "cuda" and neap.cuda.available() then device = flags.try(distributed.device) end
local recipe = RECIPES[args.recipe or (device == "cpu" and "cpu" or "gpu")]
local steps, batch, context = args.steps or recipe.steps, recipe.batch, recipe.context
local precision = device == "cpu" and "float32" or "bfloat16"
local device_name = flags.try(neap.device_name, device)
if steps < 1 then flags.quit "--steps must be at least 1" end
neap.seed(args.seed or 1)

-- The first nine tenths of the text train, and the last tenth validates.
local text = flags.try(neap.data.read_text, args.text)
local tokenizer = neap.tokenizer.characters(text)
local tokens = tokenizer:encode(text)
if #tokens < 10 * (context + 1) then
  flags.quit(
    "%s is too short: it has %d characters, and this recipe needs %d",
    args.text,
    #tokens,
    10 * (context + 1)
  )
end
local cut = math.floor(0.9 * #tokens)
local training, validation = tokens:split { cut, #tokens - cut }

local model = neap.models.GPT2 {
  vocab = tokenizer.size,
  context = context,
  layers = recipe.layers,
  heads = recipe.heads,
  width = recipe.width,
  dropout = recipe.dropout,
  bias = false,
  device = device,
}

local parameters, matrices, gains, size = model:parameters(), {}, {}, 0
for _, parameter in ipairs(parameters) do
  table.insert(parameter.ndim > 1 and matrices or gains, parameter)
  size = size + parameter:numel()
end
local opt = optim.AdamW(
  { { params = matrices, weight_decay = 0.1 }, { params = gains, weight_decay = 0 } },
  { betas = { 0.9, 0.99 } }
)
flags.try(distributed.parallel, model, opt, { shard = args.shard })

-- The step stands for the schedule, and the random state for the place in the data.
local checksum = (tokens * neap.arange(1, #tokens)):sum():item()
local settings = { recipe = recipe, seed = args.seed or 1, text_checksum = checksum }
local run = { model = model, optimizer = opt, settings = settings }
local saved = args.out and flags.try(neap.checkpoint.resume, args.out, run)
local resumed, best = saved and saved.step or 0, saved and saved.best or math.huge
steps = args.steps or saved and saved.steps or steps

---@param step integer
local function save(step)
  run.step, run.steps, run.best = step, steps, best
  if args.out then flags.try(neap.checkpoint.save, args.out, run) end
end
if not saved then save(0) end -- a path that cannot be written shows now

local log = rank == 1 and args.log and flags.try(neap.tensorboard, args.log)
local rate = optim.cosine_schedule(1e-3, steps, { warmup = 100, final = 1e-4 })

---@param ids Tensor [B, T]
---@param targets Tensor [B, T]
---@return Tensor
local function loss_of(ids, targets)
  return neap.cross_entropy(neap.autocast(precision, model, ids:to(device)), targets:to(device))
end

---@type fun(ids: Tensor, targets: Tensor, weight: number): Tensor
local train_step = neap.compile(function(ids, targets, weight)
  local loss = loss_of(ids, targets)
  if weight ~= 1 then loss = loss * weight end
  opt:zero_grad()
  loss:backward()
  optim.clip_grad_norm(parameters, 1)
  opt:step()
  return distributed.all_reduce_(loss:detach(), { op = "mean" })
end)

---The mean loss over every character of the validation text, in windows that do not overlap.
---@return number
local function validation_loss()
  local total, done, count, turn = 0, 0, #validation - 1, 0
  while done < count do
    local length = math.min(context, count - done)
    local n = math.min(64, math.floor((count - done) / length)) * length
    local ids, targets = validation:narrow(1, done + 1, n), validation:narrow(1, done + 2, n)
    if turn % ranks + 1 == rank then
      total = total + n * loss_of(ids:view(-1, length), targets:view(-1, length)):item()
    end
    done, turn = done + n, turn + 1
  end
  return distributed.all_reduce(neap.tensor(total, { dtype = "float64" })):item() / count
end

---@param count integer
---@return string
local function sample(count)
  local ids = tokens:narrow(1, 1, 1):to(device)
  for _ = 1, count do
    local logits = neap.autocast(precision, model, ids[{ { -math.min(#ids, context), -1 } }])[-1]
    ids = neap.cat { ids, (logits:to "float32" / 0.8):softmax():multinomial(1) }
  end
  return tokenizer:decode(ids)
end

if rank == 1 then
  local where = (ranks > 1 and ranks .. " ranks of " or "") .. device_name
  local format = "%.2fM parameters, %d characters of %d kinds, on %s\n"
  flags.write(format:format(size / 1e6, #tokens, tokenizer.size, where))
end
if saved then distributed.print(("resuming %s after step %d"):format(args.out, resumed)) end
local bar, started = neap.progress(steps, { done = resumed }), neap.clock()
for step = resumed + 1, steps do
  opt.lr = rate(step)
  local ids, targets = neap.data.windows(training, batch, context)
  local loss = train_step(distributed.split(ids, targets, { uneven = true }))
  local function describe()
    local speed = (step - resumed) * batch * context / (neap.clock() - started)
    return ("loss %.4f  %.0f tokens/s"):format(loss:item(), speed), loss:item()
  end
  if rank == 1 then bar:update(step, describe) end
  if log and step % 10 == 0 then log:write(step, { ["loss/training"] = loss, lr = opt.lr }) end
  if step % 250 == 0 or step == steps then
    neap.synchronize()
    local paused = neap.clock()
    model:eval()
    local now = neap.no_grad(validation_loss)
    model:train()
    best = math.min(best, now)
    save(step)
    if log then log:write(step, { ["loss/validation"] = now }) end
    started = started + neap.clock() - paused
    if rank == 1 then bar:print(("step %d: validation loss %.4f"):format(step, now)) end
  end
end

if rank > 1 then return end
model:eval()
print("\n" .. neap.no_grad(sample, 400):gsub("[%z\1-\8\11-\31\127]", "?") .. "\n")
print(("best validation loss %.4f"):format(best))
