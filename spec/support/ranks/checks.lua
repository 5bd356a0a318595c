-- usage: checks.lua DEVICE FOLDER
-- What every rank of a job checks for itself. The first prints the name of each check as it passes.
local expect = require "spec.support.expect"
local neap = require "neap"

local ops = require("neap.core").ops

local device, folder = ...
local distributed, nn, optim = neap.distributed, neap.nn, neap.optim
local rank, size, on = distributed.rank(), distributed.size(), { device = device }
local total = size * (size + 1) / 2

local function check(name, fn)
  fn()
  distributed.barrier()
  distributed.print("passed: " .. name)
  io.flush()
end

local function equal(wanted, got) expect.close(wanted, got:to "cpu", 0) end

local function is_same_everywhere(x)
  local all = distributed.all_gather(x:unsqueeze(1))
  return all:eq(all[1]):all():item()
end

local function replica(model, options)
  local opt = optim.Adam(model:to(device):parameters(), { lr = 0.1 })
  distributed.parallel(model, opt, options)
  return model, opt
end

check("reductions", function()
  for dtype in ("float64 float32 float16 bfloat16 int64 int32"):gmatch "%S+" do
    local x = neap.tensor({ { 1, -2, 3 }, { 4, 5, -6 } }, { dtype = dtype, device = device }):t()
    local own = x * rank
    equal(x:to "cpu" * total, distributed.all_reduce(own))
    equal(x:maximum(x * size):to "cpu", distributed.all_reduce(own, { op = "max" }))
    equal(x:minimum(x * size):to "cpu", distributed.all_reduce(own, { op = "min" }))
    local rows = neap.arange(1, 2 * size, on):to(dtype)
    equal({ (2 * rank - 1) * total, 2 * rank * total }, distributed.reduce_scatter(rows * rank))
    if dtype:find "float" then
      expect.close(
        x:to "cpu" * (total / size),
        distributed.all_reduce(own, { op = "mean" }):to "cpu"
      )
    end
    assert(rawequal(own, distributed.all_reduce_(own)))
    equal(x:to "cpu" * total, own)
  end
  local flawed = neap.tensor({ rank == 1 and 0 / 0 or 1, rank == size and 0 / 0 or 1, rank }, on)
  equal({ 0 / 0, 0 / 0, size }, distributed.all_reduce(flawed, { op = "max" }))
  assert(#distributed.all_reduce(neap.zeros(0, on)) == 0)
end)

check("tensors that MPI takes in pieces", function()
  for _, kind in ipairs { { "float32", 2 ^ 24 + 3 }, { "bfloat16", 2 ^ 19 + 3 } } do
    local x = (neap.arange(1, kind[2], { dtype = "int32" }) % 7):to(kind[1])
    assert(distributed.all_reduce(x * rank):eq(x * total):all():item())
    assert(distributed.broadcast(x * rank, { from = size }):eq(x * size):all():item())
  end
end)

check("broadcast and all_gather", function()
  for dtype in ("float64 bfloat16 int16 uint8"):gmatch "%S+" do
    local x = neap.full({ 1, 3 }, rank, { dtype = dtype, device = device })
    equal({ { size, size, size } }, distributed.broadcast(x, { from = size }))
    equal(neap.arange(1, size):view(-1, 1):expand(size, 3), distributed.all_gather(x))
    equal(neap.arange(1, size), distributed.all_gather(x[1][1]))
    equal({ { 1, 1, 1 } }, distributed.broadcast_(x))
  end
end)

check("compiled collectives, when one rank records again", function()
  local fn = neap.compile(function(x, _)
    distributed.all_reduce(x) -- unused here, and another rank may need it
    return distributed.reduce_scatter(distributed.all_gather(x * 2) + distributed.broadcast(x))
  end)
  for turn = 1, 12 do
    local x = neap.full({ 1 }, rank * turn, on)
    equal({ size * (2 * rank + 1) * turn }, fn(x, rank == 1 and turn > 4 and turn < 9))
  end
end)

check("calls that differ", function()
  local x = neap.ones(rank, on)
  local differ = "the ranks differ: rank 1 has all_reduce by sum of float32 [1] on "
  expect.error(function() distributed.all_reduce(x) end, "checks.lua:", differ, "rank 2", "[2]")
  expect.error(function() neap.compile(distributed.all_reduce)(x) end, differ)
  local function gather() distributed.all_gather(x) end
  expect.error(rank == 1 and distributed.barrier or gather, "rank 1 has barrier", "has all_gather")
  expect.error(function() distributed.reduce_scatter(neap.ones(size + 1, on)) end, "do not divide")
  expect.error(function() distributed.split(neap.ones(size + 1)) end, "do not divide", "uneven")
end)

check("models that differ", function()
  local is_last, last = rank == size, "where rank " .. size .. " has "
  local function refuses(model, ...)
    local before = model:to(device):parameters()[1]:clone()
    expect.error(function() replica(model) end, "parallel: the ranks differ", ...)
    assert(before:eq(model:parameters()[1]):all():item())
  end
  neap.seed(rank)
  refuses(
    nn.Linear(2, is_last and 4 or 3),
    "weight as float32 [3, 2]",
    last .. "weight as float32 [4, 2]"
  )
  refuses(nn.Linear(2, 3, { bias = not is_last }), "rank 1 has bias")
  local frozen = nn.Linear(2, 3)
  frozen.bias.requires_grad = not is_last
  refuses(frozen, last .. "bias", "(frozen)")
  local model = nn.Linear(2, 3)
  local opt = optim.SGD(model:parameters(), { momentum = is_last and 0.5 or 0 })
  expect.error(function() distributed.parallel(model, opt) end, "momentum = 0.5")
end)

check("dropout differs, and other draws do not", function()
  replica(nn.Linear(1, 1))
  local x = neap.ones(64, 64, on)
  local function drop() return (x * 2):dropout(0.5) + 1 end
  assert(not is_same_everywhere(drop()) and not is_same_everywhere(neap.compile(drop)()))
  assert(not is_same_everywhere(neap.attention(x, x, x, { dropout = 0.5 })))
  assert(is_same_everywhere(neap.randn(64, on)))
end)

check("buffers", function()
  local model, opt = replica(nn.BatchNorm1d(3))
  local function step(x)
    opt:zero_grad()
    model(x):square():sum():backward()
    opt:step()
  end
  for _, fn in ipairs { step, neap.compile(step) } do
    local before = model.running_mean:to "cpu" * 0.9
    fn(neap.arange(1, 6, on):to("float32"):view(2, 3) * rank)
    expect.close(before + neap.tensor { 0.25, 0.35, 0.45 }, model.running_mean:to "cpu")
    assert(is_same_everywhere(model.running_var))
  end
end)

check("buckets go while backward runs, and only in the last part", function()
  local model = replica(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), { bucket_bytes = 24 })
  local all_reduce, events = ops.all_reduce, {}
  ops.all_reduce = function(token, tensors, ...)
    if tensors[1].dtype == "float32" then table.insert(events, "send") end
    return all_reduce(token, tensors, ...)
  end
  local between = neap.custom {
    forward = function(x) return x:clone() end,
    backward = function(upstream)
      table.insert(events, "rule")
      return upstream
    end,
  }
  optim.accumulate(3, function() return model[2](between(model[1](neap.ones(1, 2, on)))):sum() end)
  ops.all_reduce = all_reduce
  assert(table.concat(events, " ") == "rule rule send rule send", table.concat(events, " "))
end)

