-- The time of one training step of a model written as users write them, as one line of JSON.
--
--   luajit bench/zoo/run.lua MODEL eager|best [--small] [--profile] [--models FILE]
--
-- --small is a size in float32 for the CPU. FILE is models.lua unless another is named.
local ffi = require "ffi"

ffi.cdef "int clock_gettime(int clock, long *time);"

---@return number seconds on the clock of `neap.clock`, which cannot time its own loading
local function now()
  local time = ffi.new "long[2]"
  ffi.C.clock_gettime(1, time)
  return tonumber(time[0]) + 1e-9 * tonumber(time[1])
end

local started = now()

local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local args = flags.read "<model> <eager|best> [--small] [--profile] [--models FILE]"
local name, mode, small = args[1], args[2], args.small or false
local models = dofile(args.models or (arg[0]:match "^(.*)/" or ".") .. "/models.lua")
if not models[name] then
  flags.quit("the model must be %s, not '%s'", require("neap.base.check").key_list(models), name)
end
local device = small and "cpu" or "cuda"
local usable, device_name = pcall(neap.device_name, device)
if not usable then
  flags.quit("%s; --small runs on the CPU", device_name:match "device_name: (.*)")
end

neap.seed(1)
-- A case gives a module whose forward returns the loss, its inputs, and perhaps its own update.
local model, inputs, make_update = models[name](small, device)
model:to(device)
local parameters, count = model:parameters(), 0
for _, parameter in ipairs(parameters) do
  if parameter.ndim > 1 then neap.nn.init.normal_(parameter, { std = 0.02 }) end
  count = count + parameter:numel()
end
local update = make_update and make_update(parameters)
if not update then
  local opt = neap.optim.AdamW(parameters, { lr = 3e-4 })
  function update()
    neap.optim.clip_grad_norm(parameters, 1)
    opt:step()
  end
end

---@return Tensor
local function step()
  model:zero_grad()
  local loss = neap.autocast(small and "float32" or "bfloat16", model, unpack(inputs))
  loss:backward()
  update()
  return loss:detach()
end
if mode == "best" then
  neap.deterministic(false)
  step = neap.compile(step)
end

local first_loss = step():item()
local first_step_s = now() - started
for _ = 1, 3 do
  step()
end
local rounds, loss = {}, nil
for round = 1, 5 do
  neap.synchronize()
  local begin = now()
  for _ = 1, 4 do
    loss = step()
  end
  neap.synchronize()
  rounds[round] = (now() - begin) / 4
end
table.sort(rounds)

local report = table.concat({
  ('"model": "%s", "mode": "%s", "neap": "%s"'):format(name, mode, neap.version),
  ('"device": "%s", "parameters": %d'):format(device_name, count),
  ('"step_ms": %.3f, "first_step_s": %.2f'):format(rounds[3] * 1e3, first_step_s),
  ('"first_loss": %.3f, "last_loss": %.3f'):format(first_loss, loss:item()),
  '"peak_gib": ' .. (small and "null" or ("%.2f"):format(neap.memory(device).peak / 2 ^ 30)),
}, ", ")
print("{" .. report .. "}")

if args.profile then neap.profile(step) end
