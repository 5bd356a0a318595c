-- Attention at sizes where a block that stays on its SM takes many tiles.
local gpu = require "spec.support.gpu"
local neap = require "neap"

-- Batch, heads, heads of keys, queries, keys and width. With `growth`, later keys score far higher.
local CASES = {
  { 9, 15, 15, 500, 500, 64 },
  { 33, 8, 4, 256, 256, 128 },
  { 70, 6, 3, 65, 130, 40 },
  { 3, 20, 5, 517, 300, 96 },
  { 2, 3, 3, 700, 700, 64, growth = 12 },
  { 2, 2, 1, 130, 900, 128, growth = 12 },
}

local function with_gradients(q, k, v, upstream, attend)
  local inputs = { q:detach(), k:detach(), v:detach() }
  for _, x in ipairs(inputs) do
    x.requires_grad = true
  end
  local y = attend(unpack(inputs))
  return { y:detach(), unpack(neap.gradients(y, inputs, { upstream = upstream })) }
end

local function by_formula(q, k, v, causal)
  local sharers, queries, keys = q:size(2) / k:size(2), q:size(3), k:size(3)
  local scores = q:matmul(k:repeat_interleave(sharers, 2):transpose(3, 4)) * q:size(4) ^ -0.5
  local sees = neap.ones({ queries, keys }, { device = q.device })
  if causal then sees = sees:tril { diagonal = keys - queries } end
  local weights = scores:masked_fill(sees:eq(0), -1e30):softmax(-1) * sees
  return weights:matmul(v:repeat_interleave(sharers, 2))
end

describe("long attention #cuda", function()
  if not gpu.device then return pending(gpu.absent) end

  local function check(case, dtype, causal)
    local batch, heads, shared, queries, keys, width = unpack(case)
    local function draw(count, rows)
      return neap.randn({ batch, rows, count, width }, { device = gpu.device }):transpose(2, 3)
    end
    local sizes = neap.linspace(1, case.growth or 1, keys, { device = gpu.device }):unsqueeze(2)
    local narrow =
      { draw(heads, queries), draw(shared, keys) * sizes, draw(shared, keys), draw(heads, queries) }
    local wide = {}
    for i, x in ipairs(narrow) do
      narrow[i] = x:to(dtype)
      wide[i] = narrow[i]:to "float32"
    end
    narrow[5] = function(q, k, v) return neap.attention(q, k, v, { causal = causal }) end
    wide[5] = function(q, k, v) return by_formula(q, k, v, causal) end
    local got, again = with_gradients(unpack(narrow)), with_gradients(unpack(narrow))
    for i, wanted in ipairs(with_gradients(unpack(wide))) do
      local off = (got[i] - wanted):norm():item() / wanted:norm():item()
      local name = ("result %d of %s"):format(i, table.concat(case, " x "))
      assert(off < (dtype == "float16" and 3e-3 or 2e-2), ("%s is off by %g"):format(name, off))
      assert(got[i]:eq(again[i]):all():item(), name .. " varies")
    end
  end

  for _, dtype in ipairs { "bfloat16", "float16" } do
    it("gives the formula's values and gradients in " .. dtype .. ", twice alike", function()
      neap.seed(1)
      for _, case in ipairs(CASES) do
        neap.scope(check, case, dtype, true)
        neap.scope(check, case, dtype, false)
      end
    end)
  end
end)
