-- Draws that a resumed run repeats, since they depend on no earlier ones.
local check = require "neap.base.check"
local generator = require "neap.base.generator"

---Calls `fn(...)` with a random state of its own.
---@param seed integer the run's
---@param purpose integer tells these draws from the run's others
---@param fn function
---@param ... any
---@return any
return function(seed, purpose, fn, ...)
  local outer = generator.save()
  generator.seed((seed % 2 ^ 20 + 1) * 2 ^ 32 + purpose % 2 ^ 32)
  local ok, result = pcall(fn, ...)
  generator.restore(outer)
  return check.conclude(ok, result)
end
