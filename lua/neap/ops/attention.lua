-- Attention and rotary positions.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.define"
local dtype = require "neap.base.dtype"
local generator = require "neap.generator"
local plain = require "neap.ops.plain"
local rule = require "neap.rule"

local ops = core.ops

---@class neap.attention
local M = {}

---@class AttentionOptions
---@field causal boolean? lines the last query up with the last key, and hides later keys
---@field mask Tensor? true where a query may look, or numbers to add to the scores
---@field scale number? of the scores; 1 / sqrt(D) by default
---@field dropout number? of the weights
---@field length integer|Tensor? how many of the keys to use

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

---@param q Tensor
---@param k Tensor
---@param v Tensor
---@return boolean
local function has_kernel(q, k, v)
  if core.numel(q) == 0 or core.numel(k) == 0 or core.numel(v) == 0 then return false end
  if q.device == "cpu" then return true end
  local _, _, capability = core.describe(q.device)
  local size = q:size(-1)
  return capability >= 80
    and dtype.is_half[q.dtype]
    and size % 8 == 0
    and size <= 128
    and v:size(-1) == size
end

---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param options AttentionOptions
---@return Tensor
local function fused(q, k, v, options)
  local shape = q.shape
  if #shape ~= 4 then
    local function heads(x) return x:reshape(-1, x:size(-3), x:size(-2), x:size(-1)) end
    shape[#shape] = v:size(-1)
    return fused(heads(q), heads(k), heads(v), options):reshape(shape)
  end
  local key, draw
  if options.dropout > 0 then
    key, draw = generator.next_in_lane(q.device)
  end
  return (ops.attention(q, k, v, key, draw or 0, options.dropout, options.causal, options.scale))
end

---Whether this is one step of generation, which has a kernel that reads only the used keys.
---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param options AttentionOptions
---@return boolean
local function is_step(q, k, v, options)
  local size = q:size(-1)
  local fits_gpu = q.dtype ~= "float64" and size % 8 == 0 and size <= 256 and v:size(-1) == size
  return check.is_tensor(options.length)
    and q.ndim == 4
    and q:size(3) == 1
    and options.dropout == 0
    and (not options.mask or options.mask.dtype == "bool")
    and not (core.modes() and (q.requires_grad or k.requires_grad or v.requires_grad))
    and (
      q.device == "cpu" and has_kernel(q, k, v)
      or q.device ~= "cpu" and fits_gpu and core.numel(q) * core.numel(k) > 0
    )
end

---@param x Tensor
---@return Tensor
local function autocast(x)
  local _, wanted = core.modes()
  return wanted and (x.dtype == "float32" or dtype.is_half[x.dtype]) and x:to(wanted) or x
end

---softmax(scale · q·kᵀ)·v for each head. `k` and `v` may have fewer heads than `q`.
---@type fun(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions?): Tensor
M.attention = define("attention", "q k v", {
  causal = false,
  mask = { "tensor" },
  scale = { "number" },
  dropout = { "share", 0 },
  length = { "value" },
}, function(q, k, v, given)
  q, k, v = autocast(q), autocast(k), autocast(v)
  check_operands(q, k, v)
  local scale = given.scale or (1 / math.sqrt(math.max(q:size(-1), 1)))
  local mask, length, keys = given.mask, given.length, k:size(-2)
  if mask and not (type(length) == "number" and mask.ndim > 0 and mask:size(-1) == length) then
    check_mask(mask, q, k)
  end
  if check.is_tensor(length) then
    if length:numel() ~= 1 or not dtype.is_integer(length.dtype) then
      check.fail(
        "attention",
        "length must be one integer, not %s %s",
        length.dtype,
        check.shape_text(length.shape)
      )
    end
    if is_step(q, k, v, given) then
      mask = mask and mask:expand(q:size(1), q:size(2), 1, keys)
      return ops.attention_step(q, k, v, length, mask, scale)
    end
    length = length:view {}
    ops.embedding(length + 1, ops.empty("uint8", q.device, keys + 1, 1)) -- raises unless in 0..keys
  elseif length ~= nil then
    k, v = k:narrow(-2, 1, length), v:narrow(-2, 1, length)
    if mask and mask.ndim > 0 and mask:size(-1) == keys then mask = mask:narrow(-1, 1, length) end
    length = nil
  end

  local options = {
    causal = given.causal,
    dropout = given.dropout,
    scale = scale,
    mask = mask,
    length = length,
  }
  local has_heads = q.ndim > 2
  if not has_heads then
    q, k, v = q:unsqueeze(1), k:unsqueeze(1), v:unsqueeze(1)
  end
  local attend = not mask and not length and has_kernel(q, k, v) and fused or plain.attention
  local mixed = attend(q, k, v, options)
  return has_heads and mixed or mixed:squeeze(1)
end)

rule.all("attention", function(g, q, k, v, key, out, lse, draw, dropout, causal, scale, wanted)
  if rule.is_recorded() and dropout == 0 then
    local options = { causal = causal, scale = scale, dropout = 0 }
    return rule.through(
      g,
      wanted,
      function(a, b, c) return plain.attention(a, b, c, options) end,
      q,
      k,
      v
    )
  end
  return ops.attention_backward(q, k, v, key, out, lse, g, draw, dropout, causal, scale)
end)

rule.last "attention_backward attention_step"

---The [T, D] table of cosines and sines that the primitive takes. Angles are found in float64,
---since float32 would be a thousandth of a turn off by position 100,000.
---@param x Tensor
---@param base number
---@param offset number|Tensor
---@return Tensor
local function angles_for(x, base, offset)
  local positions, width = x:size(-2), x:size(-1)
  local rates = ops.pow(base, ops.ramp(0, -2 / width, "float64", x.device, width / 2))
  local angles = (ops.ramp(0, 1, "float64", x.device, positions, 1) + offset) * rates
  return ops.cat({ angles:cos(), angles:sin() }, 2):to(dtype.compute(x.dtype))
end

-- Every layer of a model asks for the same table.
local tables, table_count, MOST_TABLES = {}, 0, 8

---@param x Tensor
---@param base number
---@param offset number
---@return Tensor
local function cached_angles(x, base, offset)
  local shape = x.shape
  local key = ("%s %s %d %d %a %a"):format(
    x.device,
    x.dtype,
    shape[#shape - 1],
    shape[#shape],
    base,
    offset
  )
  if not tables[key] then
    if table_count == MOST_TABLES then
      tables, table_count = {}, 0
    end
    tables[key], table_count = core.pin(core.untraced(angles_for, x, base, offset)), table_count + 1
  end
  return tables[key]
end

---Rotary positions: turns each pair of features of [..., T, D] by angles that grow with the row.
---@type fun(x: Tensor, options: { base: number?, offset: number|Tensor?, interleaved: boolean? }?): Tensor
M.rope = define(
  "rope",
  "x",
  { base = 10000, offset = { "value", 0 }, interleaved = false },
  function(x, options)
    local base, offset = options.base, options.offset
    if x.ndim < 2 or x:size(-1) % 2 ~= 0 then
      check.fail(
        "rope",
        "x has shape %s; it must be [..., T, D] with an even D",
        check.shape_text(x.shape)
      )
    end
    if base <= 0 or base ~= base then
      check.fail("rope", "base is %.14g; it must be above 0", base)
    end
    if type(offset) == "number" then
      return ops.rope(x, cached_angles(x, base, offset), options.interleaved)
    end
    if not check.is_tensor(offset) or offset:numel() ~= 1 then
      check.fail("rope", "offset must be one number")
    end
    return ops.rope(x, angles_for(x, base, offset:detach():view {}), options.interleaved)
  end
)

rule.each(
  "rope",
  function(g, angles, interleaved, inverse) return ops.rope(g, angles, interleaved, not inverse) end
)

return M
