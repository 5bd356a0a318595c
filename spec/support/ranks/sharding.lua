-- usage: sharding.lua DEVICE FOLDER [PATTERN]...
-- Each rank trains small models alone, then again with the others in each way that their number
-- allows, and compares. The first prints the name of each check as it passes, and the worst error.
local expect = require "spec.support.expect"
local neap = require "neap"

local device, folder = ...
local patterns = { select(3, ...) }
local distributed, nn, optim = neap.distributed, neap.nn, neap.optim
local rank, size = distributed.rank(), distributed.size()
local on = { device = device, dtype = "float64" }
local STEPS, ROWS, VOCAB = 3, 24, 24

local worst = 0

local function check(name, fn)
  local is_wanted = not patterns[1]
  for _, pattern in ipairs(patterns) do
    is_wanted = is_wanted or name:find(pattern)
  end
  if not is_wanted then return end
  worst = 0
  fn()
  distributed.barrier()
  distributed.print(("passed: %s (%.1e)"):format(name, worst))
  io.flush()
end

local function same(wanted, got, what, tolerance)
  assert(table.concat(wanted.shape, " ") == table.concat(got.shape, " "), what)
  local gap = (wanted:detach():to "cpu" - got:detach():to "cpu"):abs():max():item()
  assert(gap <= (tolerance or 1e-10), ("%s differs by %g"):format(what, gap))
  worst = math.max(worst, gap)
end

local function language_model(class, options)
  local config = { vocab = VOCAB, context = 4, layers = 2, heads = 12, width = 24, hidden = 12 }
  config.device, config.dtype = device, "float64"
  for key, value in pairs(options or {}) do
    config[key] = value
  end
  return function() return neap.models[class](config) end
end

-- Odd sizes, a scalar, a weight that is used from outside its layer and twice, and one never used.
local Own = nn.module "Own"
function Own:init()
  self.table = nn.Embedding(VOCAB, 5, on)
  self.unused = nn.Linear(3, 3, on)
  self.gain = nn.parameter(neap.ones({}, on))
  self.late, self.early = nn.Linear(12, 5, on), nn.Linear(5, 12, on)
  self.out = nn.Linear(5, VOCAB, on)
end
function Own:forward(ids)
  local x = self.table(ids)
  for _ = 1, 2 do
    x = x + self.late(self.early(x):tanh()) * self.gain
  end
  return self.out(x) + x:matmul(self.table.weight:t()) + self.early.weight[2]:sum()
end

local function with_lora(make)
  return function()
    local model = neap.lora.attach(make(), { rank = 2 })
    for _, entry in ipairs(model:named_parameters()) do
      if entry[2].requires_grad then nn.init.normal_(entry[2], { std = 0.1 }) end
    end
    return model
  end
end

local OWN_SPLIT = { early = "outputs", late = "inputs", out = "joined", table = "joined" }

-- stylua: ignore
local CASES = {
  { name = "GPT2", make = language_model "GPT2" },
  { name = "Qwen3 with Muon, compiled", is_compiled = true, has_muon = true, is_scored = true,
    make = language_model("Qwen3", { recompute = true, tied = false, head_dim = 4, heads = 24, kv_heads = 12, layers = 1 }) },
  { name = "LoRA", make = with_lora(language_model("Llama", { recompute = true })), parts = 2, is_scored = true },
  { name = "a user's module", make = Own, split = OWN_SPLIT, parts = 2 },
  { name = "a user's module, compiled", make = Own, split = OWN_SPLIT, parts = 2, is_compiled = true },
}

local WAYS = { { name = "sharded", shard_weights = true } }
if size > 1 then table.insert(WAYS, { name = "split", tensor_parallel = size }) end
if size == 4 then
  table.insert(WAYS, { name = "both", shard_weights = true, tensor_parallel = 2 })
  table.insert(WAYS, { name = "hybrid", shard_weights = true, replicas = 2 })
  table.insert(WAYS, { name = "split and replicated", tensor_parallel = 2 })
