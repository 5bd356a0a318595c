-- The places in a module that hold a Linear or a LoRA, and what Transformers calls them.
local module = require "neap.nn.module"
local paths = require "neap.nn.paths"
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
---@return neap.Site[]
function sites.of(root, class)
  local found = {}
  paths.walk(root, function(path, value, owner, key)
    if module.stock_name(value) == class and module.stock_name(owner) ~= "LoRA" then
      found[#found + 1] = { owner = owner, key = key, path = path, layer = value }
    end
  end)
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
