-- The time of Fourier transforms. bench/torch_fft.py prints the same rows for PyTorch.
--
--   luajit bench/fft.lua [DEVICE] [PATTERN]
--
-- PATTERN picks rows by name, and NEAP_THREADS sets the number of threads. Each figure is the best
-- of the runs that fit in a twentieth of a second, with a wait for the device after each 10 calls
-- on a GPU. The energy of each spectrum is first compared with that of its signal.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local given = flags.read "[<device>] [<pattern>]"
local device, pattern = given[1] or "cpu", given[2] or ""
local CALLS = device == "cpu" and 1 or 10

-- A row has the function, the dtype, the shape and perhaps a dimension.
local file = assert(io.open((arg[0]:gsub("fft%.lua$", "fft_rows.txt"))))
local rows = file:read("*a"):match(device == "cpu" and "%[cpu%]\n([^[]*)" or "%[gpu%]\n([^[]*)")
file:close()

---@param work function
---@return number
local function seconds(work)
  local best, runs, stop = math.huge, 0, neap.clock() + 0.05
  while runs < 4 or neap.clock() < stop do
    local begin = neap.clock()
    for _ = 1, CALLS do
      work():free()
    end
    neap.synchronize()
    best, runs = math.min(best, neap.clock() - begin), runs + 1
  end
  return best / CALLS
end

---@param row string
local function measure(row)
  local name, dtype, sizes, dim = row:match "(%S+) (%S+) (%S+) ?(%S*)"
  local shape = {}
  for size in sizes:gmatch "%d+" do
    shape[#shape + 1] = tonumber(size)
  end
  local x, options = neap.randn(shape, { dtype = dtype, device = device }), { dim = tonumber(dim) }
  local transform = neap.fft[name]
  if name == "stft" then
    options = { hop_length = 160, window = neap.hann_window(400, { device = device }) }
    transform = function(samples, frames) return neap.stft(samples, 400, frames) end
  else
    local ratio = transform(x, { dim = options.dim, norm = "ortho" }):norm():item()
      / x:norm():item()
    assert(name:find "r" and ratio > 0.6 and ratio < 1.5 or math.abs(ratio - 1) < 1e-4, row)
  end
  print(("%-40s%12.1f us"):format(row, 1e6 * seconds(function() return transform(x, options) end)))
end

for row in rows:gmatch "[^\n]+" do
  if row:find(pattern) then neap.scope(measure, row) end
end
