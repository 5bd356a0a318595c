-- `neap.quantize` and `neap.dequantize`, which change the weights of a module in place.
local check = require "neap.base.check"
local core = require "neap.core"
local module = require "neap.nn.module"
local paths = require "neap.nn.paths"
local quantized = require "neap.ops.quantized"
local sites = require "neap.models.lora.sites"
local transformer = require "neap.models.transformer"

local M = {}

---The type of most matrices in each mix, and of queries, keys and values that are one matrix.
local MIXES = {
  q4_k_m = { most = "q4_k", fused = "q5_k" },
  q5_k_m = { most = "q5_k", fused = "q6_k" },
}

---For a width that 256 does not divide: a type of 32 values a block that is no coarser.
local SHORTER = { q4_k = "q5_0", q5_k = "q5_1", q6_k = "q8_0" }

---The matrices that suffer most from rounding, by the ends of their names.
local ROLES = {
  values = { "v_proj", "value" },
  down = { "down_proj", "mlp.c_proj", "mlp.down" },
  fused = { "c_attn", "qkv" },
}

---@param path string
---@param ends string[]
---@return string? the first of those that it has
local function ending(path, ends)
  for _, last in ipairs(ends) do
    if ("." .. path):sub(-#last - 1) == "." .. last then return last end
  end
end

---Rows of a weight that take one type.
---@class neap.Share
---@field rows integer
---@field role string? a key of ROLES, or "head"
---@field turn integer? among those with its role, from 0

---@param model Module
---@param path string
---@param layer Module
---@param counts table<string, integer> of each role so far
---@return neap.Share[]
local function shares_of(model, path, layer, counts)
  local head = model.tokens and (model.head or model.tokens)
  if module.is_module(head) and (head.base or head).weight == layer.weight then
    return { { rows = #layer.weight, role = "head" } }
  end
  local shares, site = {}, { path = path:gsub("%.base$", ""), layer = layer }
  local names, rows = sites.matrices(model, site --[[@as neap.Site]])
  for i, name in ipairs(names) do
    shares[i] = { rows = rows[i] }
    for role, ends in pairs(ROLES) do
      if ending(name, ends) then
        shares[i].role, shares[i].turn = role, counts[role] or 0
        counts[role] = shares[i].turn + 1
      end
    end
  end
  return shares
end

---A mix is finer in the first and last eighths of the layers, and in every third between them.
---@param turn integer
---@param count integer
---@return boolean
local function is_favoured(turn, count)
  local eighth = math.floor(count / 8)
  return turn < eighth or turn >= math.floor(7 * count / 8) or (turn - eighth) % 3 == 2
end

---@param name string of a type or a mix
---@param share neap.Share
---@param counts table<string, integer>
---@return string
local function type_for(name, share, counts)
  local mix = MIXES[name]
  if share.role == "head" and name:find "^q[45]" then return "q6_k" end
  if not (mix and share.role) then return mix and mix.most or name end
  if share.role == "fused" then return mix.fused end
  return is_favoured(share.turn, counts[share.role]) and "q6_k" or mix.most
end

---@param weight Tensor|Quantized
---@param types string[]
---@param shares neap.Share[]
---@return Tensor|Quantized the weight itself if no block divides its width
local function round(weight, types, shares)
  local width, parts, done = weight:size(2), {}, 0
  for i, type in ipairs(types) do
    types[i] = width % quantized.types[type].values == 0 and type or SHORTER[type] or type
    if width % quantized.types[types[i]].values > 0 then return weight end
  end
  local exact = ({ f16 = "float16", bf16 = "bfloat16" })[check.is_quantized(weight) and weight.type]
  local x = check.is_quantized(weight) and weight:dequantize(exact or "float32")
    or core.detach(weight)
  for i, share in ipairs(shares) do
    parts[i], done = quantized.round(x:narrow(1, done + 1, share.rows), types[i]), done + share.rows
  end
  return quantized.new(parts, weight.dtype)
end

---Routers and learned positions are small, and rounding them costs much.
---@param model Module
---@param skip string[]
---@return table<Tensor|Quantized, boolean>
local function weights_to_leave(model, skip)
  local left, is_used = {}, {}
  paths.walk(model, function(path, value, owner, key)
    local asked = ending(path, skip)
    local is_small = key == "router" and module.is_module(owner) and module.name(owner) == "MoE"
      or (key == "positions" or key == "types") and owner.tokens
    if module.is_module(value) and (asked or is_small) then
      paths.walk(value, function(_, weight) left[weight] = true end)
      is_used[asked or false] = true
    end
  end)
  for _, name in ipairs(skip) do
    if not is_used[name] then check.fail("quantize", "the model has no layer named '%s'", name) end
  end
  return left
end

---@param model Module
---@param skip string[]
---@return table<Tensor|Quantized, neap.Share[]>
---@return table<string, integer> counts of each role
local function plan(model, skip)
  local shares, counts, left = {}, {}, weights_to_leave(model, skip)
  for _, entry in ipairs(model:named_modules()) do
    local class, weight = module.stock_name(entry[2]), entry[2].weight
    if (class == "Linear" or class == "Embedding") and not (left[weight] or shares[weight]) then
      shares[weight] = shares_of(model, entry[1], entry[2], counts)
    end
  end
  return shares, counts
end

---@param name string of the function
---@param model any
local function begin(name, model)
  if not module.is_module(model) then
    check.fail(name, "the model must be a module, not %s", check.describe(model))
  end
  rawset(model, transformer.DECODER, nil) -- it holds the old weights
end

local read_quantize =
  check.signature("quantize", "model:table type:string", { skip = { "table", {} } })

---Rounds the weights of a module's Linear and Embedding layers to blocks, in place.
---@param ... any the module, a type or a mix, and `{ skip = names }`
---@return Module
function M.quantize(...)
  local model, name, options = read_quantize(...)
  begin("quantize", model)
  if not (quantized.types[name] or MIXES[name]) then
    local known = check.key_list(quantized.types) .. ", " .. check.key_list(MIXES)
    check.fail("quantize", "unknown type %s; it takes %s", check.describe(name), known)
  end
  for key, layer in pairs(options.skip) do
    check.argument("quantize", "each layer to skip", "string", type(key) == "number" and layer)
  end
  local shares, counts = plan(model, options.skip)
  local is_changed = false
  paths.replace(model, function(value) return shares[value] ~= nil end, function(weight)
    local types = {}
    for i, share in ipairs(shares[weight]) do
      types[i] = type_for(name, share, counts)
    end
    local rounded = core.keep(core.mark(), round(weight, types, shares[weight]))
    is_changed = is_changed or rounded ~= weight
    return rounded
  end)
  if not is_changed then
    check.fail("quantize", "the model has no Linear or Embedding with a width that 32 divides")
  end
  return model
end

local read_dequantize = check.signature("dequantize", "model:table", {})

---Makes parameters of a module's quantised weights again, in place.
---@param ... Module
---@return Module
function M.dequantize(...)
  local model = read_dequantize(...)
  begin("dequantize", model)
  paths.replace(
    model,
    check.is_quantized,
    function(weight) return core.keep(core.mark(), module.parameter(weight:dequantize())) end
  )
  return model
end

core.name_function(M.quantize, "quantize")
core.name_function(M.dequantize, "dequantize")

return M
