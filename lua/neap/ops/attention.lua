-- Attention: its arguments, and the choice of its kernel.
local as_autocast = require "neap.ops.as_autocast"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local fused = require "neap.ops.fused_attention"
local levels = require "neap.base.levels"
local plain = require "neap.ops.plain"
local recompute = require("neap.ops.autograd").recompute

local ops = core.ops

---@class neap.attention
local M = {}

local MOST_SCORES = 2 ^ 22 -- of one head, that are stored at a time

---@class AttentionOptions
---@field causal boolean? lines the last query up with the last key, and hides later keys
---@field mask Tensor? true where a query may look, or numbers to add to the scores
---@field window integer? a query sees keys less than this far from its own
---@field documents Tensor? an id for each key; a query sees those with its own key's
---@field softcap number? c: scores become c · tanh(score / c), before a mask is added
---@field scale number? of the scores; 1 / sqrt(D) by default
---@field dropout number? of the weights
---@field length any a number or a tensor: how many of the keys to use

---@param q Tensor
---@param k Tensor
---@param v Tensor
local function check_operands(q, k, v)
  local qs, ks, vs, n = q.shape, k.shape, v.shape, q.ndim
  local fits = n >= 2 and #ks == n and #vs == n and ks[n] == qs[n]
  for d = 1, fits and n - 1 or 0 do
    local shared = d == n - 2 and ks[d] > 0 and qs[d] % ks[d] == 0
    fits = fits and vs[d] == ks[d] and (d == n - 1 or qs[d] == ks[d] or shared)
  end
  if not fits then
    check.fail(
      "attention",
      "q %s, k %s and v %s must be [..., H, T, D], [..., G, S, D] and [..., G, S, E], where G divides H",
      check.shape_text(qs),
      check.shape_text(ks),
      check.shape_text(vs)
    )
  end
  if k.dtype ~= q.dtype or v.dtype ~= q.dtype or not dtype.is_float(q.dtype) then
    check.fail(
      "attention",
      "q, k and v are %s, %s and %s; they must have one float dtype",
      q.dtype,
      k.dtype,
      v.dtype
    )
  end
end

