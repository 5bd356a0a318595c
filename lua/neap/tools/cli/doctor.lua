-- `neap doctor`: what this copy of neap can use, and whether it works.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local libraries = require "neap.base.libraries"
local neap = require "neap"
local system = require "neap.base.system"

---@param subject string
---@param format string
---@param ... any
local function say(subject, format, ...) print(("%-10s %s"):format(subject, format:format(...))) end

---Fits a linear layer, with a step that runs as it is and then compiled.
---@param device string
local function self_test(device)
  local x, layer = neap.randn(64, 4, { device = device }), neap.nn.Linear(4, 1):to(device)
  local y, opt = x:sum(2, { keepdim = true }), neap.optim.SGD(layer:parameters(), { lr = 0.2 })
  local function step()
    local loss = neap.mse_loss(layer(x), y)
    opt:zero_grad()
    loss:backward()
    opt:step()
    return loss
  end
  local first, compiled = step():item(), neap.compile(step)
  for _ = 1, 50 do
    compiled()
  end
  local last = step():item()
  assert(last < first / 1000, ("the loss went from %g to %g"):format(first, last))
end

---@param device string
---@return string
local function describe_vulkan(device)
  local can, _, model, _, bytes = capabilities(device), core.describe(device)
  local shaders = assert(can.shaders)
  local parts = {
    model,
    can.is_software and "software" or "a GPU",
    ("%.0f GiB in pieces of up to %.1f"):format(bytes / 2 ^ 30, can.largest_allocation / 2 ^ 30),
    ("subgroups of %d"):format(shaders.warp),
    ("%d KiB shared"):format(shaders.shared_bytes / 1024),
  }
  local function note(has, what) table.insert(parts, (has and "" or "no ") .. what) end
  note(shaders.has_float64, "float64")
  note(shaders.has_float16, "float16 arithmetic")
  note(shaders.has_dot, "integer dot products")
  for _, dtype in ipairs { "float16", "bfloat16" } do
    local shape = shaders.matrices[dtype]
    note(shape, dtype .. " matrices" .. (shape and " of " .. table.concat(shape, "x") or ""))
  end
  return table.concat(parts, ", ")
end

---@param devices string[] gets those that neap can use
local function list_vulkan(devices)
  local count, reason = core.gpus "vulkan"
  if count == 0 then say("vulkan", "absent: %s", reason) end
  for i = 1, count do
    local ok, text = pcall(describe_vulkan, "vulkan:" .. i)
    say("vulkan:" .. i, "%s", ok and text or "unusable: " .. (text:match "device: (.*)" or text))
    if ok then devices[#devices + 1] = "vulkan:" .. i end
  end
end

---@return boolean ok whether every device passed
return function()
  say("neap", "%s, in %s", neap.version, system.root:sub(2, -2))
  say("Lua", "%s on %s %s", jit.version, jit.os, jit.arch)
  say("cpu", "%d threads (NEAP_THREADS), %s", core.threads(), select(2, core.describe "cpu"))
  local devices, has_cuda, reason = { "cpu" }, neap.cuda.available()
  if not has_cuda then say("cuda", "absent: %s", reason) end
  for i = 1, neap.cuda.device_count() do
    devices[i + 1] = "cuda:" .. i
    local ok, problem, model, capability, bytes = pcall(core.describe, devices[i + 1])
    local text = ok and ("%s, sm_%d, %.0f GiB"):format(model, capability, bytes / 2 ^ 30)
    say(devices[i + 1], "%s", text or problem)
  end
  list_vulkan(devices)
  for _, row in ipairs(libraries.ALL) do
    local library, state = libraries.find(row[1])
    say(row[1], library and "%s" or "absent: %s", state)
  end
  local mpi = package.searchpath("neap.mpi", package.cpath)
  say("MPI", "%s", mpi or "absent: install libopenmpi-dev and build again, for several ranks")
  local passed = true
  for _, device in ipairs(devices) do
    local ok, problem = pcall(self_test, device)
    say("self-test", "%s %s", device, ok and "passed" or "FAILED: " .. tostring(problem))
    passed = passed and ok
  end
  return passed
end
