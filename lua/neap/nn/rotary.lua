-- An attention layer's rotary positions, which may be stretched as Llama 3.1, Gemma 3 and Phi-3 do.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local ops = core.ops

local rotary = {}

rotary.SCALING =
  { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" }

local read_linear = check.options("rope_scaling", { linear = { "amount" } })
local read_factors = check.options("rope_scaling", {
  factors = { "numbers" },
  long_factors = { "numbers" },
  original_max_position_embeddings = { "size" },
  attention_factor = { "amount" },
})

---@param factors number[]
---@return number[] copy
local function positive(factors)
  local copy = {}
  for i, factor in ipairs(factors) do
    if factor <= 0 or factor ~= factor then
      check.fail("rope_scaling", "factors must be above 0")
    end
    copy[i] = factor
  end
  return copy
end

---@param given table Llama 3's settings, one `linear` factor, or `factors`, one for each pair
---@return table<string, any> copy
function rotary.read_scaling(given)
  if given.linear then return { linear = positive({ read_linear(given).linear })[1] } end
  if type(given.factors) == "table" then
    local own = read_factors(given)
    local long, switch = own.long_factors, own.original_max_position_embeddings
    if (long == nil) ~= (switch == nil) then
      check.fail("rope_scaling", "long_factors and original_max_position_embeddings go together")
    end
    return {
      factors = positive(own.factors),
      long_factors = long
        and positive(check.argument("rope_scaling", "long_factors", "table", long)),
      original_max_position_embeddings = switch,
      attention_factor = own.attention_factor,
    }
  end
  local spec = {}
  for _, key in ipairs(rotary.SCALING) do
    spec[key] = { "amount" }
  end
  local scaling = check.options("rope_scaling", spec)(given)
  for _, key in ipairs(rotary.SCALING) do
    if (scaling[key] or 0) == 0 then check.fail("rope_scaling", "%s must be above 0", key) end
  end
  if scaling.low_freq_factor >= scaling.high_freq_factor then
    check.fail("rope_scaling", "low_freq_factor must be below high_freq_factor")
  end
  return scaling
end

---@param layer table
---@return integer? length past which a whole sequence is turned by the layer's long factors
function rotary.switch(layer)
  local scaling = layer.rope_base and layer.rope_scaling
  return scaling and scaling.long_factors and scaling.original_max_position_embeddings or nil
end

---@param layer table
---@param device string
---@param is_long boolean?
---@return Tensor rates [D / 2] by which each pair turns from one position to the next
function rotary.rates(layer, device, is_long)
  local width, base = layer.rope_dim or layer.head_dim, layer.rope_base
  if width % 2 ~= 0 then
    local name = layer.rope_dim and "rope_dim" or "head_dim"
    check.fail("rope", "%s is %d; it must be even", name, width)
  end
  if base <= 0 or base ~= base then
    check.fail("rope", "base is %.14g; it must be above 0", base)
  end
  local wide = dtype.widest(device)
  local rates = ops.pow(base, ops.ramp(0, -2 / width, wide, device, width / 2))
  local scaling = layer.rope_scaling and rotary.read_scaling(layer.rope_scaling)
  if scaling and scaling.factors then
    if #scaling.factors ~= width / 2 or #(scaling.long_factors or scaling.factors) ~= width / 2 then
      check.fail("rope_scaling", "it needs %d factors", width / 2)
    end
    local factors = is_long and scaling.long_factors or scaling.factors
    rates = rates / neap.tensor(factors, { dtype = wide, device = device })
  elseif scaling and scaling.linear then
    rates = rates / scaling.linear
  elseif scaling then -- slow pairs are slowed by the factor, fast ones kept, and the others blended
    local turns = rates * (scaling.original_max_position_embeddings / (2 * math.pi))
    local low, high = scaling.low_freq_factor, scaling.high_freq_factor
    local kept = ((turns - low) / (high - low)):clamp(0, 1)
    rates = rates * (kept + (1 - kept) / scaling.factor)
  end
  return rates
end

---The cosines and sines of some positions, as the primitive `rope` takes them.
---@param layer Module
---@param positions Tensor|integer N of them, or for 1 to N
---@param like Tensor which will be turned
---@param reach Tensor|integer? the sequence's length, if it may pass `rotary.switch`
---@return Tensor angles [N, D], or narrower if only the start of a head is turned
function rotary.angles(layer, positions, like, reach)
  local switch = rotary.switch(layer)
  local is_long = switch and type(reach) == "number" and reach > switch
  local rates = rotary.rates(layer, like.device, is_long)
  if switch and check.is_tensor(reach) then
    rates = neap.gt(reach, switch):where(rotary.rates(layer, like.device, true), rates)
  end
  local steps = type(positions) == "number"
      and ops.ramp(0, 1, rates.dtype, like.device, positions, 1)
    or neap.reshape(positions --[[@as Tensor]], -1, 1):to(rates.dtype) - 1
  local angles = steps * rates
  local gain = layer.rope_scaling and layer.rope_scaling.attention_factor
  angles = neap.cat({ angles:cos(), angles:sin() }, 2)
  return (gain and angles * gain or angles):to(dtype.compute(like.dtype))
end

---Text that differs between layers whose angles do.
---@param layer Module
---@return string
function rotary.key(layer)
  local key = ("%d %a"):format(layer.rope_dim or layer.head_dim, layer.rope_base)
  for _, name in ipairs(check.sorted_keys(layer.rope_scaling or {})) do
    local value = layer.rope_scaling[name]
    key = ("%s %s %s"):format(
      key,
      name,
      type(value) == "table" and table.concat(value, " ") or value
    )
  end
  return key
end

---@param x Tensor [..., T, D]
---@param angles Tensor? [T, D]
---@return Tensor
function rotary.turn(x, angles)
  if not angles then return x end
  local width = angles:size(-1)
  if width >= x:size(-1) then return ops.rope(x, angles, false) end
  local turned, rest = x:split({ width, x:size(-1) - width }, -1)
  return neap.cat({ ops.rope(turned, angles, false), rest }, -1)
end

---@param x Tensor [..., H, T, D]
---@param angles Tensor a row for each token of each sequence
---@return Tensor
local function turn_each(x, angles)
  local tokens = x:transpose(-2, -3)
  local heads = tokens:reshape(#angles, x:size(-3), x:size(-1)):transpose(1, 2)
  return rotary.turn(heads, angles):transpose(1, 2):reshape(tokens.shape):transpose(-2, -3)
end

---Turns queries and keys as the layer's fields say, if they do.
---@param layer Module
---@param q Tensor [..., H, T, D]
---@param k Tensor [..., G, T, D]
---@param positions Tensor? [..., T]; 1 to T by default
---@param shared table<string, Tensor>? the angles that other layers have found for these positions
---@param reach Tensor|integer? see `angles`; by default the highest position
---@return Tensor q
---@return Tensor k
function rotary.apply(layer, q, k, positions, shared, reach)
  if not layer.rope_base then return q, k end
  if not (positions or layer.rope_scaling or layer.rope_dim) then
    return q:rope { base = layer.rope_base }, k:rope { base = layer.rope_base }
  end
  local key = shared and rotary.key(layer) .. dtype.compute(q.dtype) or ""
  local angles = shared and shared[key]
  if not angles then
    reach = reach or positions and rotary.switch(layer) and positions:max() or q:size(-2)
    angles = rotary.angles(layer, positions or q:size(-2), q, reach)
  end
  if shared and not shared[key] then shared[key] = core.pin(angles) end
  local turn = positions and turn_each or rotary.turn
  return turn(q, angles), turn(k, angles)
end

return rotary
