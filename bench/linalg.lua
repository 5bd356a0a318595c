-- The time of svd, eigh and solve. bench/torch_linalg.py prints the same rows for PyTorch.
--
--   luajit bench/linalg.lua [DEVICE] [PATTERN] [SECONDS]
--
-- PATTERN picks rows by name, and NEAP_THREADS sets the number of threads. Each figure is the best
-- of the runs that fit in SECONDS (0.3), and of two at least. A run ends with a wait for the device. Each
-- result's residual is checked first.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local given = flags.read "[<device>] [<pattern>] [<seconds>]"
local device, pattern, seconds = given[1] or "cpu", given[2] or "", tonumber(given[3]) or 0.3
local linalg = neap.linalg

-- Each is a count of matrices, or none, and their size.
local SHAPES = { { 4 }, { 10000, 4 }, { 256, 32 }, { 64 }, { 16, 128 }, { 256 }, { 1024 } }

---@param name string
---@param work function
---@param residual fun(...: Tensor): Tensor relative to the operands
---@param calls integer in a run
local function row(name, work, residual, calls)
  if not name:find(pattern) then return end
  local off = residual(work()):abs():max():item()
  assert(off < (name:find "float64" and 1e-10 or 1e-2), ("%s is off by %g"):format(name, off))
  local best, runs, stop = math.huge, 0, neap.clock() + seconds
  while runs < 2 or neap.clock() < stop do
    local begin = neap.clock()
    neap.scope(function()
      for _ = 1, calls do
        work()
      end
      neap.synchronize()
    end)
    best, runs = math.min(best, neap.clock() - begin), runs + 1
  end
  print(("%-36s%14.2f us"):format(name, best * 1e6 / calls))
  io.stdout:flush()
end

for _, dtype in ipairs { "float32", "float64" } do
  for _, sizes in ipairs(SHAPES) do
    local shape, size = { unpack(sizes) }, sizes[#sizes]
    local b = neap.randn(shape, { dtype = dtype, device = device }):unsqueeze(-1)
    shape[#shape + 1] = size
    local a = neap.randn(shape, { dtype = dtype, device = device })
    local symmetric = a + a:adjoint()
    local title = (" %s, %s"):format(table.concat(shape, " x "), dtype)
    local calls = device == "cpu" and a:numel() <= 16 and 1000 or 1
    row(
      "svd" .. title,
      function() return linalg.svd(a) end,
      function(u, s, vh) return (u * s:unsqueeze(-2)):matmul(vh) - a end,
      calls
    )
    row(
      "eigh" .. title,
      function() return linalg.eigh(symmetric) end,
      function(w, v) return (v * w:unsqueeze(-2)):matmul(v:adjoint()) - symmetric end,
      calls
    )
    row(
      "solve" .. title,
      function() return linalg.solve(a, b) end,
      function(x) return (a:matmul(x) - b) / x:norm(-2, { keepdim = true }) end,
      calls
    )
  end
end
