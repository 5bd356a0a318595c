-- The objectives of preference tuning and of reinforcement learning, as formulas of log-probabilities.
local check = require "neap.base.check"
local neap = require "neap.ops"

local losses = {}

local SPREAD_EPS = 1e-4

---@param name string
---@param like Tensor
---@param others table<string, Tensor?>
local function check_shapes(name, like, others)
  local wanted = check.shape_text(like.shape)
  for _, key in ipairs(check.sorted_keys(others)) do
    local shape = check.shape_text(others[key].shape)
    if shape ~= wanted then check.fail(name, "%s has shape %s, not %s", key, shape, wanted) end
  end
end

---@param name string
---@param each Tensor
---@param count Tensor|number
---@param reduction string
---@return Tensor
local function reduce(name, each, count, reduction)
  if reduction == "none" then return each end
  if reduction ~= "mean" and reduction ~= "sum" then
    check.fail(name, "reduction must be 'mean', 'sum' or 'none', not %s", check.describe(reduction))
  end
  return reduction == "sum" and each:sum() or each:sum() / count
end

---@param chosen Tensor [N]: the log-probability of each whole reply
---@param rejected Tensor
---@param reference_chosen Tensor
---@param reference_rejected Tensor
---@param options { beta: number, reduction: string }
---@return Tensor loss
---@return Tensor margins [N] between the rewards that the model implies
function losses.dpo_loss(chosen, rejected, reference_chosen, reference_rejected, options)
  check_shapes("dpo_loss", chosen, {
    rejected = rejected,
    reference_chosen = reference_chosen,
    reference_rejected = reference_rejected,
  })
  local gains = (chosen - reference_chosen:detach()) - (rejected - reference_rejected:detach())
  local margins, count = gains * options.beta, math.max(chosen:numel(), 1)
  return reduce("dpo_loss", (-margins):softplus(), count, options.reduction), margins:detach()
end

---@param rewards Tensor [..., G], with a prompt's replies along the last dimension
---@return Tensor
function losses.advantages(rewards)
  if rewards.ndim == 0 or rewards:size(-1) < 2 then
    check.fail("advantages", "it needs at least two rewards in the last dimension")
  end
  local kept = { keepdim = true }
  local shifted = rewards - rewards:narrow(-1, 1, 1) -- so that equal rewards give exactly 0
  return (shifted - shifted:mean(-1, kept)) / (shifted:std(-1, kept) + SPREAD_EPS)
end

---@param log_probs Tensor [B, T]
---@param advantages Tensor [B] or [B, T]
---@param mask Tensor bool [B, T]: true at the replies' tokens
---@param options { old: Tensor?, reference: Tensor?, beta: number, epsilon: number, reduction: string }
---@return Tensor loss
---@return Tensor? divergence from the reference, reduced as the loss is
function losses.grpo_loss(log_probs, advantages, mask, options)
  local old, reference, epsilon = options.old or log_probs, options.reference, options.epsilon
  if
    advantages.ndim == log_probs.ndim - 1
    and advantages:numel() * log_probs:size(-1) == mask:numel()
  then
    advantages = advantages:unsqueeze(-1):expand(log_probs.shape)
  end
  local others = { advantages = advantages, mask = mask, old = old, reference = reference }
  check_shapes("grpo_loss", log_probs, others)
  if options.beta > 0 and not reference then check.fail("grpo_loss", "beta needs a reference") end
  local count, ratio = mask:sum():clamp(1), neap.where(mask, log_probs - old:detach(), 0):exp()
  local clipped = ratio:clamp(1 - epsilon, 1 + epsilon)
  local each = neap.where(mask, -neap.minimum(ratio * advantages, clipped * advantages), 0)
  if not reference then return reduce("grpo_loss", each, count, options.reduction) end
  local gap = neap.where(mask, reference:detach() - log_probs, 0)
  local divergence = gap:expm1() - gap
  return reduce("grpo_loss", each + divergence * options.beta, count, options.reduction),
    reduce("grpo_loss", divergence:detach(), count, options.reduction)
end

return losses
