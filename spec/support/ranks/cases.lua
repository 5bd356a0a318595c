-- Training runs that must end in the same weights on any number of ranks.
local neap = require "neap"

local distributed, nn, optim = neap.distributed, neap.nn, neap.optim

local STEPS, VOCAB, CONTEXT = 20, 24, 8

-- Its embedding is tied to its head.
local function language(case, device)
  local config =
    { vocab = VOCAB, context = CONTEXT, layers = 1, heads = 2, width = 32, bias = false }
  local model = neap.models.GPT2(config):to(device, case.dtype or "float32")
  local function batch()
    local tokens = neap.randint(1, VOCAB, { case.batch or 12, CONTEXT + 1 }):to(device)
    return tokens:narrow(2, 1, CONTEXT), tokens:narrow(2, 2, CONTEXT)
  end
  local function loss(ids, targets)
    return neap.cross_entropy(neap.autocast(case.autocast or "float32", model, ids), targets)
  end
  return model, batch, loss
end

-- Its hooks are linear, so they do the same to the ranks' parts of a gradient as to the whole.
local function hooked(case, device)
  local model, batch = language(case, device)
  model.config.recompute = true
  model.tokens.weight:register_hook(function(g) return g:roll(1, 2) end)
  model.blocks[1].mlp:register_forward_hook(function(_, _, y)
    y:register_hook(function(g) return g * 3 end)
    return y:tanh()
  end)
  local function loss(ids, targets)
    return -model:log_probs(ids, targets, { documents = ids:lt(5):cumsum(2) }):mean()
  end
  return model, batch, loss
end

-- It has a parameter that is frozen, one that is transposed, one of no dimensions and one unused.
local Odd = nn.module "Odd"

function Odd:init()
  self.frozen, self.hidden = nn.Linear(5, 7), nn.Linear(7, 9)
  self.frozen.weight.requires_grad = false
  self.turned, self.gain = nn.parameter(neap.randn(3, 9):t()), nn.parameter(neap.ones {})
  self.unused = nn.parameter(neap.ones(2, 2))
end

function Odd:forward(x) return self.hidden(self.frozen(x)):tanh():matmul(self.turned) * self.gain end

local function regression(_, device)
  local model = Odd():to(device)
  local function batch() return neap.randn(12, 5):to(device), neap.randn(12, 3):to(device) end
  return model, batch, function(x, y) return neap.mse_loss(model(x), y) end
end

-- Each row picks an expert, so some have no gradient on a rank, or in a part, or in a whole step.
local function experts(_, device)
  local model = nn.Sequential()
  for i = 1, 8 do
    model[i] = nn.Linear(3, 1):to(device)
  end
  local function batch() return neap.randn(12, 3):to(device), neap.randint(1, 8, { 12 }) end
  local function loss(x, choices)
    local sum = 0
    for row, choice in ipairs(choices:totable()) do
      sum = (model[choice](x[row]) - 1):square():sum() + sum
    end
    return sum / #x
  end
  return model, batch, loss
end

local OPTIMIZERS = {
  AdamW = function(all) return { optim.AdamW(all, { lr = 0.01, eps = 0.01, weight_decay = 0.1 }) } end,
  SGD = function(all) return { optim.SGD(all, { lr = 0.02, momentum = 0.9, dampening = 0.1 }) } end,
  RMSprop = function(all)
    return { optim.RMSprop(all, { eps = 1e-3, momentum = 0.5, centered = true }) }
  end,
  Muon = function(all)
    local matrices, rest = {}, {}
    for _, weight in ipairs(all) do
      table.insert(weight.ndim == 2 and matrices or rest, weight)
    end
    return { optim.Muon(matrices, { lr = 0.01 }), optim.Adam(rest, { lr = 0.01 }) }
  end,
}

local cases = {
  { name = "an uneven batch", batch = 7, shard = true, is_compiled = true },
  { name = "fewer rows than ranks", batch = 1 },
  { name = "unused experts", task = experts, parts = 2, shard = true },
  { name = "hooks", task = hooked, parts = 2 },
  { name = "compiled hooks", task = hooked, shard = true, is_compiled = true },
  { name = "autocast", autocast = "bfloat16", is_compiled = true, tolerance = 0.05 },
  { name = "bfloat16 weights", dtype = "bfloat16", shard = true, tolerance = 0.05 },
}

for choice = 0, 7 do
  local case =
    { shard = choice % 2 == 1, parts = choice % 4 > 1 and 2 or nil, is_compiled = choice > 3 }
  case.name = (case.is_compiled and "compiled" or "eager")
    .. (case.shard and ", sharded" or "")
    .. (case.parts and ", accumulated" or "")
  table.insert(cases, choice + 1, case)
end

for _, name in ipairs { "SGD", "RMSprop", "Muon" } do
  for _, mode in ipairs { "eager", "compiled" } do
    table.insert(cases, {
      name = ("sharded %s, %s"):format(name, mode),
      task = regression,
      optimizer = name,
      shard = true,
      is_compiled = mode == "compiled",
      gpu_tolerance = name == "Muon" and 0.05 or nil, -- there it works in bfloat16
    })
  end
end

-- Trains, and gives the model. With `from` it resumes; with `to` it stops halfway, and saves.
function cases.train(case, device, from, to)
  neap.seed(distributed.rank()) -- the first rank's weights and random state must win
  local model, batch, loss_of = (case.task or language)(case, device)
  local parameters = model:parameters()
  local optimizers = OPTIMIZERS[case.optimizer or "AdamW"](parameters)
  distributed.parallel(
    model,
    optimizers,
    { shard = case.shard, shard_gradients = case.shard and case.parts ~= nil, bucket_bytes = 20000 }
  )
  local function step(x, y, weight)
    model:zero_grad()
    if case.parts then
      local xs, ys = { x:chunk(case.parts, 1) }, { y:chunk(case.parts, 1) }
      optim.accumulate(case.parts, function(i) return loss_of(xs[i], ys[i]) * weight end)
    else
      (loss_of(x, y) * weight):backward()
    end
    optim.clip_grad_norm(parameters, 0.5)
    for _, opt in ipairs(optimizers) do
      opt:step()
    end
  end
  step = case.is_compiled and neap.compile(step) or step
  local run = { model = model, optimizer = optimizers[1] }
  if from then assert(neap.checkpoint.resume(from, run)) end
  for _ = from and STEPS / 2 + 1 or 1, to and STEPS / 2 or STEPS do
    local x, y = batch()
    step(distributed.split(x, y, { uneven = true }))
  end
  if to then neap.checkpoint.save(to, run) end
  return model
end

cases.RESUMED = { name = "resumed", shard = true, is_compiled = true }

return cases
