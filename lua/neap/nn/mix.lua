-- `neap.attention` with the window, soft cap and scale of a layer, for the caches.
local neap = require "neap.ops"

---@param layer Module
---@param q Tensor
---@param k Tensor
---@param v Tensor
---@param options AttentionOptions the others; it is changed
---@return Tensor
return function(layer, q, k, v, options)
  options.window, options.softcap, options.scale = layer.window, layer.softcap, layer.scale
  return neap.attention(q, k, v, options)
end
