-- What llama.cpp calls each family of models, its settings and its tensors.
local families = {}

---@class neap.GgufFamily
---@field name string `general.architecture`
---@field class string in neap.models
---@field keys table<string, { [1]: string, [2]: string, [3]: any }> option -> key, kind, default
---@field layers table<string, string[]> # is a block's number; several names lie one above another
---@field interleaves boolean? whether rope's pairs are neighbours in the rows of q and k
---@field has_rope_factors boolean? whether llama.cpp reads rope_freqs.weight
---@field has_long_rope boolean? or a pair of tensors, for short and for long sequences
---@field shifts_norms boolean? whether a norm's weights are stored with their 1 added

---@generic K, V
---@param base table<K, V>
---@param changes table<K, V>
---@return table<K, V>
local function with(base, changes)
  for key, value in pairs(base) do
    if changes[key] == nil then changes[key] = value end
  end
  return changes
end

-- A default of false leaves the option to the class.
local KEYS = {
  context = { "context_length", "size" },
  layers = { "block_count", "size" },
  width = { "embedding_length", "size" },
  hidden = { "feed_forward_length", "size" },
  heads = { "attention.head_count", "size" },
}

local ROTARY_KEYS = with(KEYS, {
  kv_heads = { "attention.head_count_kv", "size", false },
  head_dim = { "attention.key_length", "size", false },
  eps = { "attention.layer_norm_rms_epsilon", "amount" },
  rope_base = { "rope.freq_base", "amount", 1e4 },
})

local LAYERS = {
  tokens = { "token_embd" },
  positions = { "position_embd" },
  norm = { "output_norm" },
  head = { "output" },
  ["#.norm1"] = { "blk.#.attn_norm" },
  ["#.attention.qkv"] = { "blk.#.attn_q", "blk.#.attn_k", "blk.#.attn_v" },
  ["#.attention.q_norm"] = { "blk.#.attn_q_norm" },
  ["#.attention.k_norm"] = { "blk.#.attn_k_norm" },
  ["#.attention.out"] = { "blk.#.attn_output" },
  ["#.norm2"] = { "blk.#.ffn_norm" },
  ["#.mlp.up"] = { "blk.#.ffn_gate", "blk.#.ffn_up" },
  ["#.mlp.down"] = { "blk.#.ffn_down" },
  ["#.post_norm1"] = { "blk.#.post_attention_norm" },
  ["#.post_norm2"] = { "blk.#.post_ffw_norm" },
  ["#.mlp.router"] = { "blk.#.ffn_gate_inp" },
}

-- Stacks of experts' matrices, which our layer has transposed and side by side.
local EXPERTS = { up = { "ffn_gate_exps", "ffn_up_exps" }, down = { "ffn_down_exps" } }

local FUSED_LAYERS =
  with(LAYERS, { ["#.attention.qkv"] = { "blk.#.attn_qkv" }, ["#.mlp.up"] = { "blk.#.ffn_up" } })

---@type neap.GgufFamily[]
local ALL = {
  {
    name = "gpt2",
    class = "GPT2",
    keys = with(KEYS, { eps = { "attention.layer_norm_epsilon", "amount" } }),
    layers = FUSED_LAYERS,
  },
  {
    name = "llama",
    class = "Llama",
    keys = ROTARY_KEYS,
    layers = LAYERS,
    interleaves = true,
    has_rope_factors = true,
  },
  { name = "qwen2", class = "Qwen2", keys = ROTARY_KEYS, layers = LAYERS },
  { name = "qwen3", class = "Qwen3", keys = ROTARY_KEYS, layers = LAYERS },
  {
    name = "qwen3moe",
    class = "Qwen3MoE",
    keys = with(ROTARY_KEYS, {
      experts = { "expert_count", "size" },
      top_k = { "expert_used_count", "size" },
      expert_hidden = { "expert_feed_forward_length", "size" },
    }),
    layers = LAYERS,
  },
  {
    name = "phi3",
    class = "Phi3",
    keys = with(ROTARY_KEYS, { rope_dim = { "rope.dimension_count", "size", false } }),
    layers = FUSED_LAYERS,
    has_long_rope = true,
  },
  {
    name = "gemma2",
    class = "Gemma2",
    keys = with(ROTARY_KEYS, {
      softcap = { "attn_logit_softcapping", "amount", 50 },
      logit_softcap = { "final_logit_softcapping", "amount", 30 },
    }),
    layers = LAYERS,
    shifts_norms = true,
  },
  {
    name = "gemma3",
    class = "Gemma3",
    keys = with(ROTARY_KEYS, {
      local_rope_base = { "rope.freq_base_swa", "amount", 1e4 },
      logit_softcap = { "final_logit_softcapping", "amount", 0 },
    }),
    layers = LAYERS,
    shifts_norms = true,
  },
}

---@param field "name"|"class"
---@param value string
---@return neap.GgufFamily? family
---@return string? known the values that there are, if there is none
function families.find(field, value)
  local known = {}
  value = field == "class" and value == "Mistral" and "Llama" or value -- llama.cpp has one for both
  for i, family in ipairs(ALL) do
    if family[field] == value then return family end
    known[i] = family[field]
  end
  return nil, table.concat(known, ", ")
end

---One tensor of a file, as some rows of one of a model's.
---@class neap.GgufLink
---@field name string
---@field shape integer[]
---@field first integer of the rows
---@field interleaved integer? see `neap.WeightPart`
---@field is_stack boolean? of experts [E, rows, C], which are columns in the model
---@field shift number? which the file has added

---@param number integer of a block
---@param kind "up"|"down"
---@param shape integer[] [E, in, out]
---@return neap.GgufLink[]
local function links_of_experts(number, kind, shape)
  local links, rows = {}, shape[3] / #EXPERTS[kind]
  for i, name in ipairs(EXPERTS[kind]) do
    links[i] = {
      name = ("blk.%d.%s.weight"):format(number - 1, name),
      shape = { shape[1], rows, shape[2] },
      first = (i - 1) * rows + 1,
      is_stack = true,
    }
  end
  return links
end

---@param family neap.GgufFamily
---@param model Module as its class made it
---@param name string of one of its tensors
---@param shape integer[]
---@return neap.GgufLink[]
function families.links(family, model, name, shape)
  local number, rest = name:match "^blocks%.(%d+)(%..*)$"
  local layer, kind = (number and "#" .. rest or name):match "^(.*)%.(%a+)$"
  if layer == "#.mlp" then
    return links_of_experts(tonumber(number) --[[@as integer]], kind, shape)
  end
  local patterns, links, first = family.layers[layer], {}, 1
  local attention = #patterns == 3 and model.blocks[tonumber(number)].attention
  for i, pattern in ipairs(patterns) do
    local rows = attention
        and (i == 1 and attention.heads or attention.kv_heads) * attention.head_dim
      or shape[1] / #patterns
    links[i] = {
      name = pattern:gsub("#", tostring((tonumber(number) or 0) - 1)) .. "." .. kind,
      shape = { rows, unpack(shape, 2) },
      first = first,
      interleaved = family.interleaves and attention and i < 3 and attention.head_dim or nil,
      shift = family.shifts_norms and #shape == 1 and 1 or nil,
    }
    first = first + rows
  end
  return links
end

---Whether a tensor may be kept as blocks. llama.cpp needs the others in float32.
---@param name string in a model
---@param shape integer[]
---@return boolean
function families.is_matrix(name, shape)
  return #shape == 2 and name ~= "positions.weight" and not name:find "%.router%."
end

return families
