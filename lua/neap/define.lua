-- Makes a public function from a body: its arguments are checked, errors carry its name, and the
-- tensors that it makes and does not return are freed at once.
local check = require "neap.base.check"
local core = require "neap.core"

local mark, keep = core.mark, core.keep

---@param name string
---@param signature string see `check.signature`
---@param options table<string, any> see `check.options`
---@param body function takes the arguments, then the options
---@return function
return function(name, signature, options, body)
  local read
  local function public(...)
    read = read or check.signature(name, signature, options)
    return keep(mark(), body(read(...)))
  end
  core.name_function(public, name)
  return public
end
