-- The Lua half of bridge.py: runs one call on tensors that come and go by DLPack.
local ffi = require "ffi"
local neap = require "neap"

local bridge = { device = "cpu", compile = false }

local function is_complex(x) return x.dtype:find "complex" ~= nil end

local function as_real(x) return is_complex(x) and neap.view_as_real(x) or x end

function bridge.tensor(address, complex, requires_grad)
  local x = neap.from_dlpack(ffi.cast("void *", address))
  if complex then x = neap.view_as_complex(x) end
  x = x:to(bridge.device):detach()
  if requires_grad then x.requires_grad = true end
  return x
end

local function flatten(values, into)
  for i = 1, table.maxn(values) do
    if type(values[i]) == "table" then
      flatten(values[i], into)
    else
      into[#into + 1] = values[i]
    end
  end
  return into
end

local function describe(value)
  if type(value) == "number" then return ('"%.17g"'):format(value) end
  if type(value) == "cdata" then return ('"%.17g%+.17gj"'):format(value.re, value.im) end
  if not neap.is_tensor(value) then return tostring(value) end
  assert(value.device == bridge.device, "a result is on " .. value.device)
  local pack = as_real(value:detach():to("cpu"):contiguous()):to_dlpack()
  local address = tostring(ffi.cast("uintptr_t", pack)):sub(1, -4)
  return ("[%s, %s]"):format(address, tostring(is_complex(value)))
end

-- The results of `fn`, in one JSON list.
function bridge.call(fn, inputs)
  if bridge.compile then
    fn = neap.compile(fn)
    fn(unpack(inputs)) -- a call that loads a file runs uncompiled
  end
  neap.seed(1) -- so that a random op and its gradient see the same draw
  local results = flatten({ fn(unpack(inputs)) }, {})
  for i, value in ipairs(results) do
    results[i] = describe(value)
  end
  return "[" .. table.concat(results, ", ") .. "]"
end

-- A function of the `count` inputs of `fn`, and then of a gradient for each result in `used`.
-- It gives the gradients of those inputs that require one.
function bridge.gradients(fn, count, used)
  return function(...)
    local values, leaves, total = { ... }, {}, nil
    for i = 1, count do
      if values[i].requires_grad then leaves[#leaves + 1] = values[i] end
    end
    local results = flatten({ fn(unpack(values, 1, count)) }, {})
    for i, place in ipairs(used) do
      local term = (as_real(results[place]) * as_real(values[count + i])):sum()
      total = total and total + term or term
    end
    if total.requires_grad then return neap.gradients(total, leaves) end
    for i, leaf in ipairs(leaves) do
      leaves[i] = neap.zeros_like(leaf)
    end
    return leaves
  end
end

return bridge
