-- Batching rules for norms, cross-entropy, rotary positions and attention.
local Batch = require "neap.transforms.batch"
local core = require "neap.core"
local fused = require "neap.ops.fused_attention"

local ops = core.ops

---@type table<string, BatchRule>
local rules = {}

local EACH_LOSS, MEAN_LOSS = 0, 1 -- as in src/ops/variants.h

function rules.rms_norm(b, x, weight, eps)
  if not b:has(weight) then return ops.rms_norm(b:all(x), weight, eps) end
  local y, stats = ops.rms_norm(x:to(b.compute), nil, eps)
  return b:all(y * weight), b:all(stats)
end

function rules.layer_norm(b, x, weight, bias, eps)
  if not (b:has(weight) or b:has(bias)) then return ops.layer_norm(b:all(x), weight, bias, eps) end
  local y, stats = ops.layer_norm(x:to(b.compute), nil, nil, eps)
  if weight then y = y * weight end
  return b:all(bias and y + bias or y), b:all(stats)
end

-- The kernel would add up the weight's and the bias's gradients over all the examples.
for name, centres in pairs { rms_norm_backward = false, layer_norm_backward = true } do
  rules[name] = function(b, x, upstream, weight, stats, affine)
    local g, gain = upstream, weight
    if b:has(weight) then
      g, gain = upstream:to(b.compute) * weight, nil
    end
    local dx = ops[name](b:all(x), b:all(g), gain, b:joined(stats), false)
    local width = x:size(-1)
    if not affine then return dx, ops.empty(b.compute, x.device, b.size, 0, width) end
    x, upstream = x:reshape(#stats, width), upstream:reshape(#stats, width):to(b.compute)
    local unit = (centres and x - stats:narrow(2, 1, 1) or x) * stats:narrow(2, 2, 1)
    local sums =
      { (upstream * unit):sum(1, { keepdim = true }), upstream:sum(1, { keepdim = true }) }
    return dx, b:all(ops.cat(sums, 1))
  end
end

-- The last row of `stats` has the factor that the reduction gave each loss: one for each example.
function rules.cross_entropy(b, logits, targets, ignore, reduction, smoothing)
  local rows = targets:numel()
  local losses, stats =
    ops.cross_entropy(b:all(logits), b:all(targets), ignore, EACH_LOSS, smoothing)
  local factor = ops.full(1, b.compute, logits.device, b.size)
  if reduction ~= EACH_LOSS then losses = losses:reshape(b.size, rows):sum(2) end
  if reduction == MEAN_LOSS then
    factor = factor / b:all(targets:to("int64"):ne(ignore):sum()):clamp(1)
    losses = losses * factor
  end
  local last = factor:view(b.size, 1, 1):expand(b.size, 1, 2)
  return losses, ops.cat({ stats:narrow(1, 1, b.size * rows):view(b.size, rows, 2), last }, 2)
end

function rules.cross_entropy_backward(b, logits, targets, stats, upstream, ignore, _, smoothing)
  local g = (upstream * stats[-1][1]):expand(targets.shape)
  local rows = b:joined(stats:narrow(1, 1, #stats - 1))
  stats = ops.cat({ rows, ops.full(1, rows.dtype, rows.device, 1, 2) }, 1)
  logits, targets = b:all(logits), b:all(targets)
  return ops.cross_entropy_backward(logits, targets, stats, b:all(g), ignore, EACH_LOSS, smoothing)
end

-- With angles of their own, the examples follow each other as positions.
function rules.rope(b, x, angles, ...)
  if not b:has(angles) then return ops.rope(b:all(x), angles, ...) end
  local at = x.ndim - 1
  local turned = ops.rope(Batch.moved(b:all(x), 1, at):flatten(at, at + 1), b:joined(angles), ...)
  return Batch.moved(turned:unflatten(at, b.size, #angles), at, 1)
end

-- The rules below make the squares again, for the mask of all the examples, and never read these.
function rules.attention_squares(b, mask, documents)
  return ops.empty("uint8", (mask or documents).device, b:shape(b.results[1].shape))
end

---The operands of attention, with the examples' sequences as one batch.
---@param b BatchedCall
---@param settings number[]
---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param key Tensor?
---@param ... Tensor? the mask and the documents
---@return Tensor? ... those, and then the squares
local function operands(b, settings, q, k, v, key, ...)
  local function joined(x)
    if not x or #x == 1 and not b:has(x) then return x end
    return b:joined(x:expand(#q, unpack(x.shape, 2)))
  end
  local mask, documents = joined((select(1, ...))), joined((select(2, ...)))
  local squares = (mask or documents) and ops.attention_squares(mask, documents, settings)
  return b:joined(q), b:joined(k), b:joined(v), key and b:all(key)[1], mask, documents, squares
end

-- The kernel's dropout differs along its batch, so where the examples must agree it is written out,
-- and backward needs no `lse`.
function rules.attention(b, q, k, v, key, mask, documents, _, settings)
  if key and not b:has(key) then
    local y = fused.written_out(q, key, documents, settings)(q, k, v, nil, mask)
    return b:all(y), ops.full(0, b.compute, q.device, b:shape(b.results[2].shape))
  end
  local all = { operands(b, settings, q, k, v, key, mask, documents) }
  all[8] = settings
  return ops.attention(unpack(all, 1, 8))
end

---@param g Tensor
---@return Tensor
local function pass(g) return g end

---@param b BatchedCall
---@param formula function
---@param upstream Tensor
---@param inputs Tensor[] q, k, v and the mask, as the last, for as many gradients as are wanted
---@return Tensor ...
local function written_gradients(b, formula, upstream, inputs)
  local targets = {}
  for i, result in ipairs(b.results) do
    inputs[i] = core.link(inputs[i]:expand(result.shape), { inputs[i] }, pass)
    targets[i] = inputs[i]
  end
  core.set_modes(true)
  local y = formula(inputs[1], inputs[2], inputs[3], nil, inputs[4])
  core.set_modes(false)
  local grads = core.backward(y, upstream, false, false, targets)
  for i, grad in ipairs(grads) do
    grads[i] = b:all(grad)
  end
  return unpack(grads)
end

function rules.attention_backward(b, q, k, v, key, mask, documents, _, y, lse, upstream, settings)
  if key and not b:has(key) then
    local formula = fused.written_out(q, key, documents, settings)
    return written_gradients(b, formula, upstream, { q, k, v, mask })
  end
  local all = { operands(b, settings, q, k, v, key, mask, documents) }
  all[8], all[9], all[10], all[11] = b:joined(y), b:joined(lse), b:joined(upstream), settings
  return ops.attention_backward(unpack(all, 1, 11))
end

return rules
