-- Holds whole training steps on the GPU to the CPU.
local compare = require "spec.support.compare"
local gpu = require "spec.support.gpu"
local neap = require "neap"

local CONFIGS = {
  GPT2 = { vocab = 65, context = 80, layers = 2, width = 128, heads = 2 },
  Qwen3 = { vocab = 65, layers = 2, width = 96, heads = 4, kv_heads = 2, head_dim = 32 },
}

-- Returns the loss of each step, and the gradients of the first.
local function train(name, precision, device)
  neap.seed(1)
  local model = neap.models[name](CONFIGS[name]):to(device)
  local ids = neap.randint(1, 65, { 2, 78 }):to(device)
  local opt, losses, grads = neap.optim.AdamW(model:parameters()), {}, {}
  for step = 1, 3 do
    local logits = neap.autocast(precision, model, ids:narrow(2, 1, 77))
    local loss = neap.cross_entropy(logits, ids:narrow(2, 2, 77))
    opt:zero_grad()
    loss:backward()
    for _, entry in ipairs(step == 1 and model:named_parameters() or {}) do
      grads[entry[1]] = entry[2].grad:clone()
    end
    neap.optim.clip_grad_norm(model:parameters(), 1)
    opt:step()
    losses[step] = loss:item()
  end
  return losses, grads
end

describe("models #cuda", function()
  if not gpu.device then return pending(gpu.absent) end

  for _, name in ipairs { "GPT2", "Qwen3" } do
    for precision, tolerance in pairs { float32 = 1e-4, bfloat16 = 0.05 } do
      it(("%s trains as on the CPU in %s"):format(name, precision), function()
        local wanted_losses, wanted = train(name, precision, "cpu")
        local losses, grads = train(name, precision, gpu.device)
        for key, grad in pairs(wanted) do
          compare.tensors("the gradient of " .. key, grads[key], grad, tolerance)
        end
        compare.tensors("the loss", neap.tensor(losses), neap.tensor(wanted_losses), tolerance / 10)
      end)
    end

    it(name .. " gives the same bits twice", function()
      local first_losses, first = train(name, "bfloat16", gpu.device)
      local losses, grads = train(name, "bfloat16", gpu.device)
      for key, grad in pairs(first) do
        compare.tensors("the gradient of " .. key, grads[key], grad, 0)
      end
      assert.same(first_losses, losses)
    end)
  end
end)
