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
  if y:numel() > 0 then -- the result is the same in any unit, and this one keeps squares in range
    local unit = y:detach():abs():max(-1, KEEP):clamp(math.sqrt(eps), nil)
    y = y / unit
    y = y * (y:square():mean(-1, KEEP) + (math.sqrt(eps) / unit):square()):rsqrt()
  end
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

---@class PlainAttention: AttentionOptions
---@field dropout number
---@field later integer? how many more queries follow these
---@field kept Tensor? the weights that dropout keeps, if they have been drawn

---@param a Tensor?
---@param b Tensor
---@return Tensor
local function both(a, b) return a and a:logical_and(b) or b end

---Which keys each query may see, apart from any mask.
---@param q Tensor
---@param key Tensor [S], their positions
---@param options PlainAttention
---@return Tensor?
local function visibility(q, key, options)
  local queries, window, documents = q:size(-2), options.window, options.documents
  local visible = options.length and key:le(options.length)
  if not (options.causal or window or documents) then return visible end
  local back = ops.ramp(1 - queries - (options.later or 0), 1, "int64", q.device, queries, 1)
  local own = back + (options.length or #key)
  if options.causal then visible = key:le(own) end
  if window then visible = both(visible, (own - key):abs():lt(window)) end
  if not documents or #key == 0 then return visible end
  local ids = documents:index_select(-1, own:view(queries):clamp(1))
  return both(visible, ids:unsqueeze(-1):eq(documents:unsqueeze(-2)):unsqueeze(-3))
end

---Attention through a whole matrix of scores.
---@param q Tensor [..., H, T, D]
---@param k Tensor [..., G, S, D]
---@param v Tensor [..., G, S, E]
---@param options PlainAttention
---@return Tensor
function plain.attention(q, k, v, options)
  local shape, groups, keys = q.shape, k:size(-3), k:size(-2)
  local ndim, queries, mask, cap = #shape, q:size(-2), options.mask, options.softcap
  local stacked = q.shape -- the heads of a group, as one tall matrix
  stacked[ndim - 2], stacked[ndim - 1] =
    groups, groups > 0 and shape[ndim - 2] / groups * queries or 0
  local key = ops.ramp(1, 1, "int64", q.device, keys)
  if options.length then -- the unused part of a cache may hold anything
    local is_used = key:le(options.length):unsqueeze(2)
    k, v = ops.where(is_used, k, 0), ops.where(is_used, v, 0)
  end

  shape[ndim] = keys
  local scores = ops.linear(q:reshape(stacked), k, nil, options.scale, "float32"):view(shape)
  if cap then scores = (scores / cap):tanh() * cap end
  local visible = visibility(q, key, options)
  if mask and mask.dtype == "bool" then
    visible = both(visible, mask)
  elseif mask then
    scores = scores + mask
  end
  local weights = ops.softmax(visible and ops.where(visible, scores, -math.huge) or scores, true)
  stacked[ndim], shape[ndim] = keys, v:size(-1)
  local p, kept = options.dropout, options.kept
  weights = kept and ops.where(kept, weights * (p < 1 and 1 / (1 - p) or 0), 0)
    or weights:dropout(p)
  return weights:to(v.dtype):view(stacked):matmul(v):view(shape)
end

return plain
