-- Holds Adam and clipping on the GPU to the CPU.
local compare = require "spec.support.compare"
local dtypes = require "spec.support.dtypes"
local gpu = require "spec.support.gpu"
local neap = require "neap"
local trials = require "spec.support.trials"

local optim = neap.optim

-- Odd and tiny sizes, one over many blocks, and more tensors than one launch takes.
local SHAPES = { {}, { 0 }, { 1 }, { 7 }, { 33, 65 }, { 4096 }, { 150001 } }
for size = 1, 140 do
  table.insert(SHAPES, { size })
end

local function draw(shape, dtype, device) return neap.randn(shape, { dtype = dtype }):to(device) end

local function parameters(dtype, device)
  neap.seed(1)
  local list = {}
  for i, shape in ipairs(SHAPES) do
    list[i] = neap.nn.parameter(draw(shape, dtype, device))
  end
  table.insert(list, neap.nn.parameter(draw({ 1001 }, dtype, device):narrow(1, 2, 1000)))
  table.insert(list, neap.nn.parameter(draw({ 9, 5 }, dtype, device):t()))
  return list
end

local function give_gradients(list)
  for _, weight in ipairs(list) do
    weight.grad = draw(weight.shape, weight.dtype, weight.device)
  end
end

local function compare_lists(what, got, wanted)
  for key, x in pairs(wanted) do
    local name = ("%s %s of shape [%s]"):format(what, key, table.concat(x.shape, ", "))
    compare.tensors(name, got[key], x, 4 * dtypes.tolerance(x.dtype))
  end
end

local function train(name, dtype, device)
  local list = parameters(dtype, device)
  -- The decay's product is exact: where it cancels a gradient, a fused sum would take another step.
  local opt = optim[name](list, { weight_decay = 0.125, betas = { 0.8, 0.95 } })
  for step = 1, 3 do
    opt.lr = 0.1 * step
    give_gradients(list)
    opt:step()
  end
  return list, opt:state_dict()
end

local function clip(limit, dtype, device)
  local list, grads = parameters(dtype, device), {}
  give_gradients(list)
  local norm = optim.clip_grad_norm(list, limit)
  for i, weight in ipairs(list) do
    grads[i] = weight.grad
  end
  return grads, { norm = norm }
end

local function try_dtypes(name, what, run, argument)
  trials(function(try)
    for _, dtype in ipairs(dtypes.list "float") do
      try(name, dtype, function()
        local tensors, others = run(argument, dtype, "cpu")
        local gpu_tensors, gpu_others = run(argument, dtype, gpu.device)
        compare_lists(what, gpu_tensors, tensors)
        compare_lists("the", gpu_others, others)
      end)
    end
  end)
end

describe("optimizers #cuda", function()
  if not gpu.device then return pending(gpu.absent) end

  for _, name in ipairs { "AdamW", "Adam" } do
    it(name .. " matches the CPU", function() try_dtypes(name, "parameter", train, name) end)
  end

  for _, limit in ipairs { 100, 1e4 } do
    it(
      "clip_grad_norm matches the CPU at a limit of " .. limit,
      function() try_dtypes("clip_grad_norm", "gradient", clip, limit) end
    )
  end
end)
