-- Turns a formula for one parameter into an optimizer's `update`.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local dtype = require "neap.base.dtype"

---Changes `weight` in place. The three tensors are float32, or float64 for a parameter that is.
---@alias Formula fun(weight: Tensor, grad: Tensor, lr: Tensor, state: table<string, Tensor>, group: ParameterGroup, parameter: Tensor)

---@param formula Formula
---@param entry Entry
---@param lr Tensor
---@param group ParameterGroup
local function update(formula, entry, lr, group)
  local weight, master = entry.weight, entry.state.master
  local wide = dtype.compute(weight.dtype)
  if master then -- a weight that no longer rounds from it was changed from outside, and replaces it
    master:copy_(core.ops.where(master:to(weight.dtype):eq(weight), master, weight))
  end
  local working = master or weight:to(wide)
  local grad = entry.grad
  if capabilities(weight.device).has_streams then -- behind a fault, the gradient may be anything
    local is_sound = core.ops.is_sound(grad)
    grad = core.ops.where(is_sound, grad, 0)
    lr = core.ops.where(is_sound, lr:to(dtype.widest(weight.device)), 0)
  end
  formula(working, grad:to(wide), lr:to(wide), entry.state, group, entry.parameter)
  if not rawequal(working, weight) then weight:copy_(working) end
end

---@param formula Formula
---@return fun(group: ParameterGroup, entries: Entry[], rate: fun(device: string): Tensor)
return function(formula)
  return function(group, entries, rate)
    for _, entry in ipairs(entries) do
      core.keep(core.mark(), update(formula, entry, rate(entry.weight.device), group))
    end
  end
end
