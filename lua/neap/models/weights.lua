-- Between the tensors that Transformers saves and a model's parameters.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local json = require "neap.io.json"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local paths = require "neap.nn.paths"

local weights = {}

-- The published names of our layers; # is a block's number. Several names mean that our layer is
-- those, one above another. GPT-2 keeps its blocks' matrices as [in, out].
local GPT2 = {
  prefix = "transformer.",
  tokens = { "wte" },
  positions = { "wpe" },
  norm = { "ln_f" },
  head = { "lm_head" },
  ["#.norm1"] = { "h.#.ln_1" },
  ["#.attention.qkv"] = { "h.#.attn.c_attn" },
  ["#.attention.out"] = { "h.#.attn.c_proj" },
  ["#.norm2"] = { "h.#.ln_2" },
  ["#.mlp.up"] = { "h.#.mlp.c_fc" },
  ["#.mlp.down"] = { "h.#.mlp.c_proj" },
}

local LLAMA = {
  prefix = "model.",
  tokens = { "embed_tokens" },
  norm = { "norm" },
  head = { "lm_head" },
  ["#.norm1"] = { "layers.#.input_layernorm" },
  ["#.attention.qkv"] = {
    "layers.#.self_attn.q_proj",
    "layers.#.self_attn.k_proj",
    "layers.#.self_attn.v_proj",
  },
  ["#.attention.q_norm"] = { "layers.#.self_attn.q_norm" },
  ["#.attention.k_norm"] = { "layers.#.self_attn.k_norm" },
  ["#.attention.out"] = { "layers.#.self_attn.o_proj" },
  ["#.norm2"] = { "layers.#.post_attention_layernorm" },
  ["#.mlp.up"] = { "layers.#.mlp.gate_proj", "layers.#.mlp.up_proj" },
  ["#.mlp.down"] = { "layers.#.mlp.down_proj" },
}

---@param changes table<string, string[]>
---@return table
local function like_llama(changes) return setmetatable(changes, { __index = LLAMA }) end

local GEMMA = like_llama {
  ["#.post_norm1"] = { "layers.#.post_attention_layernorm" },
  ["#.norm2"] = { "layers.#.pre_feedforward_layernorm" },
  ["#.post_norm2"] = { "layers.#.post_feedforward_layernorm" },
}

local NAMES = {
  Gemma2 = GEMMA,
  Gemma3 = GEMMA,
  Phi3 = like_llama {
    ["#.attention.qkv"] = { "layers.#.self_attn.qkv_proj" },
    ["#.mlp.up"] = { "layers.#.mlp.gate_up_proj" },
  },
  Qwen3MoE = like_llama { ["#.mlp.router"] = { "layers.#.mlp.gate" } },
}

-- The matrices of one expert, which our layer has transposed, side by side, and in a stack.
local EXPERT = { up = { "gate_proj", "up_proj" }, down = { "down_proj" } }

---@param model Module
---@return table
local function names_of(model) return NAMES[module.name(model)] or model.positions and GPT2 or LLAMA end

local HEAD = "lm_head.weight"

---@class neap.Link
---@field names string[] published, without the prefix
---@field rows integer[] how many each of them has
---@field saved string[]? the names, with the prefix where they have one
---@field is_transposed boolean?
---@field experts integer? in the stack

