local core = require "neap.core"
local dtype = require "neap.base.dtype"

---`x` as autocast would pass it to a matrix product.
---@param x Tensor
---@return Tensor
return function(x)
  local _, wanted = core.modes()
  return wanted and (x.dtype == "float32" or dtype.is_half[x.dtype]) and x:to(wanted) or x
end