end

local function start(case, way)
  neap.seed(1)
  local model = way and not way.shard_gradients and distributed.sharded(case.make) or case.make()
  local optimizers = case.has_muon and neap.train.optimizers(model)
    or { optim.AdamW(model:parameters(), { lr = 0.01, eps = 1e-4 }) }
  if way then
    distributed.parallel(model, optimizers, {
      shard_gradients = way.shard_gradients,
      shard_weights = way.shard_weights,
      tensor_parallel = way.tensor_parallel,
      replicas = way.replicas,
      split = case.split,
    })
  end
  return model, optimizers
end

local function train(case, way, model, optimizers, first, last)
  local parts = case.parts or 1
  local function step(ids, targets)
    model:zero_grad()
    local loss = optim.accumulate(parts, function(i)
      local x, y = (select(i, ids:chunk(parts, 1))), (select(i, targets:chunk(parts, 1)))
      return case.is_scored and -model:log_probs(x, y):mean() or neap.cross_entropy(model(x), y)
    end)
    local norm = optim.clip_grad_norm(model:parameters(), 0.05)
    for _, opt in ipairs(optimizers) do
      opt:step()
    end
    return neap.stack { way and distributed.all_reduce(loss, { op = "mean" }) or loss, norm }
  end
  local run, figures = case.is_compiled and neap.compile(step) or step, {}
  for i = first, last do
    neap.seed(i)
    local ids, targets = neap.randint(1, VOCAB, { 2, ROWS, 4 }, { device = device }):chunk(2, 1)
    ids, targets = ids[1], targets[1]
    if way then
      ids, targets = distributed.split(ids, targets)
    end
    figures[i] = run(ids, targets)
  end
  return figures
end

local function alone(case)
  if not case.model then
    local model, optimizers = start(case)
    case.model, case.figures = model, train(case, nil, model, optimizers, 1, STEPS)
  end
  return case.model, case.figures
end

local function compare(case, model, figures)
  local wanted, wanted_figures = alone(case)
  for i, each in pairs(figures) do
    same(wanted_figures[i], each, "the loss or the norm of step " .. i)
  end
  local own = model:parameters()
  for i, entry in ipairs(wanted:named_parameters()) do
    same(entry[2], own[i], entry[1])
    assert((entry[2].grad == nil) == (own[i].grad == nil), entry[1])
    if own[i].grad then same(entry[2].grad, own[i].grad, "the gradient of " .. entry[1]) end
  end
end

local function run_case(case, way)
  check(("%s, %s"):format(case.name, way.name), function()
    local model, optimizers = start(case, way)
    compare(case, model, train(case, way, model, optimizers, 1, STEPS))
  end)
end

for _, case in ipairs(CASES) do
  for _, way in ipairs(WAYS) do
    run_case(case, way)
  end
end

check("half precision", function()
  local make, ids =
    language_model("GPT2", { dtype = "float32" }),
    neap.ones({ 2, 4 }, { dtype = "int64", device = device })
  local function gradients(is_sharded, is_compiled)
    neap.seed(1)
    local model = make()
    local opt = optim.SGD(model:parameters(), { lr = 0.1 })
    if is_sharded then distributed.parallel(model, opt, { shard_weights = true }) end
    local function step()
      opt:zero_grad()
      neap.cross_entropy(neap.autocast("bfloat16", model, ids), ids):backward()
      opt:step()
    end
    step = is_compiled and neap.compile(step) or step
    for _ = 1, 4 do
      step()
    end
    return model:parameters()
  end
  for _, is_compiled in ipairs { false, true } do
    local wanted, got = gradients(false, is_compiled), gradients(true, is_compiled)
    for i in ipairs(wanted) do
      same(wanted[i], got[i], "weight " .. i, 5e-3)
    end
  end
end)

