-- Stretched rotary positions. GGUF gives one factor for all pairs, or a tensor with one for each.
local check = require "neap.base.check"
local gguf = require "neap.io.gguf"
local neap = require "neap.ops"
local rotary = require "neap.nn.rotary"
local types = require "neap.io.gguf.types"

local rope = { FACTORS = "rope_freqs.weight" }

---@param c table<string, any> a model's options
---@param scaling table
---@return Tensor factors [D / 2] by which each pair is slowed
local function factors_of(c, scaling)
  local plain = { head_dim = c.head_dim or c.width / c.heads, rope_base = c.rope_base }
  local rates = rotary.rates(plain, "cpu")
  plain.rope_scaling = scaling
  return rates / rotary.rates(plain, "cpu")
end

---@param header neap.GgufHeader
---@param family neap.GgufFamily
---@return number factor
local function read_linear(header, family)
  local prefix = family.name .. ".rope."
  local kind = header:get(prefix .. "scaling.type", "string", "linear")
  if kind ~= "linear" and kind ~= "none" then
    header.reader:fail("%sscaling.type = %s is not supported", prefix, check.describe(kind))
  end
  local factor = header:get(prefix .. "scaling.factor", "amount")
    or header:get(prefix .. "scale_linear", "amount", 0)
  return kind == "linear" and factor > 0 and factor or 1
end

---@param header neap.GgufHeader
---@param family neap.GgufFamily
---@param c table<string, any> whose sizes are known to be sound
---@return table? rope_scaling
function rope.read(header, family, c)
  local reader, linear = header.reader, read_linear(header, family)
  local entry = family.has_rope_factors and header.named[rope.FACTORS]
  local count = (c.head_dim or c.width / c.heads) / 2
  if count % 1 ~= 0 or c.rope_base == 0 then
    reader:fail "rope needs even heads, and a base above 0"
  end
  if not entry and linear == 1 then return nil end
  if entry and check.shape_text(entry.shape) ~= check.shape_text { count } then
    reader:fail("%s must have shape [%d]", rope.FACTORS, count)
  end
  local factors = entry and gguf.read_tensor(reader, entry, false) or neap.ones(count)
  factors = factors:to "float64" * linear
  if not (factors:gt(0):all():item() and factors:max():item() < math.huge) then
    reader:fail "rope's factors must be finite, and above 0"
  end
  -- Where they are Llama 3's, its own settings are what Transformers can read.
  local usual = {
    factor = factors:max():item(),
    low_freq_factor = 1,
    high_freq_factor = 4,
    original_max_position_embeddings = 8192,
  }
  local is_usual = (factors_of(c, usual) / factors - 1):abs():max():item() < 1e-5
  return is_usual and usual or { factors = factors:totable() }
end

---@param family neap.GgufFamily
---@param c table<string, any>
---@param metadata table<string, any>
---@return neap.GgufOutput?
function rope.write(family, c, metadata)
  if not c.rope_scaling then return nil end
  local factors = factors_of(c, c.rope_scaling):to "float32"
  if factors:min():item() == factors:max():item() then
    metadata[family.name .. ".rope.scaling.type"] = "linear"
    metadata[family.name .. ".rope.scaling.factor"] = factors:max():item()
    return nil
  elseif not family.has_rope_factors then
    check.fail("save", "GGUF has no place for the rope_scaling of a %s", family.class)
  end
  local function make() return factors end
  return { name = rope.FACTORS, shape = factors.shape, type = assert(types.find "f32"), make = make }
end

return rope
