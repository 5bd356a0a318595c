-- 50 steps of bench/train.lua's tiny model in float32, beside the CPU's. A software device takes
-- seconds for a step of the whole batch, so it has a small one, and one run has both kinds of step.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local neap = require "neap"

local DEVICE, STEPS = "vulkan", 50

-- `is_compiled` is given the number of a step.
local function losses(device, batch_size, context, is_compiled)
  neap.seed(1)
  local model = neap.models.Qwen3 { layers = 4, width = 128, heads = 4, hidden = 384, vocab = 65 }
  local parameters = model:to(device):parameters()
  local batches = neap.randint(1, 65, { 8, 2, batch_size, context }):to(device)
  local opt, found = neap.optim.AdamW(parameters, { lr = 3e-4 }), {}
  local function step(batch)
    opt:zero_grad()
    local loss = neap.cross_entropy(model(batch[1]), batch[2])
    loss:backward()
    neap.optim.clip_grad_norm(parameters, 1)
    opt:step()
    return loss:detach()
  end
  local compiled = neap.compile(step)
  for i = 1, STEPS do
    found[i] = (is_compiled(i) and compiled or step)(batches[i % #batches + 1]:clone()):item()
  end
  return found
end

local function never() return false end

describe("the tiny model #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end

  it("trains with the CPU's losses, eager and compiled", function()
    local batch_size, context, runs = 12, 64, { never, function() return true end }
    if capabilities(DEVICE).is_software then
      batch_size, context, runs = 1, 8, { function(i) return i > STEPS / 2 end }
    end
    local wanted = losses("cpu", batch_size, context, never)
    assert.is_true(wanted[STEPS] < wanted[2] - 0.1) -- on the same batch
    for _, is_compiled in ipairs(runs) do
      for i, loss in ipairs(losses(DEVICE, batch_size, context, is_compiled)) do
        assert.near(wanted[i], loss, 1e-4, "step " .. i)
      end
    end
  end)
end)
