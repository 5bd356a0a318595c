-- The places in a module that hold a Linear or a LoRA, and what Transformers calls them.
local module = require "neap.nn.module"
local weights = require "neap.models.weights"

local sites = {}

---@class neap.Site
---@field owner table a module, or a plain table within one
---@field key string|integer
---@field path string
---@field layer Module

---A layer that is shared has a site for each path to it.
---@param root Module
---@param class "Linear"|"LoRA"
---@return neap.Site[] in the order of their paths
function sites.of(root, class)
  local found, open = {}, {}
  local function descend(owner, prefix)
    open[owner] = true
    for key, value in pairs(owner) do
      local is_named = type(key) == "string" or type(key) == "number"
      if is_named and module.stock_name(value) == class then
        found[#found + 1] = { owner = owner, key = key, path = prefix .. key, layer = value }
      elseif is_named and type(value) == "table" and not open[value] then
        if module.is_module(value) or not getmetatable(value) then
          descend(value, prefix .. key .. ".")
        end
      end
    end
    open[owner] = nil
  end
  descend(root, "")
  table.sort(found, function(a, b) return a.path < b.path end)
  return found
end

---The matrices that PyTorch would have in a site's place. Its lists count from 0.
---@param root Module
---@param site neap.Site
---@return string[] names
---@return integer[] rows of each
---@return boolean is_published whether these are the names of a model in Transformers
function sites.matrices(root, site)
  local weight = (site.layer.base or site.layer).weight
  local names, rows = weights.published(root, site.path, weight)
  if names then return names, assert(rows), true end
  local function from_zero(word) return word:find "^%d+$" and tostring(tonumber(word) - 1) end
  return { (site.path:gsub("[^.]+", from_zero)) }, { #weight }, false
end

return sites
