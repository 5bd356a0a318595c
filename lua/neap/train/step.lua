-- A compiled training step whose batch comes in parts.
local check = require "neap.base.check"
local compiling = require "neap.compile"
local distributed = require "neap.distributed"
local optim = require "neap.optim"
local tape = require "neap.ops.tape"

---@alias neap.TrainStep fun(count: integer, part: fun(i: integer): ...): table<string, any>

---@param optimizers Optimizer[]
---@return Tensor[]
local function parameters_of(optimizers)
  local parameters = {}
  for _, opt in ipairs(optimizers) do
    for _, group in ipairs(opt.groups) do
      for _, parameter in ipairs(group.params) do
        parameters[#parameters + 1] = parameter
      end
    end
  end
  return parameters
end

---@param given Optimizer|Optimizer[]
---@param loss_of fun(...): Tensor, table<string, Tensor>?
---@param options { clip: number }
---@return neap.TrainStep
return function(given, loss_of, options)
  local optimizers = given.groups and { given } or given
  local has_peers = distributed.size() > 1

  ---@param totals table<string, Tensor>
  local function update(totals)
    for _, name in ipairs(has_peers and check.sorted_keys(totals) or {}) do
      totals[name] = distributed.all_reduce(totals[name], { op = "mean" })
    end
    totals.gradient_norm = optim.clip_grad_norm(parameters_of(optimizers), options.clip)
    for _, opt in ipairs(optimizers) do
      opt:step()
    end
  end

  -- The first part, the last and those between are a recording each, however many there are.
  local run_part = compiling.compile(function(before, is_last, share, ...)
    for _, opt in ipairs(before and {} or optimizers) do
      opt:zero_grad()
    end
    local loss, metrics = loss_of(...)
    check.argument("train.step", "the loss", "tensor", loss)
    loss = share and loss * share or loss
    tape.backward(loss, nil, false, not is_last)
    local totals = { loss = loss:detach() }
    for name, value in pairs(metrics or {}) do
      totals[name] = check.argument("train.step", name, "tensor", value):detach() * (share or 1)
    end
    for name, value in pairs(before or {}) do
      totals[name] = totals[name] + value
    end
    if is_last then update(totals) end
    return totals
  end)

  return function(count, part)
    check.argument("train.step", "the count of parts", "size", count)
    local totals = false ---@type table|false
    for i = 1, count do
      totals = run_part(totals, i == count, count > 1 and 1 / count, part(i))
    end
    return totals --[[@as table]]
  end
end