---@param mask Tensor
---@param q Tensor
---@param k Tensor
local function check_mask(mask, q, k)
  if dtype.is_integer(mask.dtype) then
    check.fail("attention", "the mask is %s; it must be bool or a float", mask.dtype)
  end
  local scores = q.shape
  scores[#scores] = k:size(-2)
  ops.expand(mask, scores)
end

---@param documents Tensor
---@param q Tensor
---@param keys integer that are used, at most
local function check_documents(documents, q, keys)
  local wanted = { unpack(q.shape, 1, q.ndim - 3) }
  wanted[#wanted + 1] = keys
  local shape = documents.shape
  local fits = shape[#shape] == keys and #shape <= #wanted
  for back = 1, fits and #shape - 1 or 0 do
    fits = fits and (shape[#shape - back] == 1 or shape[#shape - back] == wanted[#wanted - back])
  end
  if not (fits and dtype.is_integer(documents.dtype)) then
    local format = "documents is %s %s; it must be integers of shape %s, one for each key"
    check.fail(
      "attention",
      format,
      documents.dtype,
      check.shape_text(shape),
      check.shape_text(wanted)
    )
  elseif q:size(-2) > keys then
    local format = "with documents, each of the %d queries needs its own key, and there are %d"
    check.fail("attention", format, q:size(-2), keys)
  end
end

---Attention with no kernel of its own. Long sequences go a few queries at a time, and backward
---makes their scores again.
---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param options PlainAttention
---@return Tensor
local function in_pieces(q, k, v, options)
  local queries, mask, pieces = q:size(-2), options.mask, {}
  local most = math.max(math.floor(MOST_SCORES / k:size(-2)), 64)
  if queries <= most then return plain.attention(q, k, v, options) end
  for first = 1, queries, most do
    local count, own = math.min(most, queries + 1 - first), setmetatable({}, { __index = options })
    own.later = queries + 1 - first - count
    local has_rows = mask and mask.ndim > 1 and mask:size(-2) > 1
    pieces[#pieces + 1] = recompute(
      function(a, b, c, part, documents, length)
        own.mask, own.documents, own.length = part, documents, length
        return plain.attention(a, b, c, own)
      end,
      q:narrow(-2, first, count),
      k,
      v,
      mask and has_rows and mask:narrow(-2, first, count) or mask,
      options.documents,
      options.length
    )
  end
  return ops.cat(pieces, -2)
end

---Whether this is one step of generation, which has a kernel that reads only the used keys.
---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param options PlainAttention
---@return boolean
local function is_step(q, k, v, options)
  return check.is_tensor(options.length)
    and q.ndim == 4
    and q:size(3) == 1
    and options.dropout == 0
    and not options.documents
    and (not options.mask or options.mask.dtype == "bool")
    and not (core.modes() and (q.requires_grad or k.requires_grad or v.requires_grad))
    and not levels.are_open "vmap"
    and fused.takes_step(q, k, v)
end

---The length as an int64 scalar, picked from those that the cache allows. Any other is a bad
---index, which a device reports without the host reading the length.
---@param length Tensor
---@param keys integer
---@return Tensor
local function length_within(length, keys)
  local allowed = ops.ramp(0, 1, "int64", length.device, keys + 1)
  return ops.gather(length:to("int64"):view(1) + 1, allowed, 1):view {}
end

---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param options PlainAttention
---@return Tensor
local function step(q, k, v, options)
  local mask = options.mask and options.mask:expand(q:size(1), q:size(2), 1, k:size(-2))
  local window, cap = options.window or 0, options.softcap or 0
  return ops.attention_step(q, k, v, options.length, mask, options.scale, window, cap)
end

---Checks the options against the operands, and gives them as every path takes them.
---@param q Tensor
---@param k Tensor
---@param given AttentionOptions
---@return PlainAttention
local function settle(q, k, given)
  local mask, length, documents, cap = given.mask, given.length, given.documents, given.softcap
  local is_count = type(length) == "number" and length % 1 == 0 and length >= 0
  if length ~= nil and not (check.is_tensor(length) or is_count and length <= k:size(-2)) then
    local format = "length is %s; it must be a whole number from 0 to the %d keys"
    check.fail("attention", format, check.describe(length), k:size(-2))
  end
  local function is_cut(x) return type(length) == "number" and x.ndim > 0 and x:size(-1) == length end
  if mask and not is_cut(mask) then check_mask(mask, q, k) end
  if documents then check_documents(documents, q, is_cut(documents) and length or k:size(-2)) end
  if check.is_tensor(length) and (length:numel() ~= 1 or not dtype.is_integer(length.dtype)) then
    local shape = check.shape_text(length.shape)
    check.fail("attention", "length must be one integer, not %s %s", length.dtype, shape)
  end
  return {
    causal = given.causal,
    window = given.window and math.min(given.window, q:size(-2) + k:size(-2) + 1),
    documents = documents,
    softcap = cap and cap > 0 and cap < math.huge and cap or nil,
    dropout = given.dropout,
    scale = given.scale or (1 / math.sqrt(math.max(q:size(-1), 1))),
    mask = mask,
    length = length,
  }
end

---softmax(scale · q·kᵀ)·v for each head. `k` and `v` may have fewer heads than `q`.
---@type fun(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions?): Tensor
M.attention = define("attention", "q k v", {
  causal = false,
  mask = { "tensor" },
  window = { "size" },
  documents = { "tensor" },
  softcap = { "amount" },
  scale = { "number" },
  dropout = { "share", 0 },
  length = { "value" },
}, function(q, k, v, given)
  q, k, v = as_autocast(q), as_autocast(k), as_autocast(v)
  check_operands(q, k, v)
  local options, length, keys = settle(q, k, given), given.length, k:size(-2)
  if check.is_tensor(length) then
    if is_step(q, k, v, options) then return step(q, k, v, options) end
    options.length = length_within(length, keys)
  elseif length ~= nil then
    local function cut(x)
      return x and x.ndim > 0 and x:size(-1) == keys and x:narrow(-1, 1, length) or x
    end
    k, v = k:narrow(-2, 1, length), v:narrow(-2, 1, length)
    options.mask, options.documents, options.length = cut(options.mask), cut(options.documents), nil
    if options.mask then check_mask(options.mask, q, k) end
    if options.documents then check_documents(options.documents, q, length) end
  end
  local has_heads = q.ndim > 2
  if not has_heads then
    q, k, v = q:unsqueeze(1), k:unsqueeze(1), v:unsqueeze(1)
  end
  local mixed = (fused.takes(q, k, v, options) and fused.attention or in_pieces)(q, k, v, options)
  return has_heads and mixed or mixed:squeeze(1)
end)

return M