check("gradients by other ways", function()
  local model = nn.Linear(1, 1):to(device)
  local function add(weight) (weight * rank):sum():backward() end
  local early = neap.compile(function()
    model:zero_grad()
    add(model.weight)
  end)
  early()
  replica(model)
  early()
  expect.close({ { total / size } }, model.weight.grad:to "cpu")
  neap.compile(add)(model.weight)
  add(model.weight)
  expect.close({ { 3 * total / size } }, model.weight.grad:to "cpu")
  neap.custom { forward = neap.clone, backward = function() end }(model.bias):sum():backward()
  assert(model.bias.grad == nil)
  local function one_sided() add(rank == 1 and model.weight or model.bias) end
  expect.error(neap.compile(one_sided), "rank 1 has a gradient for weight")
end)

check("a parameter that joins later", function()
  local model, opt = replica(nn.Linear(1, 1), { shard = true })
  local late = nn.parameter(neap.full({ 4 }, rank, on))
  table.insert(opt.groups[1].params, late)
  expect.error(function() opt:step() end, "call that again")
  distributed.parallel(model, opt, { shard = true })
  late:mul(rank):sum():backward()
  opt:step()
  local all = distributed.all_gather(late)
  assert(all:min():item() == all:max():item() and all:max():item() < 1)
end)

check("a gradient that one rank reads, beside sharded state", function()
  local model, opt = replica(nn.Linear(1, 6), { shard = true })
  model(neap.full({ 1, 1 }, rank, on)):sum():backward()
  local grad = model.weight.grad
  if rank == 1 then expect.close(neap.full({ 6, 1 }, total / size), grad:to "cpu") end
  opt:step()
  assert(is_same_everywhere(model.weight))
end)

check("sharded state", function()
  collectgarbage()
  local model, opt = replica(nn.Linear(256, 1536, { bias = false }), { shard = true })
  model(neap.ones(1, 256, on)):sum():backward()
  collectgarbage()
  local before = neap.memory(device).live
  opt:step()
  local bytes = neap.memory(device).live - before
  assert(math.abs(bytes - 2 * 4 * 256 * 1536 / size) < 4096, bytes)
  expect.close(neap.full({ 1536, 256 }, 0.1), opt:state_dict()["1.exp_avg"])
end)

check("checkpoints", function()
  neap.checkpoint.save(folder .. "one", { writer = rank })
  assert(neap.checkpoint.load(folder .. "one").writer == 1)
  expect.error(function() neap.checkpoint.save(folder .. "no/where", {}) end, "No such file")
  local path = folder .. (rank == 1 and "one" or "none")
  expect.error(function() neap.checkpoint.resume(path, {}) end, "has no checkpoint to resume")

  neap.checkpoint.save(folder .. "one", { x = neap.ones(4) })
  neap.checkpoint.save(folder .. "other", { x = neap.zeros(4) })
  path = folder .. (rank == 1 and "one" or "other")
  expect.error(function() neap.checkpoint.resume(path, {}) end, "the ranks differ", "checksum")
  if rank == 1 then
    local file = assert(io.open(path, "r+b"))
    assert(file:seek("end", -1) and file:write "\0" and file:close())
  end
  expect.error(function() neap.checkpoint.resume(path, {}) end, "one: it is damaged")
end)
