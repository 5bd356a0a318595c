-- What llama.cpp assumes of some families, where a file has no key or the key is not a plain option.
local check = require "neap.base.check"

---@class neap.GgufVariant
---@field read fun(header: neap.GgufHeader, name: string, c: table<string, any>)? after the plain keys
---@field write fun(c: table<string, any>, own: table<string, any>) the same; `own` has no prefix

---@type table<string, neap.GgufVariant>
local variants = {}

local PATTERN, WINDOW = "attention.sliding_window_pattern", "attention.sliding_window"

---@param is_sound any
---@param what string
local function need(is_sound, what)
  if not is_sound then check.fail("save", "llama.cpp needs %s", what) end
end

variants.Mistral = {
  write = function(c)
    need(
      not c.window or c.window >= c.context,
      "a Mistral's config.context to be within its window"
    )
  end,
}

variants.Phi3 = {
  read = function(header, name, c)
    local window = header:get(name .. "." .. WINDOW, "count", 0)
    c.window = window > 0 and window or nil
    if c.rope_dim == (c.head_dim or c.width / c.heads) then c.rope_dim = nil end
  end,
  write = function(c, own)
    need(c.head_dim * c.heads == c.width, "a Phi3's heads to add up to its width")
    own[WINDOW], own["rope.dimension_count"] = c.window or 0, c.rope_dim or c.head_dim
  end,
}

variants.Qwen3MoE = {
  write = function(c)
    need(not c.dense_layers[1], "experts in every layer")
    need(c.normalize, "experts whose shares are normalized")
  end,
}

---@param header neap.GgufHeader
---@param key string
---@param layers integer
---@param period integer unless the file says
---@return integer[] full_layers
local function read_pattern(header, key, layers, period)
  local is_local = type(header.fields[key]) == "table" and header:list(key) --[[@as any[]?]]
  if is_local and #is_local ~= layers then header.reader:fail("%s must list every layer", key) end
  period = is_local and period or header:get(key, "count", period)
  local full = {}
  for i = 1, layers do
    local is_full = not is_local and period > 0 and i % period == 0
      or is_local and (is_local[i] == false or is_local[i] == 0)
    full[#full + 1] = is_full and i or nil
  end
  return full
end

---@param period integer of the layers with no window
---@param largest integer the layers of the one size that scales its scores in another way
---@return neap.GgufVariant
local function gemma(period, largest)
  local function scale_of(c)
    return (c.layers ~= largest and c.head_dim or math.floor(c.width / c.heads)) ^ -0.5
  end
  local function read(header, name, c)
    local is_third, prefix = name == "gemma3", name .. "."
    local window =
      header:get(prefix .. WINDOW, is_third and "count" or "size", is_third and 0 or 4096)
    c.scale, c.window = scale_of(c), window > 0 and window or nil
    local key = window > 0 and prefix .. PATTERN or ""
    c.full_layers = read_pattern(header, key, c.layers, window > 0 and period or 1)
    if
      not is_third
      and header:get(prefix .. "rope.freq_base_swa", "amount", c.rope_base) ~= c.rope_base
    then
      header.reader:fail("%srope.freq_base_swa is not supported", prefix)
    end
  end
  local function write(c, own)
    local is_alike = math.abs((c.scale or c.head_dim ^ -0.5) / scale_of(c) - 1) < 1e-9
    need(is_alike, ("this model's scale to be %.6g"):format(scale_of(c)))
    if c.softcap then
      need(c.softcap > 0 and c.logit_softcap > 0 and c.tied, "a Gemma2 to be capped and tied")
    end
    local is_local, is_usual = {}, true
    for i = 1, c.layers do
      is_local[i] = 1
    end
    for _, i in ipairs(c.full_layers) do
      is_local[i] = 0
    end
    for i = 1, c.layers do
      is_usual = is_usual and (is_local[i] == 0) == (i % period == 0)
    end
    own[WINDOW], own[PATTERN] = c.window or 4096, not is_usual and is_local or nil
  end
  return { read = read, write = write }
end

variants.Gemma2, variants.Gemma3 = gemma(2, 46), gemma(6, 62)

return variants
