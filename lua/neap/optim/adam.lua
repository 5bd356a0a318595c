-- Adam and AdamW, fused: one launch updates many parameters.
local check = require "neap.base.check"
local core = require "neap.core"
local optimizer = require "neap.optim.optimizer"
local rule = require "neap.rule"

rule.constant "adam"

local MOST_INPUTS = 6 * 42 -- of one launch, which takes 256 tensors in all

---@param name string
---@param decay number
---@param decoupled boolean
---@return fun(parameters: Tensor[]|ParameterGroup[], options: table?): Optimizer
local function adam(name, decay, decoupled)
  return optimizer {
    name = name,
    options = {
      lr = { "amount", 1e-3 },
      betas = { "table", { 0.9, 0.999 } },
      eps = { "amount", 1e-8 },
      weight_decay = { "amount", decay },
    },
    slots = { "exp_avg", "exp_avg_sq", "step" },
    check = function(group)
      for i = 1, 2 do
        if check.argument(name, "each beta", "share", group.betas[i]) == 1 or #group.betas ~= 2 then
          check.fail(name, "betas must be two numbers from 0 to under 1")
        end
      end
    end,
    update = function(group, entries, rate)
      local inputs, kind = {}, nil
      local function launch()
        if #inputs == 0 then return end
        local betas = group.betas
        core.ops.adam(
          rate(inputs[1].device),
          inputs,
          betas[1],
          betas[2],
          group.eps,
          group.weight_decay,
          decoupled
        )
        inputs = {}
      end
      for _, entry in ipairs(entries) do
        local state, weight = entry.state, entry.weight
        local packed = core.is_contiguous(weight) and weight or weight:clone()
        local this_kind = weight.device .. weight.dtype
        if this_kind ~= kind or #inputs == MOST_INPUTS then launch() end
        kind = this_kind
        local n = #inputs
        inputs[n + 1], inputs[n + 2], inputs[n + 3] = packed, entry.grad, state.exp_avg
        inputs[n + 4], inputs[n + 5], inputs[n + 6] =
          state.exp_avg_sq, state.step, state.master or false
        if not rawequal(packed, weight) then
          launch()
          weight:copy_(packed)
        end
      end
      launch()
    end,
  }
end

return { Adam = adam("Adam", 0, false), AdamW = adam("AdamW", 0.01, true) }
