-- The time of per-example gradients of an MLP by vmap, eager and compiled. Its peer is torch_vmap.py.
--
--   luajit bench/vmap.lua [DEVICE]
local neap = require "neap"

local nn, device = neap.nn, arg[1] or "cpu"

---The widths of the layers, the examples, and the rows of each example if it has several.
---@type { [1]: integer[], [2]: integer, [3]: integer? }[]
local CASES = {
  { { 32, 64, 64, 10 }, 64 },
  { { 784, 256, 256, 10 }, 128 },
  { { 256, 256, 256, 10 }, 64, 32 },
  device ~= "cpu" and { { 1024, 1024, 1024, 10 }, 256 } or nil,
}

---@param fn fun(): Tensor[]
---@return number milliseconds at best
local function time(fn)
  local best, calls = math.huge, device == "cpu" and 2 or 10
  for _ = 1, 12 do
    neap.synchronize()
    local begin = neap.clock()
    for _ = 1, calls do
      for _, grad in ipairs(fn()) do
        grad:free()
      end
    end
    neap.synchronize()
    best = math.min(best, (neap.clock() - begin) / calls)
  end
  return best * 1e3
end

for _, case in ipairs(CASES) do
  local widths, examples, rows = unpack(case)
  local model = nn.Sequential(
    nn.Linear(widths[1], widths[2]),
    nn.ReLU(),
    nn.Linear(widths[2], widths[3]),
    nn.ReLU(),
    nn.Linear(widths[3], widths[4])
  ):to(device)
  local parameters = model:parameters()
  local x = neap.randn(rows and { examples, rows, widths[1] } or { examples, widths[1] }):to(device)
  local labels = neap.randint(1, widths[4], { examples, rows }):to(device)
  local each = neap.vmap(
    function(input, label) return neap.gradients(model(input):cross_entropy(label), parameters) end
  )
  local compiled = neap.compile(each)
  print(
    ('{"widths": [%s], "examples": %d, "rows": %d, "eager_ms": %.4f, "compiled_ms": %.4f}'):format(
      table.concat(widths, ", "),
      examples,
      rows or 1,
      time(function() return each(x, labels) end),
      time(function() return compiled(x, labels) end)
    )
  )
  io.stdout:flush()
end
