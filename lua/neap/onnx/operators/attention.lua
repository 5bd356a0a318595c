-- Attention and rotary positions.
local common = require "neap.onnx.operators.common"
local neap = require "neap.ops"

local op = common.op

---[B, H, T, D], from that or from [B, T, H · D].
---@param x Tensor
---@param heads integer?
---@return Tensor
local function split_heads(x, heads)
  if x.ndim == 4 then return x end
  if not heads or heads == 0 then common.fail "an input of 3 axes needs its number of heads" end
  return x:unflatten(3, { heads, -1 }):transpose(2, 3)
end

---@param y Tensor [B, H, T, D]
---@param like Tensor
---@return Tensor
local function join_heads(y, like) return like.ndim == 4 and y or y:transpose(2, 3):flatten(3) end

---@param mask Tensor?
---@param is_seen Tensor
---@return Tensor
local function restricted(mask, is_seen)
  if not mask or mask.dtype == "bool" then return mask and mask:logical_and(is_seen) or is_seen end
  return neap.where(is_seen, mask, -math.huge)
end

op("Attention", 23, "q k v mask? past_key? past_value? -> 3", {
  is_causal = 0,
  q_num_heads = "number?",
  kv_num_heads = "number?",
  qk_matmul_output_mode = 0, -- of the fourth output, which is refused
  scale = "number?",
  softcap = 0,
  softmax_precision = { 1 },
}, function(a, given, k, v, mask, past_k, past_v)
  local q = split_heads(given, a.q_num_heads)
  k, v = split_heads(k, a.kv_num_heads), split_heads(v, a.kv_num_heads)
  if past_k then
    k, v = neap.cat({ past_k, k }, 3), neap.cat({ past_v, v }, 3)
  end
  local queries, keys, past = q:size(3), k:size(3), past_k and past_k:size(3) or 0
  if mask and mask:size(-1) < keys and (a.opset > 23 or mask:size(-1) > 1) then
    mask = mask:pad(-1, 0, keys - mask:size(-1), { value = mask.dtype ~= "bool" and -math.huge or 0 })
  end
  -- The first query sees the past and the first new key. neap lines up the last with the last.
  local is_causal = a.is_causal ~= 0 and past + queries == keys
  if a.is_causal ~= 0 and not is_causal then
    mask = restricted(mask, (common.iota(queries, q):unsqueeze(2) + past):ge(common.iota(keys, q)))
  end
  local softcap = a.softcap > 0 and a.softcap or nil
  local y = neap.attention(q, k, v, { causal = is_causal, mask = mask, scale = a.scale, softcap = softcap })
  return join_heads(y, given), k, v
end)

local ROTARY = { interleaved = 0, num_heads = 0, rotary_embedding_dim = 0 }
op("RotaryEmbedding", 23, "x cos:frozen sin:frozen positions?", ROTARY, function(a, given, cos, sin, ids)
  local x = split_heads(given, a.num_heads)
  local width = x:size(4)
  local turned = a.rotary_embedding_dim > 0 and a.rotary_embedding_dim or width
  local function angles(cache)
    return (ids and cache[ids + 1] or cache):narrow(-1, 1, turned / 2):unsqueeze(2)
  end
  cos, sin = angles(cos), angles(sin)
  local dim = a.interleaved ~= 0 and 5 or 4
  local halves = x:narrow(4, 1, turned):unflatten(4, dim == 5 and { -1, 2 } or { 2, -1 })
  local u, v = halves:select(dim, 1), halves:select(dim, 2)
  local y = neap.stack({ u * cos - v * sin, u * sin + v * cos }, dim):flatten(4)
  if turned < width then y = neap.cat({ y, x:narrow(4, turned + 1, width - turned) }, 4) end
  return join_heads(y, given)
end)
