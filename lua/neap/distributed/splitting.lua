-- Chooses the layers of a model that are split across ranks, and how.
local across = require "neap.distributed.across"
local check = require "neap.base.check"
local module = require "neap.nn.module"

---The library's feed-forward networks, and how many matrices are fused in the first layer of each.
local FUSED = { MLP = 1, GatedMLP = 2, GeGLU = 2 }
local DIMS = { outputs = 1, inputs = 2, joined = 1 }

---@class neap.Splitting
---@field group RankGroup
---@field layers table<Module, neap.Across>
---@field attentions Module[]
---@field cuts table<Tensor, neap.Cut>
local Splitting = {}
Splitting.__index = Splitting

---@param part any
---@return Module? layer if it is a Linear of plain weights, with or without LoRA
local function linear_in(part)
  local layer = module.stock_name(part) == "LoRA" and part.base or part
  return module.stock_name(layer) == "Linear" and check.is_tensor(layer.weight) and layer or nil
end

---@param path string
---@param layer Module
---@param way string
---@param pieces integer[]?
function Splitting:add(path, layer, way, pieces)
  local cut = { dim = DIMS[way], pieces = pieces or { layer.weight:size(DIMS[way]) } }
  for _, size in ipairs(cut.pieces) do
    if size % self.group.size ~= 0 then
      local format = "%s has %d %s, which do not divide among tensor_parallel = %d ranks"
      check.fail(
        "parallel",
        format,
        path,
        size,
        cut.dim == 1 and "outputs" or "inputs",
        self.group.size
      )
    end
  end
  for _, weight in ipairs { layer.weight, cut.dim == 1 and layer.bias or nil } do
    local other = self.cuts[weight] or cut
    if other.dim ~= cut.dim or table.concat(other.pieces, " ") ~= table.concat(cut.pieces, " ") then
      check.fail("parallel", "%s shares a weight with a layer that is split another way", path)
    end
    self.cuts[weight] = cut
  end
  self.layers[layer] = across[way](cut, self.group)
end

---@param path string
---@param layer Module
function Splitting:add_attention(path, layer)
  local first, second = linear_in(layer.qkv), linear_in(layer.out)
  if not (first and second) then return end
  if layer.kv_heads % self.group.size ~= 0 then
    local format = "%s has %d heads of keys, which do not divide among tensor_parallel = %d ranks"
    check.fail("parallel", format, path, layer.kv_heads, self.group.size)
  end
  local shared = layer.kv_heads * layer.head_dim
  self:add(path .. ".qkv", first, "outputs", { layer.heads * layer.head_dim, shared, shared })
  self:add(path .. ".out", second, "inputs")
  table.insert(self.attentions, layer)
end

---@param path string
---@param part Module
function Splitting:add_stock(path, part)
  local name = module.stock_name(part)
  if name == "SelfAttention" then return self:add_attention(path, part) end
  local up, down = FUSED[name] and linear_in(part.up), FUSED[name] and linear_in(part.down)
  if up and down then
    local each = #up.weight / FUSED[name]
    self:add(path .. ".up", up, "outputs", { each, FUSED[name] == 2 and each or nil })
    self:add(path .. ".down", down, "inputs")
  elseif name and part.log_probs then -- a language model, whose vocabulary stays whole if it must
    local tokens = module.stock_name(part.tokens) == "Embedding" and part.tokens
    for key, layer in pairs { tokens = tokens or nil, head = linear_in(part.head) } do
      if #layer.weight % self.group.size == 0 then self:add(key, layer, "joined") end
    end
  end
end

---@param entries { [1]: string, [2]: Module }[]
---@param ending string
---@param way any
function Splitting:add_named(entries, ending, way)
  if type(ending) ~= "string" or not DIMS[way] then
    check.fail("parallel", "split must give layers' names 'outputs', 'inputs' or 'joined'")
  end
  local is_found = false
  for _, entry in ipairs(entries) do
    local path, part = entry[1], entry[2]
    if ("." .. path):sub(-#ending - 1) == "." .. ending then
      local layer = way == "joined" and module.stock_name(part) == "Embedding" and part
        or linear_in(part)
      if not layer or self.layers[layer] then
        local cause = layer and "it is split already" or "it is no Linear"
        check.fail("parallel", "cannot split %s, as %s", path, cause)
      end
      self:add(path, assert(layer), way)
      is_found = true
    end
  end
  if not is_found then
    check.fail("parallel", "the model has no layer named %s to split", ending)
  end
end

---Has the layers work on their slices, and any that were split before on their wholes.
---@param model Module
function Splitting:install(model)
  for _, part in ipairs(model:modules()) do
    local name = module.name(part)
    if name == "Linear" or name == "Embedding" then rawset(part, "across", self.layers[part]) end
    if name == "SelfAttention" then rawset(part, "across", nil) end
  end
  for _, layer in ipairs(self.attentions) do
    rawset(layer, "across", across.heads(self.group))
  end
end

---Changes nothing until it is installed.
---@param model Module
---@param group RankGroup
---@param named table<string, string>
---@return neap.Splitting
return function(model, group, named)
  local self = { group = group, layers = {}, attentions = {}, cuts = {} }
  setmetatable(self, Splitting)
  if group.size == 1 then return self end
  local entries = model:named_modules()
  for _, entry in ipairs(entries) do
    if module.stock_name(entry[2]) then self:add_stock(entry[1], entry[2]) end
  end
  for _, ending in ipairs(check.sorted_keys(named)) do
    self:add_named(entries, ending, named[ending])
  end
  if not next(self.layers) then
    check.fail("parallel", "tensor_parallel found no layer to split; name some with split")
  end
  return self
end