---@param number integer of a block
---@param kind "up"|"down"
---@param x Tensor [experts, in, out]
---@return neap.Link
local function link_of_experts(number, kind, x)
  local link = { names = {}, rows = {}, experts = #x }
  for expert = 0, #x - 1 do
    for _, name in ipairs(EXPERT[kind]) do
      table.insert(
        link.names,
        ("layers.%d.mlp.experts.%d.%s.weight"):format(number - 1, expert, name)
      )
      table.insert(link.rows, x:size(3) / #EXPERT[kind])
    end
  end
  return link
end

---@param model Module as its class made it
---@param name string of one of its tensors
---@param x Tensor
---@return neap.Link
local function link_of(model, name, x)
  local number, rest = name:match "^blocks%.(%d+)(%..*)$"
  local layer, kind = (number and "#" .. rest or name):match "^(.*)%.(%a+)$"
  if layer == "#.mlp" then
    return link_of_experts(tonumber(number) --[[@as integer]], kind, x)
  end
  local layers = names_of(model)[layer] --[[@as string[] ]]
  local link = { names = {}, rows = {} }
  link.is_transposed = model.positions ~= nil and number ~= nil and x.ndim == 2
  for i, pattern in ipairs(layers) do
    link.names[i] = pattern:gsub("#", tostring((tonumber(number) or 0) - 1)) .. "." .. kind
    link.rows[i] = #x / #layers
  end
  if #layers == 3 then
    local attention = model.blocks[tonumber(number)].attention
    local shared = attention.kv_heads * attention.head_dim
    link.rows = { attention.heads * attention.head_dim, shared, shared }
  end
  return link
end

---What Transformers has in the place of a Linear, if it is where a language model's class puts one.
---@param model Module
---@param path string
---@param weight Tensor
---@return string[]? names of its layers
---@return integer[]? rows of each
function weights.published(model, path, weight)
  local mapped = mapping.of(model)
  if mapped then
    return require("neap.models.mapping.links").published(mapped, model, path, weight)
  end
  local family = names_of(model)
  local is_known = model.config and model.tokens and family[path:gsub("^blocks%.%d+", "#")]
  if type(is_known) ~= "table" then return nil end
  local link = link_of(model, path .. ".weight", weight)
  for i, name in ipairs(link.names) do
    link.names[i] = (name == HEAD and "" or family.prefix) .. name:gsub("%.weight$", "")
  end
  return link.names, link.rows
end

---Drops the names' prefix, the constants that older versions saved, and Gemma 3's vision tower.
---@param tensors table<string, Tensor>
---@return table<string, Tensor> tensors
---@return boolean is_tied whether the head is absent or equal to the embedding
function weights.tidy(tensors)
  local tidy = {}
  for name, x in pairs(tensors) do
    local is_constant = name:find "%.attn%.bias$"
      or name:find "%.attn%.masked_bias$"
      or name:find "rotary_emb%.inv_freq$"
    local short = name:match "^transformer%.(.*)" or name:match "^model%.(.*)" or name
    short = short:match "^language_model%.model%.(.*)"
      or short:match "^language_model%.(.*)"
      or short
    if is_constant or short:find "^vision_tower%." or short:find "^multi_modal_projector%." then
      core.free(x)
    else
      tidy[short] = x
    end
  end
  local head, tokens = tidy[HEAD], tidy["wte.weight"] or tidy["embed_tokens.weight"]
  if not (head and tokens) then return tidy, true end
  local is_alike = check.shape_text(head.shape) == check.shape_text(tokens.shape)
  return tidy, is_alike and head:eq(tokens):all():item()
end

---@param place string for messages
---@param link neap.Link
---@param parameter Tensor
---@param tensors table<string, Tensor> from which its parts are removed
---@return Tensor[] parts
function weights.take_parts(place, link, parameter, tensors)
  local parts, shape = {}, parameter.shape
  if link.experts then shape[3] = nil end
  for i, name in ipairs(link.names) do
    local x = tensors[name] or check.fail("load", "%s: it lacks %s", place, name)
    shape[1] = link.rows[i]
    local wanted = check.shape_text(link.is_transposed and { shape[2], shape[1] } or shape)
    if check.shape_text(x.shape) ~= wanted then
      local found = check.shape_text(x.shape)
      check.fail(
        "load",
        "%s: %s has shape %s, and config.json needs %s",
        place,
        name,
        found,
        wanted
      )
    elseif dtype.is_float(parameter.dtype) and not x.dtype:find "float[136]" then
      check.fail("load", "%s: %s is %s; quantized weights are not supported", place, name, x.dtype)
    end
    parts[i], tensors[name] = x, nil
  end
  return parts
end

---@param parameter Tensor
---@param parts Tensor[]
---@param link neap.Link
function weights.assign(parameter, parts, link)
  local x = (#parts > 1 and neap.cat(parts) or parts[1]):to(parameter.device):to(parameter.dtype)
  if x == parts[1] then x = x:clone() end -- which may show a file
  if link.experts then x = x:view(link.experts, -1, x:size(2)):transpose(2, 3):contiguous() end
  x = (link.is_transposed and x:t():contiguous() or x):detach()
  x.requires_grad = parameter.requires_grad
  core.set_data(parameter, x)
  absent.note_made(parameter)
  for _, part in ipairs(parts) do
    core.free(part)
  end
end

---Gives an uninitialised model its values. The tensors are used up.
---@param place string for messages
---@param model Module
---@param tensors table<string, Tensor> tidied
function weights.read(place, model, tensors)
  if not model.head then
    local tokens = link_of(model, "tokens.weight", model.tokens.weight).names[1]
    tensors[tokens], tensors[HEAD] = tensors[tokens] or tensors[HEAD], nil
  end
  local jobs = {}
  for i, entry in ipairs(model:named_parameters()) do
    local link = link_of(model, entry[1], entry[2])
    jobs[i] = { entry[2], weights.take_parts(place, link, entry[2], tensors), link }
  end
  local extra = json.keys(tensors)[1]
  if extra then
    check.fail("load", "%s: config.json has no place for %s", place, extra:sub(1, 200))
  end
  for _, job in ipairs(jobs) do
    core.keep(core.mark(), weights.assign(unpack(job)))
  end
end

---@param tensors table<string, Tensor>
---@return string? dtype if they all have it, and it is of half precision
function weights.shared_half(tensors)
  local found = nil
  for _, x in pairs(tensors) do
    if x.dtype ~= (found or x.dtype) or not x.dtype:find "float16$" then return nil end
    found = x.dtype
  end
  return found
end

---The model's float dtype, or one that holds all of them if it has several.
---@param model Module
---@return string
function weights.precision(model)
  local found = nil
  for _, named in ipairs(paths.distinct(model, check.is_weight)) do
    local own = named[2].dtype
    if dtype.is_float(own) and own ~= found and found ~= "float64" then
      found = found and dtype.compute(own) or own
    end
  end
  return found or "float32"
end

---Raises if the model has a tensor that its class would not make.
---@param model Module
---@param live neap.Live
---@return table<string, Tensor|Quantized> by name
function weights.held(model, live)
  local held, places = {}, live.skeleton:state_dict()
  paths.walk(model, function(name, value)
    if not check.is_weight(value) then return end
    if not places[name] then
      check.fail("save", "Transformers has no place for %s; merge or remove it first", name)
    end
    held[name] = check.is_tensor(value) and value:detach() or value
  end)
  return held
end

---@param name string for messages
---@param own Tensor|Quantized
---@param precision string
---@return Tensor
function weights.convert(name, own, precision)
  local exact = check.is_quantized(own) and own:dequantize "float32" or own --[[@as Tensor]]
  local x = exact:to(precision)
  if x.dtype == "float16" and exact.dtype ~= "float16" and x:abs():max():item() == math.huge then
    check.fail("save", "%s is too large for float16", name)
  end
  return x
end

---@param model Module
---@param live neap.Live
---@param precision string
---@return table<string, Tensor> tensors by their published names
function weights.write(model, live, precision)
  local state, places, tensors = weights.held(model, live), live.skeleton:state_dict(), {}
  places["head.weight"] = not live.options.tied and places["head.weight"] or nil
  for _, name in ipairs(json.keys(places)) do
    local link = link_of(live.skeleton, name, places[name])
    local own = state[name] or neap.zeros(places[name].shape) -- a bias that the model goes without
    local function convert() return core.keep(core.mark(), weights.convert(name, own, precision)) end
    local x = own.dtype == precision and convert() or absent.derive(own, precision, convert)
    if link.experts then x = x:transpose(2, 3):flatten(1, 2) end
    for i, part in ipairs { x:split(link.rows, 1) } do
      local prefix = link.names[i] == HEAD and "" or names_of(live.skeleton).prefix
      tensors[prefix .. link.names[i]] = link.is_transposed and part:t() or part
    end
  end
  return tensors
end

return weights
