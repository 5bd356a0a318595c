-- Lays the same values out in memory in several ways. Gaps hold NaN or 77, so that a kernel which
-- reads one gives a wrong result.
local dtypes = require "spec.support.dtypes"
local neap = require "neap"

local layout = {}

layout.names = { "contiguous", "transposed", "strided", "unaligned" }

local function swapping(first, second)
  return function(shape)
    local a, b = #shape + first + 1, #shape + second + 1
    if a < 1 then
      return shape, function(buffer) return buffer end
    end
    shape[a], shape[b] = shape[b], shape[a]
    return shape, function(buffer) return buffer:transpose(a, b) end
  end
end

local function spacing(before, step, after)
  return function(shape)
    local entries, last = {}, #shape
    for d, size in ipairs(shape) do
      entries[d] = d < last and {} or { before + 1, before + size * step, step }
    end
    shape[last] = before + shape[last] * step + after
    return shape, function(buffer) return buffer[entries] end
  end
end

-- Each takes a shape, and gives the shape of a buffer and a function that views that buffer.
local PLANS = {
  transposed = swapping(-2, -1),
  heads = swapping(-3, -2), -- [B, H, T, D] stored as [B, T, H, D]
  strided = spacing(0, 2, 1), -- every other element
  unaligned = spacing(1, 1, 2), -- whole rows, which start at odd addresses
  padded = spacing(16, 1, 16), -- whole rows with gaps that keep their alignment
  shifted = function(shape) -- contiguous, from the second element of its buffer
    local count = 1
    for _, size in ipairs(shape) do
      count = count * size
    end
    return { count + 1 }, function(buffer) return buffer:narrow(1, 2, count):view(shape) end
  end,
}

-- A copy of the CPU tensor `x` on a device. No kernel of that device takes part in making it.
function layout.place(x, name, device)
  if name == "contiguous" or x.ndim == 0 or x:numel() == 0 then return x:clone():to(device) end
  local shape, view = PLANS[name](x.shape)
  local gap = dtypes.is_float(x.dtype) and 0 / 0 or x.dtype == "bool" or 77
  local buffer = neap.full(shape, gap, { dtype = x.dtype })
  view(buffer):copy_(x)
  return view(buffer:to(device)):detach()
end

return layout
