-- An attention layer's rotary positions, which may be stretched as Llama 3.1 and later do.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local ops = core.ops

local rotary = {}

rotary.SCALING =
  { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" }

local read_factors = check.options("rope_scaling", { factors = { "numbers" } })

---@param given table Llama 3's settings, or `factors`, by which each pair is slowed
---@return table<string, any> copy
function rotary.read_scaling(given)
  if type(given.factors) == "table" then
    local factors = { unpack(read_factors(given).factors) }
    for _, factor in ipairs(factors) do
      if factor <= 0 or factor ~= factor then
        check.fail("rope_scaling", "factors must be above 0")
      end
    end
    return { factors = factors }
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
---@param device string
---@return Tensor rates [D / 2] by which each pair turns from one position to the next
function rotary.rates(layer, device)
  local width, base = layer.head_dim, layer.rope_base
  if width % 2 ~= 0 then check.fail("rope", "head_dim is %d; it must be even", width) end
  if base <= 0 or base ~= base then
    check.fail("rope", "base is %.14g; it must be above 0", base)
  end
  local rates = ops.pow(base, ops.ramp(0, -2 / width, "float64", device, width / 2))
  local scaling = layer.rope_scaling and rotary.read_scaling(layer.rope_scaling)
  if scaling and scaling.factors then
    if #scaling.factors ~= width / 2 then
      check.fail("rope_scaling", "it needs %d factors", width / 2)
    end
    rates = rates / neap.tensor(scaling.factors, { dtype = "float64", device = device })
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
---@return Tensor angles [N, D]
function rotary.angles(layer, positions, like)
  local rates = rotary.rates(layer, like.device)
  local steps = type(positions) == "number" and ops.ramp(0, 1, "float64", like.device, positions, 1)
    or neap.reshape(positions --[[@as Tensor]], -1, 1):to "float64" - 1
  local angles = steps * rates
  return neap.cat({ angles:cos(), angles:sin() }, 2):to(dtype.compute(like.dtype))
end

---Text that differs between layers whose angles do.
---@param layer Module
---@return string
function rotary.key(layer)
  local key = ("%d %a"):format(layer.head_dim, layer.rope_base)
  for _, name in ipairs(layer.rope_scaling and rotary.SCALING or {}) do
    key = key .. " " .. tostring(layer.rope_scaling[name])
  end
  return key .. table.concat((layer.rope_scaling or {}).factors or {}, " ")
end

---@param x Tensor [..., T, D]
---@param angles Tensor? [T, D]
---@return Tensor
function rotary.turn(x, angles) return angles and ops.rope(x, angles, false) or x end

---@param x Tensor [..., H, T, D]
---@param angles Tensor a row for each token of each sequence
---@return Tensor
local function turn_each(x, angles)
  local tokens = x:transpose(-2, -3)
  local heads = tokens:reshape(#angles, x:size(-3), x:size(-1)):transpose(1, 2)
  return ops.rope(heads, angles, false):transpose(1, 2):reshape(tokens.shape):transpose(-2, -3)
end

---Turns queries and keys as the layer's fields say, if they do.
---@param layer Module
---@param q Tensor [..., H, T, D]
---@param k Tensor [..., G, T, D]
---@param positions Tensor? [..., T]; 1 to T by default
---@param shared table<string, Tensor>? the angles that other layers have found for these positions
---@return Tensor q
---@return Tensor k
function rotary.apply(layer, q, k, positions, shared)
  if not layer.rope_base then return q, k end
  if not positions and not layer.rope_scaling then
    return q:rope { base = layer.rope_base }, k:rope { base = layer.rope_base }
  end
  local key = rotary.key(layer) .. dtype.compute(q.dtype)
  local angles = shared and shared[key] or rotary.angles(layer, positions or q:size(-2), q)
  if shared and not shared[key] then shared[key] = core.pin(angles) end
  local turn = positions and turn_each or rotary.turn
  return turn(q, angles), turn(k, angles)
end

return rotary
