-- Checks that many specs share.
local compare = require "spec.support.compare"
local dtypes = require "spec.support.dtypes"
local neap = require "neap"

local expect = {}

-- Holds a tensor to another, or to a number or nested lists, within its dtype's tolerance.
function expect.close(wanted, got, tolerance)
  if not neap.is_tensor(wanted) then wanted = neap.tensor(wanted, { dtype = "float64" }) end
  compare.tensors("the tensor", got, wanted, tolerance or dtypes.tolerance(got.dtype))
end

-- Calls `fn`, which must raise a message that holds each of these pieces of text.
function expect.error(fn, ...)
  local ok, message = pcall(fn)
  if ok then error("no error was raised", 2) end
  for _, piece in ipairs { ... } do
    if not tostring(message):find(piece, 1, true) then
      error(("the message lacks '%s': %s"):format(piece, tostring(message)), 2)
    end
  end
  return message
end

return expect
