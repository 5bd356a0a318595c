-- Muon: momentum for matrices, with each step made nearly orthogonal.
local absent = require "neap.base.absent"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local neap = require "neap.ops"
local optimizer = require "neap.optim.optimizer"
local stepwise = require "neap.optim.stepwise"

---What the learning rate is multiplied by, for a matrix of this shape.
---@type table<string, fun(rows: integer, columns: integer): number>
local ADJUSTMENTS = {
  original = function(rows, columns) return math.sqrt(math.max(1, rows / math.max(columns, 1))) end,
  match_rms_adamw = function(rows, columns) return 0.2 * math.sqrt(math.max(rows, columns)) end,
}

---Brings the singular values of each matrix near 1, by Newton-Schulz steps. They tolerate rounding,
---so a GPU does them in bfloat16.
---@param matrix Tensor or a stack of them
---@param group ParameterGroup
---@return Tensor
local function orthogonalise(matrix, group)
  local a, b, c = unpack(group.ns_coefficients)
  local is_tall = matrix:size(-2) > matrix:size(-1)
  local norm = matrix:norm({ -2, -1 }, { keepdim = true })
  local x = (is_tall and matrix:transpose(-2, -1) or matrix) / norm:clamp(group.eps)
  if capabilities(x.device).has_fast_half and x.dtype == "float32" then x = x:to "bfloat16" end
  for _ = 1, group.ns_steps do
    local gram = x:matmul_bt(x)
    x = gram:matmul_bt(gram, { scale = c }):add_(gram * b):matmul(x):add_(x * a)
  end
  return (is_tall and x:transpose(-2, -1) or x):to(matrix.dtype)
end

---@type Formula
local function descend(weight, grad, lr, state, group, parameter)
  local momentum = group.momentum
  local fresh = grad * (1 - momentum)
  local average = state.momentum_buffer:mul_(momentum):add_(fresh)
  local direction = group.nesterov and fresh:add_(average * momentum) or average
  local whole = absent.join(parameter, direction) or direction
  local step = neap.autocast("float32", orthogonalise, whole, group)
  local adjustment = ADJUSTMENTS[group.adjust_lr_fn](whole:size(-2), whole:size(-1))
  if group.weight_decay > 0 then weight:mul_(1 - lr * group.weight_decay) end
  weight:sub_((absent.part(parameter, step) or step) * (lr * adjustment))
end

---@param group ParameterGroup
local function check_group(group)
  if not ADJUSTMENTS[group.adjust_lr_fn] then
    local format = "adjust_lr_fn is '%s'; it must be 'original' or 'match_rms_adamw'"
    check.fail("Muon", format, group.adjust_lr_fn)
  elseif #group.ns_coefficients ~= 3 then
    check.fail("Muon", "ns_coefficients must be 3 numbers, not %d", #group.ns_coefficients)
  end
  for i = 1, 3 do
    check.argument("Muon", "each of ns_coefficients", "number", group.ns_coefficients[i])
  end
  for _, weight in ipairs(group.params) do
    if weight.ndim ~= 2 and weight.ndim ~= 3 then
      local format =
        "a parameter has shape %s; Muon takes matrices and stacks of them, so give the rest to AdamW"
      check.fail("Muon", format, check.shape_text(weight.shape))
    end
  end
end

return {
  Muon = optimizer {
    name = "Muon",
    options = {
      lr = { "amount", 1e-3 },
      weight_decay = { "amount", 0.1 },
      momentum = { "share", 0.95 },
      nesterov = true,
      ns_coefficients = { "table", { 3.4445, -4.775, 2.0315 } },
      eps = { "amount", 1e-7 },
      ns_steps = { "count", 5 },
      adjust_lr_fn = "original",
    },
    slots = { "momentum_buffer" },
    needs_whole = true,
    check = check_group,
    update = stepwise(descend),
  },
}
