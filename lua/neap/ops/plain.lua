-- The fused ops, written out in simpler ones. These forms give second derivatives, and serve where
-- no fused kernel does.
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local ops = core.ops

local plain = {}

local KEEP = { keepdim = true }

---@param x Tensor
---@return Tensor
local function wide(x) return x:to(dtype.compute(x.dtype)) end

---@param x Tensor
---@param weight Tensor?
---@param bias Tensor?
---@param eps number
---@param centres boolean true for layer_norm, false for rms_norm
---@return Tensor
function plain.norm(x, weight, bias, eps, centres)
  local y = wide(x)
  if centres then y = y - y:mean(-1, KEEP) end
  y = y * (y:square():mean(-1, KEEP) + eps):rsqrt()
  if weight then y = y * weight end
  if bias then y = y + bias end
  return y:to(x.dtype)
end

---The loss of each target, and 0 for an ignored one.
---@param logits Tensor
---@param targets Tensor
---@param ignore integer
---@param smoothing number
---@return Tensor
function plain.cross_entropy(logits, targets, ignore, smoothing)
  local logs = wide(logits):log_softmax()
  local classes = ops.ramp(1, 1, "int64", logits.device, logits:size(-1))
  local losses = -ops.where(targets:unsqueeze(-1):eq(classes), logs, 0):sum(-1) --[[@as Tensor]]
  if smoothing > 0 then losses = (1 - smoothing) * losses - smoothing * logs:mean(-1) end
  return ops.where(targets:eq(ignore), 0, losses)
end

---Attention through a whole matrix of scores.
---@param q Tensor [..., H, T, D]
---@param k Tensor [..., G, S, D]
---@param v Tensor [..., G, S, E]
---@param options { scale: number, causal: boolean, dropout: number, mask: Tensor?, length: Tensor? }
---@return Tensor
function plain.attention(q, k, v, options)
  local shape, groups, keys = q.shape, k:size(-3), k:size(-2)
  local ndim, queries, mask = #shape, q:size(-2), options.mask
  local stacked = q.shape -- the heads of a group, as one tall matrix
  stacked[ndim - 2], stacked[ndim - 1] =
    groups, groups > 0 and shape[ndim - 2] / groups * queries or 0
  local key = ops.ramp(1, 1, "int64", q.device, keys)
  local visible = options.length and key:le(options.length)
  if visible then -- the unused part of a cache may hold anything
    k, v = ops.where(visible:unsqueeze(2), k, 0), ops.where(visible:unsqueeze(2), v, 0)
  end
  if options.causal then
    local back = ops.ramp(1 - queries, 1, "int64", q.device, queries, 1)
    visible = key:le(back + (options.length or keys))
  end

  shape[ndim] = keys
  local scores = ops.linear(q:reshape(stacked), k, nil, options.scale, "float32"):view(shape)
  if mask and mask.dtype == "bool" then
    visible = visible and visible:logical_and(mask) or mask
  elseif mask then
    scores = scores + mask
  end
  local weights = ops.softmax(visible and ops.where(visible, scores, -math.huge) or scores, true)
  stacked[ndim], shape[ndim] = keys, v:size(-1)
  return weights:dropout(options.dropout):to(v.dtype):view(stacked):matmul(v):view(shape)
end

return plain
