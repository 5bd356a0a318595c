-- One vector for a text from its tokens' states.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"

local pooling = {}

local MOST_MODES = 64

---@param x Tensor [..., T, C]
---@param shares Tensor [..., T, 1]
---@return Tensor sum [..., C]
---@return Tensor total [..., 1] of the shares
local function weigh(x, shares)
  return shares:gt(0):where(x * shares, 0):sum(-2), shares:sum(-2):clamp(1e-9)
end

---@param x Tensor
---@param shares Tensor
---@return Tensor
local function mean(x, shares) return neap.div(weigh(x, shares)) end

---Each has its name, its flag in a file, and its formula. `is_pooled` is 1 or 0 for each token, and so
---is `is_text`, which a prompt's tokens are too.
---@type { [1]: string, [2]: string, [3]: fun(x: Tensor, is_pooled: Tensor, is_text: Tensor): Tensor }[]
pooling.MODES = {
  {
    "cls",
    "cls_token",
    function(x, is_pooled) return mean(x, is_pooled * is_pooled:cumsum(-2):eq(1)) end,
  },
  {
    "max",
    "max_tokens",
    function(x, is_pooled) return is_pooled:gt(0):where(x, -math.huge):max(-2) end,
  },
  { "mean", "mean_tokens", mean },
  {
    "mean_sqrt_len_tokens",
    "mean_sqrt_len_tokens",
    function(x, is_pooled)
      local sum, count = weigh(x, is_pooled)
      return sum / count:sqrt()
    end,
  },
  {
    "weightedmean",
    "weightedmean_tokens",
    function(x, is_pooled, is_text) return mean(x, is_pooled * is_text:cumsum(-2)) end,
  },
  {
    "lasttoken",
    "lasttoken",
    function(x, is_pooled)
      return mean(x, is_pooled * is_pooled:cumsum(-2):eq(is_pooled:sum(-2, { keepdim = true })))
    end,
  },
}

---@param name any
---@return table row of MODES
local function mode_named(name)
  local known = {}
  for i, mode in ipairs(pooling.MODES) do
    if mode[1] == name then return mode end
    known[i] = mode[1]
  end
  local format = "unknown mode %s; it has %s"
  return check.fail("Pooling", format, check.describe(name), table.concat(known, ", "))
end

---@param holder table a Pooling, or its options
---@return string[]
function pooling.modes_of(holder)
  local modes = holder.modes
  return type(modes) == "table" and modes or { modes }
end

---@param vectors Tensor [..., C]
---@return Tensor of length 1
function pooling.normalize(vectors)
  return vectors / vectors:norm(-1, { keepdim = true }):clamp(1e-12)
end

---@param mask any
---@param all Tensor [..., T] of ones
---@return Tensor [..., T, 1] of ones and zeros
local function read_mask(mask, all)
  if mask == nil then return all:unsqueeze(-1) end
  local shape, wanted = check.argument("Pooling", "the mask", "tensor", mask).shape, all.shape
  local is_shared = #shape == 1 and shape[1] == wanted[#wanted]
  if
    mask.dtype ~= "bool" or not (is_shared or table.concat(shape, " ") == table.concat(wanted, " "))
  then
    local format = "the mask is %s %s; it must be bool %s"
    check.fail("Pooling", format, mask.dtype, check.shape_text(shape), check.shape_text(wanted))
  end
  return (all * mask:to(all.device)):unsqueeze(-1)
end

---@param self Module
---@param states Tensor [..., T, C]
---@param mask Tensor? [..., T]
---@param pooled Tensor? the same, false at tokens to leave out
---@return Tensor [..., C] in float32 or wider
local function forward(self, states, mask, pooled)
  if check.argument("Pooling", "the states", "tensor", states).ndim < 2 then
    local shape = check.shape_text(states.shape)
    check.fail("Pooling", "the states have shape %s; it must be [B, T, C]", shape)
  end
  local x = states.dtype == "float64" and states or states:to "float32"
  local all = neap.ones_like(x:detach():select(-1, 1))
  local is_text, each = read_mask(mask, all), {}
  local is_pooled = pooled and is_text * read_mask(pooled, all) or is_text
  for i, name in ipairs(pooling.modes_of(self)) do
    each[i] = mode_named(name)[3](x, is_pooled, is_text)
  end
  local y = #each == 1 and each[1] or neap.cat(each, -1)
  for _, step in ipairs(self.dense) do
    y = step(y:to(states.dtype)):to(x.dtype)
  end
  y = self.normalize and pooling.normalize(y) or y
  return self.dimensions and y:narrow(-1, 1, math.min(self.dimensions, y:size(-1))) or y
end

pooling.Pooling = layer.class("Pooling", "", {
  modes = { "source", "mean" },
  normalize = false,
  dimensions = { "size" },
  max_length = { "size" },
  lowercase = false,
  prompts = { "table", {} },
  prompt_name = { "string" },
  include_prompt = true,
  similarity = { "string" },
}, function(self, options)
  local modes = pooling.modes_of(options)
  if #modes > MOST_MODES then check.fail("Pooling", "it takes up to %d modes", MOST_MODES) end
  self.modes, self.dense, self.prompts = {}, {}, {}
  for i = 1, math.max(#modes, 1) do
    self.modes[i] = mode_named(modes[i])[1]
  end
  for name, text in pairs(options.prompts) do
    check.argument("Pooling", "each prompt's name", "string", name)
    self.prompts[name] = check.argument("Pooling", "each prompt", "string", text)
  end
  if options.prompt_name and not self.prompts[options.prompt_name] then
    check.fail("Pooling", "there is no prompt named %s", check.describe(options.prompt_name))
  end
  self.normalize, self.dimensions = options.normalize, options.dimensions
  self.max_length, self.lowercase = options.max_length, options.lowercase
  self.prompt_name, self.include_prompt = options.prompt_name, options.include_prompt
  self.similarity = options.similarity
end, forward)

-- Assigning sentence-transformers' name for a field would have no effect.
local init = pooling.Pooling.init
function pooling.Pooling:init(...)
  init(self, ...)
  module.guard_settings(self, "mode pooling_mode max_seq_length default_prompt_name truncate_dim")
end

return pooling
