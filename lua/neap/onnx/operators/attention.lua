-- Attention and rotary positions.
local common = require "neap.onnx.operators.common"
local masks = require "neap.nn.masks"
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

---The options of `neap.attention` that say which keys each query sees.
---@param a table
---@param q Tensor
---@param keys integer
---@param mask Tensor?
---@param past integer keys before the first query's own
---@param lengths Tensor? [B], the keys in use, of which the last is the last query's own
---@return table
local function sight(a, q, keys, mask, past, lengths)
  if mask and mask:size(-1) < keys then
    local hidden = mask.dtype ~= "bool" and -math.huge or 0
    mask = mask:pad(-1, 0, keys - mask:size(-1), { value = hidden })
  end
  local queries, left = q:size(3), a.left_window_size
  local right = a.is_causal ~= 0 and 0 or a.right_window_size
  if left < 0 and not lengths and (right < 0 or right == 0 and past + queries == keys) then
    return { mask = mask, causal = right == 0 }
  end
  local key, used = common.iota(keys, q), lengths and lengths:reshape(-1, 1, 1, 1)
  local ahead = key - (common.iota(queries, q):unsqueeze(2) + (used and used - queries or past))
  if used then mask = masks.both(mask, key:lt(used)) end
  if left >= 0 then mask = masks.both(mask, ahead:ge(-left)) end
  return { mask = right >= 0 and masks.both(mask, ahead:le(right)) or mask }
end

op("Attention", 23, "q k v mask? past_key? past_value? lengths? -> 3", {
  is_causal = 0,
  q_num_heads = "number?",
  kv_num_heads = "number?",
  left_window_size = -1,
  right_window_size = -1,
  qk_matmul_output_mode = 0, -- of the fourth output, which is refused
  scale = "number?",
  softcap = 0,
  softmax_precision = { 1 },
}, function(a, given, k, v, mask, past_k, past_v, lengths)
  local q = split_heads(given, a.q_num_heads)
  k, v = split_heads(k, a.kv_num_heads), split_heads(v, a.kv_num_heads)
  if past_k then
    k, v = neap.cat({ past_k, k }, 3), neap.cat({ past_v, v }, 3)
  end
  local options = sight(a, q, k:size(3), mask, past_k and past_k:size(3) or 0, lengths)
  options.scale, options.softcap = a.scale, a.softcap > 0 and a.softcap or nil
  return join_heads(neap.attention(q, k, v, options), given), k, v
end)

local ROTARY = { interleaved = 0, num_heads = 0, rotary_embedding_dim = 0 }
op(
  "RotaryEmbedding",
  23,
  "x cos:frozen sin:frozen positions?",
  ROTARY,
  function(a, given, cos, sin, ids)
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
  end
)
