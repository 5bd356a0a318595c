-- What llama.cpp calls each family of models, its settings and its tensors.
local families = {}

---@class neap.GgufFamily
---@field name string `general.architecture`
---@field class string in neap.models
---@field keys table<string, { [1]: string, [2]: string, [3]: any }> option -> key, kind, default
---@field layers table<string, string[]> # is a block's number; several names lie one above another
---@field interleaves boolean? whether rope's pairs are neighbours in the rows of q and k
---@field has_rope_factors boolean? whether llama.cpp reads rope_freqs.weight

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
}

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
}

---@param field "name"|"class"
---@param value string
---@return neap.GgufFamily? family
---@return string? known the values that there are, if there is none
function families.find(field, value)
  local known = {}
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

---@param family neap.GgufFamily
---@param model Module as its class made it
---@param name string of one of its tensors
---@param shape integer[]
---@return neap.GgufLink[]
function families.links(family, model, name, shape)
  local number, rest = name:match "^blocks%.(%d+)(%..*)$"
  local layer, kind = (number and "#" .. rest or name):match "^(.*)%.(%a+)$"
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
    }
    first = first + rows
  end
  return links
end

---Whether a tensor may be kept as blocks. llama.cpp needs the others in float32.
---@param name string in a model
---@param shape integer[]
---@return boolean
function families.is_matrix(name, shape) return #shape == 2 and name ~= "positions.weight" end

return families