-- A job of 4 ranks leaves a checkpoint, and any later one resumes that in place of its own.
for _, case in ipairs { CASES[1], CASES[2] } do
  check("a checkpoint of " .. case.name, function()
    local path, way = folder .. case.name .. ".safetensors", WAYS[math.min(3, #WAYS)]
    local function state(model, optimizers)
      return { model = model, a = optimizers[1], b = optimizers[2] }
    end
    if not require("neap.core").exists(path) then
      local model, optimizers = start(case, way)
      train(case, way, model, optimizers, 1, 1)
      neap.checkpoint.save(path, state(model, optimizers))
    end
    local model, optimizers = start(case, WAYS[1])
    assert(neap.checkpoint.resume(path, state(model, optimizers)))
    compare(case, model, train(case, WAYS[1], model, optimizers, 2, STEPS))
  end)
end

check("a folder for Transformers", function()
  local case, way = CASES[1], WAYS[math.min(3, #WAYS)]
  local model, optimizers = start(case, way)
  train(case, way, model, optimizers, 1, STEPS)
  neap.models.save(folder .. "model", model)
  neap.models.save(folder .. "narrow", model, { dtype = "float32" })
  local loaded = distributed.sharded(neap.models.load, folder .. "model", on)
  local narrow = neap.models.load(folder .. "narrow", on):parameters()
  for i, weight in ipairs(alone(case):parameters()) do
    same(weight, loaded:parameters()[i], "weight " .. i)
    expect.close(weight:to "cpu", narrow[i]:to "cpu", 1e-6)
  end
  expect.error(function() loaded:parameters()[1]:data_ptr() end, "sharded")
end)

check("a whole checkpoint, in a sharded model", function()
  local case, path, way = CASES[1], folder .. "whole.safetensors", WAYS[math.min(3, #WAYS)]
  local model, optimizers = start(case)
  train(case, nil, model, optimizers, 1, 1)
  local sharded, sharded_optimizers = start(case, way)
  neap.checkpoint.save(path, { model = model, optimizer = optimizers[1] })
  neap.checkpoint.resume(path, { model = sharded, optimizer = sharded_optimizers[1] })
  compare(case, sharded, train(case, way, sharded, sharded_optimizers, 2, STEPS))
end)

check("state that moves between ways of sharding", function()
  local case = CASES[4]
  local model, optimizers = start(case, WAYS[1])
  train(case, WAYS[1], model, optimizers, 1, 1)
  local state, way = optimizers[1]:state_dict(), WAYS[#WAYS]
  if size > 1 then
    local slot = rank == 1 and "1.exp_avg" or "1.exp_avg_sq"
    expect.error(function() state[slot]:clone() end, "the exp_avg of", "the exp_avg_sq of")
  end
  local other, other_optimizers = start(case, way)
  other:load_state_dict(model:state_dict())
  other_optimizers[1]:load_state_dict(state)
  compare(case, other, train(case, way, other, other_optimizers, 2, STEPS))
end)

check("other uses of a sharded model", function()
  local case = { make = language_model("Llama", { context = 16, tied = false, layers = 1 }) }
  local whole, model = start(case), start(case, WAYS[math.min(3, #WAYS)])
  local sampling = { max_tokens = 6, temperature = 0 }
  same(whole:generate({ 1, 2 }, sampling), model:generate({ 1, 2 }, sampling), "a generation", 0)
  local double = neap.compile(function(x) return x * 2, x:t() end)
  for _, name in ipairs { "tokens", "head", "tokens" } do
    local twice, turned = double(model[name].weight)
    same(whole[name].weight * 2, twice, name)
    same(whole[name].weight:t(), turned, name)
  end
  for _, each in ipairs { whole, model } do
    local weight = each.blocks[1].attention.qkv.weight
    weight:detach()[2]:mul_(3):add_(weight:detach()[5])
    weight.grad = weight:detach() * 2
    weight.grad[3] = 7
  end
  local wanted, got = whole.blocks[1].attention.qkv.weight, model.blocks[1].attention.qkv.weight
  assert(wanted:to_bytes() == got:to_bytes() and wanted.grad:to_bytes() == got.grad:to_bytes())
  assert(wanted:item(2, 2) == got:item(2, 2) and tostring(wanted[1]) == tostring(got[1]))
end)

local Spectral = nn.module "Spectral"
function Spectral:init()
  self.table = nn.Embedding(VOCAB, VOCAB, on)
  self.pairs = nn.parameter(neap.randn({ 2, VOCAB, 2 }, on))
  self.waves = nn.parameter(neap.randn({ VOCAB, 2 }, on):view_as_complex():clone())
end
function Spectral:forward(ids)
  local function turned(row) return (row * self.pairs[2]:view_as_complex() * self.waves):real() end
  return neap.vmap(turned)(self.table(ids)) + self.waves:imag()
end

check("complex weights and vmap", function()
  local case = { make = Spectral }
  local model, optimizers = start(case, WAYS[1])
  compare(case, model, train(case, WAYS[1], model, optimizers, 1, STEPS))
end)

-- A bias for each head and one for all, and norms' weights that the loss also uses directly.
local Biased = nn.module "Biased"
function Biased:init()
  self.table = nn.Embedding(VOCAB, VOCAB, on)
  self.attention =
    nn.SelfAttention(VOCAB, 12, { qk_norm = true, device = device, dtype = on.dtype })
  self.shared = nn.parameter(neap.randn({ 4, 4 }, on))
  self.each = nn.parameter(neap.randn({ 12, 4, 4 }, on))
end
function Biased:forward(ids)
  local x = self.attention(self.table(ids), self.shared)
  return self.attention(x, self.each) * self.attention.q_norm.weight:square():sum()
end

run_case({ name = "learned masks", make = Biased }, WAYS[math.min(3, #WAYS)])

check("groups and gradients", function()
  local rows, columns = distributed.mesh { -1, size % 2 == 0 and 2 or 1 }
  assert(rows.size * columns.size == size and (rows.rank - 1) * columns.size + columns.rank == rank)
  local own = neap.full({}, rank, on)
  same(neap.tensor(rows.ranks, on), distributed.all_gather(own, { group = rows }), "a row")
  local ends = distributed.group(size > 1 and { 1, size } or { 1 })
  assert((ends ~= nil) == (rank == 1 or rank == size))
  if ends then
    assert(distributed.broadcast(own, { group = ends, from = ends.size }):item() == size)
  end
  expect.error(function() distributed.mesh { size + 1 } end, "do not make a mesh")
  expect.error(function() distributed.all_reduce(own, { group = {} }) end, "group must come from")

  neap.seed(1)
  local all, weights = neap.randn({ size, 2 * size }, on), neap.randn({ size, 2 * size * size }, on)
  local function shares(x, r) return x:narrow(-1, 2 * r - 1, 2) end
  for _, each in ipairs {
    { "all_reduce", {}, function(x) return x:sum(1) end },
    { "all_reduce", { op = "mean" }, function(x) return x:mean(1) end },
    { "all_reduce", { op = "max" }, function(x) return x:max(1) end },
    { "broadcast", { from = size }, function(x) return x[size] end },
    { "all_gather", {}, function(x) return x:flatten() end },
    { "reduce_scatter", {}, function(x, r) return shares(x:sum(1), r) end },
    { "reduce_scatter", { op = "min" }, function(x, r) return shares(x:min(1), r) end },
    { "all_to_all", {}, function(x, r) return shares(x, r):flatten() end },
  } do
    local name, options, formula = unpack(each)
    local function loss(y, r) return (y:square() * weights[r]:narrow(1, 1, #y)):sum() end
    local whole, x, total = nn.parameter(all), nn.parameter(all[rank]:clone()), 0
    for r = 1, size do
      total = total + loss(formula(whole, r), r)
    end
    assert(distributed[name](x, options).requires_grad == (name == "all_to_all"), name)
    options.differentiable = true
    local y = distributed[name](x, options)
    same(formula(whole, rank), y, name)
    local wanted = neap.gradients(total, { whole }, { create_graph = true })[1]
    local got = neap.gradients(loss(y, rank), { x }, { create_graph = true })[1]
    same(wanted[rank], got, "the gradient of " .. name)
    local second = neap.gradients(wanted:square():sum(), { whole })[1]
    same(second[rank], neap.gradients(got:square():sum(), { x })[1], "the second of " .. name, 1e-9)
  end
  local compiled = neap.compile(
    function(x)
      return neap.gradients(distributed.all_to_all(x, { group = rows }):square():sum(), { x })[1]
    end
  )
  for _ = 1, 3 do
    same(2 * all[rank], compiled(nn.parameter(all[rank]:clone())), "a compiled gradient")
  end
end)

check("the loss across ranks", function()
  neap.seed(1)
  local logits, targets =
    neap.randn({ 4, 3 * size }, on) * 100, neap.tensor({ 1, -100, 3 * size, 2 }):to("int64", device)
  local whole, own = nn.parameter(logits), nn.parameter(logits:narrow(2, 3 * rank - 2, 3):clone())
  local wanted, got = neap.cross_entropy(whole, targets), distributed.cross_entropy(own, targets)
  same(wanted, got, "the loss")
  same(
    neap.gradients(wanted, { whole })[1]:narrow(2, 3 * rank - 2, 3),
    neap.gradients(got, { own })[1],
    "its gradient"
  )
  if device == "cpu" then
    expect.error(function() distributed.cross_entropy(own, targets + 1) end, "outside")
  end
end)

check("refusals", function()
  local model, optimizers = start(CASES[4], WAYS[1])
  local ids = neap.ones({ 2, 4 }, { dtype = "int64", device = device })
  local function parallel(options)
    return function() distributed.parallel(model, optimizers, options) end
  end
  expect.error(parallel {}, "the model is sharded")
  expect.error(parallel { shard = true, shard_weights = true }, "leave out shard")
  expect.error(parallel { tensor_parallel = size + 1 }, "do not divide")
  expect.error(function() model:to "float32" end, "cannot be moved or cast")
  local loss = model(ids):sum()
  model(ids):sum():backward()
  optimizers[1]:step()
  expect.error(function() loss:backward() end, "changed in place")
  expect.error(function()
    distributed.sharded(function() return nn.parameter(nn.Linear(2, 2).weight) end)
  end, "shares memory")
  if size == 1 then return end
  expect.error(
    function() return (rank == 1 and model.gain or model.out.bias) * 2 end,
    "the ranks differ"
  )
  expect.error(parallel { tensor_parallel = size }, "no layer to split")
  expect.error(parallel { tensor_parallel = size, split = { early = "inputs" } }, "5 inputs")
  parallel { tensor_parallel = size, split = OWN_SPLIT }()
  expect.error(
    function() neap.gradients(model(ids):sum(), { model.out.weight }) end,
    "split across"
  )
  local x = nn.parameter(neap.ones({ 1, 12 / size }, on))
  expect.error(
    function() neap.gradients(model.late(x):sum(), { x }, { create_graph = true }) end,
    "no second"
  )
  expect.error(function() neap.jvp(model.late, { x }, { x }) end, "cannot be transformed")
  if device == "cpu" then expect.error(function() model(ids * (VOCAB + 1)) end, "outside") end
  start(CASES[4], WAYS[1])
  expect.error(function() model(ids) end, "tensor_parallel last")
end)

-- Last, as every backward pass after this is a collective.
for _, case in ipairs { CASES[4], CASES[2] } do
  run_case(case, { name = "optimizer sharded", shard_gradients = true })
end
