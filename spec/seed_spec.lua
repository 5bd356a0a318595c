local gpu = require "spec.support.gpu"
local neap = require "neap"
local process = require "spec.support.process"

local TRAINING = [[
  local neap = require "neap"
  neap.seed(%d)
  local device = %q
  local model = neap.models.GPT2 {
    vocab = 65, context = 64, layers = 2, width = 64, heads = 2, dropout = 0.1, device = device,
  }
  local opt, tokens = neap.optim.AdamW(model:parameters()), neap.randint(1, 65, { 999 }):to(device)
  for _ = 1, 4 do
    local ids, targets = neap.data.windows(tokens, 8, 64)
    local loss = neap.autocast("bfloat16", model, ids):cross_entropy(targets)
    opt:zero_grad()
    loss:backward()
    neap.optim.clip_grad_norm(model:parameters(), 1)
    opt:step()
    print(("%%a"):format(loss:item()))
  end
]]

local function losses(seed, device)
  local output, status = process.run { "-e", TRAINING:format(seed, device) }
  assert.equal(0, status, output)
  assert.equal(4, select(2, output:gsub("0x", "")), output)
  return output
end

describe("a seed", function()
  it("restarts the draws, each of which is new", function()
    local function draws(seed)
      neap.seed(seed)
      return { neap.rand(3):totable(), neap.rand(3):totable() }
    end
    assert.same(draws(5), draws(5))
    assert.are_not.same(draws(5), draws(5 + 2 ^ 32))
    assert.are_not.same(unpack(draws(5)))
  end)

  it("gives the same draws for any number of threads", function()
    local script = [[print(require("neap").randn(100001)[{ { 1, -1, 10000 } }])]]
    local alone, status = process.run({ "-e", script }, { NEAP_THREADS = 1 })
    assert.equal(0, status, alone)
    assert.equal(alone, (process.run({ "-e", script }, { NEAP_THREADS = 3 })))
  end)

  it("gives two processes the same losses", function()
    local first = losses(1, "cpu")
    assert.equal(first, losses(1, "cpu"))
    assert.are_not.equal(first, losses(2, "cpu"))
  end)
end)

describe("a seed #cuda", function()
  if not gpu.device then return pending(gpu.absent) end
  it(
    "gives two processes the same losses",
    function() assert.equal(losses(1, gpu.device), losses(1, gpu.device)) end
  )
end)
