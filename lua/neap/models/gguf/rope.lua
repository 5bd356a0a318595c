-- Stretched rotary positions. GGUF gives one factor for all pairs, or a tensor with one for each.
local check = require "neap.base.check"
local gguf = require "neap.io.gguf"
local neap = require "neap.ops"
local rotary = require "neap.nn.rotary"
local types = require "neap.io.gguf.types"

local rope = {
  FACTORS = "rope_freqs.weight",
  SHORT = "rope_factors_short.weight",
  LONG = "rope_factors_long.weight",
}

local GAIN, ORIGINAL = ".rope.scaling.attn_factor", ".rope.scaling.original_context_length"

---@param c table<string, any> a model's options
---@param scaling table
---@return Tensor factors [D / 2] by which each pair is slowed
local function factors_of(c, scaling)
  local plain =
    { head_dim = c.rope_dim or c.head_dim or c.width / c.heads, rope_base = c.rope_base }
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
---@param name string of a tensor
---@param count integer
---@param linear number
---@return Tensor factors
local function read_factors(header, name, count, linear)
  local reader, entry = header.reader, header.named[name]
  if entry and check.shape_text(entry.shape) ~= check.shape_text { count } then
    reader:fail("%s must have shape [%d]", name, count)
  end
  local factors = entry and gguf.read_tensor(reader, entry, false) or neap.ones(count)
  factors = factors:to "float64" * linear
  if not (factors:gt(0):all():item() and factors:max():item() < math.huge) then
    reader:fail "rope's factors must be finite, and above 0"
  end
  return factors
end

---@param header neap.GgufHeader
---@param family neap.GgufFamily
---@param c table<string, any> whose sizes are known to be sound
---@return table? rope_scaling
function rope.read(header, family, c)
  local reader, linear = header.reader, read_linear(header, family)
  local entry = family.has_rope_factors and header.named[rope.FACTORS]
  local count = (c.rope_dim or c.head_dim or c.width / c.heads) / 2
  if count % 1 ~= 0 or c.rope_base == 0 then
    reader:fail "rope needs even heads, and a base above 0"
  end
  local gain = header:get(family.name .. GAIN, "amount", 1)
  if header.named[rope.SHORT] or header.named[rope.LONG] or gain ~= 1 then
    return {
      factors = read_factors(header, rope.SHORT, count, linear):totable(),
      long_factors = read_factors(header, rope.LONG, count, linear):totable(),
      original_max_position_embeddings = header:get(family.name .. ORIGINAL, "size", c.context),
      attention_factor = gain,
    }
  end
  if not entry and linear == 1 then return nil end
  if c.local_rope_base then return { linear = linear } end
  local factors = read_factors(header, rope.FACTORS, count, linear)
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

---@param name string
---@param factors Tensor
---@return neap.GgufOutput
local function output_of(name, factors)
  local function make() return factors end
  return { name = name, shape = factors.shape, type = assert(types.find "f32"), make = make }
end

---@param family neap.GgufFamily
---@param c table<string, any>
---@param metadata table<string, any>
---@return neap.GgufOutput?
---@return neap.GgufOutput?
function rope.write(family, c, metadata)
  local scaling = c.rope_scaling
  if not scaling then return nil end
  local factors = factors_of(c, scaling):to "float32"
  local is_long = scaling.long_factors or scaling.attention_factor
  if is_long and family.has_long_rope then
    metadata[family.name .. GAIN] = scaling.attention_factor
    metadata[family.name .. ORIGINAL] = scaling.original_max_position_embeddings
    local long = scaling.long_factors and neap.tensor(scaling.long_factors, { dtype = "float32" })
    return output_of(rope.SHORT, factors), output_of(rope.LONG, long or factors)
  elseif not is_long and factors:min():item() == factors:max():item() then
    metadata[family.name .. ".rope.scaling.type"] = "linear"
    metadata[family.name .. ".rope.scaling.factor"] = factors:max():item()
    return nil
  elseif is_long or not family.has_rope_factors then
    check.fail("save", "GGUF has no place for the rope_scaling of a %s", family.class)
  end
  return output_of(rope.FACTORS, factors)
end

return rope
