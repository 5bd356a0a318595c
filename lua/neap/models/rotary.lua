-- A model's rotary positions as one table, which may be stretched as Llama 3.1 and later do.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap"

local ops = core.ops

local rotary = {}

rotary.SCALING =
  { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" }

---@param given table
---@return table<string, number> copy
function rotary.read_scaling(given)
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

---The cosines and sines of positions 1 to `count`, as the primitive `rope` takes them.
---@param model Module
---@param count integer
---@param like Tensor which will be turned
---@return Tensor angles [count, D]
function rotary.angles(model, count, like)
  local width, scaling = model.blocks[1].attention.head_dim, model.config.rope_scaling
  if width % 2 ~= 0 then check.fail("rope", "head_dim is %d; it must be even", width) end
  local exponents = ops.ramp(0, -2 / width, "float64", like.device, width / 2)
  local rates = ops.pow(model.config.rope_base, exponents)
  if scaling then -- slow pairs are slowed by the factor, fast ones kept, and the others blended
    local turns = rates * (scaling.original_max_position_embeddings / (2 * math.pi))
    local low, high = scaling.low_freq_factor, scaling.high_freq_factor
    local kept = ((turns - low) / (high - low)):clamp(0, 1)
    rates = rates * (kept + (1 - kept) / scaling.factor)
  end
  local angles = ops.ramp(0, 1, "float64", like.device, count, 1) * rates
  return neap.cat({ angles:cos(), angles:sin() }, 2):to(dtype.compute(like.dtype))
end

---@param x Tensor [..., T, D]
---@param angles Tensor? [T, D]
---@return Tensor
function rotary.turn(x, angles) return angles and ops.rope(x, angles, false) or x end

---Causal attention over a whole sequence, with the model's own angles.
---@param model Module
---@return neap.Attend
function rotary.attend(model)
  return function(layer, q, k, v)
    local angles = rotary.angles(model, q:size(-2), q)
    local options = { causal = true, dropout = layer.training and layer.dropout or 0 }
    return neap.attention(rotary.turn(q, angles), rotary.turn(k, angles), v, options)
  end
end

return rotary
