-- `neap doctor`: what this copy of neap can use, and whether it works.
local core = require "neap.core"
local ffi = require "ffi"
local neap = require "neap"
local system = require "neap.base.system"

-- Those that are opened on first use: name, files, Debian's package, and what needs it.
local LIBRARIES = {
  { "OpenBLAS", "libopenblas.so.0", "libopenblas0", "matrix products on the CPU" },
  { "Oniguruma", "libonig.so.5", "libonig5", "tokenizers" },
  {
    "utf8proc",
    "libutf8proc.so.3 libutf8proc.so.2",
    "libutf8proc-dev",
    "tokenizers that normalise",
  },
  { "libedit", "libedit.so.2 libedit.so.0", "libedit2", "line editing" },
  { "cairo", "libcairo.so.2", "libcairo2", "plots as PNG" },
}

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
  for _, library in ipairs(LIBRARIES) do
    local name, files, package, use = unpack(library)
    local state = ("absent: install %s for %s"):format(package, use)
    for file in files:gmatch "%S+" do
      if pcall(ffi.load, file) then state = file end
    end
    say(name, "%s", state)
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
