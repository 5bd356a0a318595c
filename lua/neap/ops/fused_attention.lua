-- Attention through the kernels that store no scores; see src/ops/attention.h.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local generator = require "neap.base.generator"
local plain = require "neap.ops.plain"
local rule = require "neap.ops.rule"

local ops = core.ops

local fused = {}

local SHOWN_KEYS = 64 -- a width of head that every device takes

-- The places of the primitives' settings, and the kinds of mask.
fused.CAUSAL, fused.WINDOW, fused.MASKING, fused.SCALE = 3, 4, 5, 6
fused.SOFTCAP, fused.DROPOUT, fused.SETTINGS = 7, 8, 9
fused.NO_MASK, fused.HIDING_MASK, fused.ADDED_MASK, fused.LEARNED_MASK = 0, 1, 2, 3

---The width to which the kernel needs the heads padded, if it needs any.
---@param q Tensor
---@param v Tensor
---@return integer?
local function common_width(q, v)
  local multiple = capabilities(q.device).attention.multiple
  return multiple and math.ceil(math.max(q:size(-1), v:size(-1)) / multiple) * multiple
end

---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param options PlainAttention
---@return boolean
function fused.takes(q, k, v, options)
  if core.numel(q) == 0 or core.numel(k) == 0 or core.numel(v) == 0 then return false end
  local limits, width, mask = capabilities(q.device).attention, common_width(q, v), options.mask
  return limits.dtypes[q.dtype]
    and not (width and width > limits.widest or options.length)
    and not (options.softcap and mask and mask.requires_grad and core.modes())
end

---Whether the device has a kernel for one query a head over such a cache.
---@param q Tensor
---@param k Tensor
---@param v Tensor
---@return boolean
function fused.takes_step(q, k, v)
  if core.numel(q) == 0 or core.numel(k) == 0 or core.numel(v) == 0 then return false end
  local limits, width = capabilities(q.device).attention_step, q:size(-1)
  if not limits.multiple then return limits.dtypes[q.dtype] end
  local fits = width % limits.multiple == 0 and width <= limits.widest and v:size(-1) == width
  return fits and limits.dtypes[q.dtype]
end

---Makes one dimension of all those before the last `kept`, which broadcast to `batch`.
---@param x Tensor
---@param batch integer[]
---@param kept integer
---@return Tensor
local function in_one_batch(x, batch, kept)
  while x.ndim <= kept do
    x = x:unsqueeze(1)
  end
  if x.ndim == kept + 1 and (#batch <= 1 or #x == 1) then return x end
  local shape, rest = { unpack(batch) }, { unpack(x.shape, x.ndim - kept + 1) }
  return x:expand(table.move(rest, 1, kept, #shape + 1, shape)):reshape(-1, unpack(rest))
end

---@param q Tensor [..., H, T, D]
---@param k Tensor
---@param v Tensor
---@param options PlainAttention
---@return Tensor
function fused.attention(q, k, v, options)
  local shape, width, batch = q.shape, common_width(q, v), { unpack(q.shape, 1, q.ndim - 3) }
  local function heads(x)
    x = in_one_batch(x, batch, 3)
    return width and x:size(-1) < width and x:pad(-1, 0, width - x:size(-1)) or x
  end
  local mask, documents, key, draw = options.mask, options.documents, nil, 0
  if mask and mask.dtype ~= "bool" and mask.dtype ~= q.dtype then
    mask = mask:to(dtype.compute(q.dtype))
  end
  mask, documents =
    mask and in_one_batch(mask, batch, 3), documents and in_one_batch(documents, batch, 1)
  if options.dropout > 0 then
    key, draw = generator.next_in_lane(q.device)
  end
  local masking = mask and (mask.dtype == "bool" and fused.HIDING_MASK or fused.ADDED_MASK)
    or fused.NO_MASK
  local settings = {
    q:size(-2),
    k:size(-2),
    options.causal and 1 or 0,
    options.window or 0,
    masking,
    options.scale,
    options.softcap or 0,
    options.dropout,
    draw,
  }
  local squares = (mask or documents) and ops.attention_squares(mask, documents, settings)
  local mixed = ops.attention(heads(q), heads(k), heads(v), key, mask, documents, squares, settings)
  shape[#shape] = v:size(-1)
  if mixed:size(-1) > v:size(-1) then mixed = mixed:narrow(-1, 1, v:size(-1)) end
  local is_unusual = width and (width > 128 or math.min(q:size(-1), v:size(-1)) < width)
  if mask or is_unusual then -- a program may count on viewing such a result, or on changing it
    mixed = mixed:clone()
  end
  return #shape == 4 and mixed or mixed:reshape(shape)
end

---Which weights the kernel's dropout kept. With equal scores and one-hot values, it gives them back.
---@param q Tensor
---@param key Tensor the generator's
---@param settings number[]
---@return Tensor kept [B, H, T, S]
local function kept_by(q, key, settings)
  local queries, keys, own, parts = settings[1], settings[2], { unpack(settings) }, {}
  own[fused.CAUSAL], own[fused.WINDOW], own[fused.MASKING], own[fused.SOFTCAP] =
    0, 0, fused.NO_MASK, 0
  local function heads(x, rows) return x:expand(q:size(1), q:size(2), rows, SHOWN_KEYS) end
  local zeros = ops.full(0, q.dtype, q.device, SHOWN_KEYS)
  local a, b = heads(zeros, queries), heads(zeros, keys)
  local at = ops.ramp(1, 1, "int64", q.device, keys, 1)
  for first = 1, keys, SHOWN_KEYS do
    local v = at:eq(ops.ramp(first, 1, "int64", q.device, SHOWN_KEYS)):to(q.dtype)
    parts[#parts + 1] = ops.attention(a, b, heads(v, keys), key, nil, nil, nil, own):ne(0)
  end
  return ops.cat(parts, -1):narrow(-1, 1, keys)
end

---The primitive as a formula, which drops the same weights.
---@param queries Tensor
---@param key Tensor? the generator's
---@param documents Tensor?
---@param settings number[]
---@return fun(q: Tensor, k: Tensor, v: Tensor, key: nil, mask: Tensor?): Tensor
function fused.written_out(queries, key, documents, settings)
  local kept = key and kept_by(queries, key, settings)
  local window, cap = settings[fused.WINDOW], settings[fused.SOFTCAP]
  return function(q, k, v, _, mask)
    return plain.attention(q, k, v, {
      causal = settings[fused.CAUSAL] ~= 0,
      window = window > 0 and window or nil,
      softcap = cap > 0 and cap or nil,
      scale = settings[fused.SCALE],
      dropout = settings[fused.DROPOUT],
      kept = kept,
      mask = mask,
      documents = documents,
    })
  end
end

rule.all(
  "attention",
  function(g, q, k, v, key, mask, documents, squares, out, lse, settings, wanted)
    if rule.is_recorded() then
      local formula = fused.written_out(q, key, documents, settings)
      return rule.through(g, wanted, formula, q, k, v, nil, mask)
    end
    if wanted[5] then settings[fused.MASKING] = fused.LEARNED_MASK end
    local dq, dk, dv, dmask =
      ops.attention_backward(q, k, v, key, mask, documents, squares, out, lse, g, settings)
    return dq, dk, dv, nil, dmask
  end
)

rule.last "attention_backward attention_step"

return fused
