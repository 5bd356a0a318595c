-- The time of sparse products. bench/torch_sparse.py prints the same rows for PyTorch.
--
--   luajit bench/sparse.lua [DEVICE] [PATTERN]
--
-- PATTERN picks rows by name, and NEAP_THREADS sets the number of threads. A square CSR matrix has
-- 16 entries a row at random columns: in every row if it is even, and on average if it is skewed,
-- when its first rows hold most of them. It is multiplied by a vector, by a dense matrix, by an even
-- sparse one, or is the pattern of a sampled product. Each figure is the best of the runs that fit
-- in a thirtieth of a second, with a wait for the device after each 10 dense products on a GPU.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local given = flags.read "[<device>] [<pattern>]"
local device, pattern = given[1] or "cpu", given[2] or ""
local SIZES = device == "cpu" and { 2000, 50000 } or { 20000, 500000 }
local SIDES = { "vector", "matrix 8", "matrix 128", "sampled 64", "sparse" }

---@param n integer
---@param power number
---@param dtype string
---@return SparseMatrix
local function matrix(n, power, dtype)
  local places = neap.arange(0, 16 * n - 1, { dtype = "float64", device = device }) / (16 * n)
  local rows = (places:pow(power) * n):floor():to "int64" + 1
  local indices = neap.stack { rows, neap.randint(1, n, { 16 * n }, { device = device }) }
  local values = neap.randn(16 * n, { dtype = dtype, device = device })
  return neap.sparse_coo_tensor(indices, values, { n, n }):to_sparse_csr()
end

---@param work function
---@param calls integer
---@param tidy function? called between runs
---@return number
local function seconds(work, calls, tidy)
  local best, runs, stop = math.huge, 0, neap.clock() + 1 / 30
  while runs < 3 or neap.clock() < stop do
    local begin = neap.clock()
    for _ = 1, calls do
      work()
    end
    neap.synchronize()
    best, runs = math.min(best, neap.clock() - begin), runs + 1
    if tidy then tidy() end
  end
  return best / calls
end

---@param a SparseMatrix
---@param side string
---@return number
local function measure(a, side)
  local n, width, like = a:size(1), tonumber(side:match "%d+"), { dtype = a.dtype, device = device }
  if side == "sparse" then
    local other = matrix(n, 1, a.dtype)
    return seconds(function() a:matmul(other) end, 1, collectgarbage)
  end
  local b, calls = neap.randn({ n, width }, like), device == "cpu" and 1 or 10
  if side:find "sampled" then
    return seconds(function() neap.sparse.sampled_addmm(a, b, b:t()):values():free() end, calls)
  end
  return seconds(function()
    (a:matmul(b) --[[@as Tensor]]):free()
  end, calls)
end

for _, dtype in ipairs { "float32", "float64" } do
  for _, n in ipairs(SIZES) do
    for _, kind in ipairs { "even", "skewed" } do
      local a = matrix(n, kind == "even" and 1 or 3, dtype)
      for _, side in ipairs(SIDES) do
        local row = ("%s %d %s %s"):format(dtype, n, kind, side)
        if row:find(pattern) then
          print(("%-40s%12.1f us"):format(row, 1e6 * neap.scope(measure, a, side)))
          io.stdout:flush()
        end
      end
    end
  end
end
