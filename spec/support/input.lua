-- Stand-ins for the tensors among a sample's arguments. Each takes these options:
--
--   dtype     a fixed one, in place of the dtype under test
--   layout    a fixed one, in place of the layout under test
--   constant  true if no gradient is taken for it
--   edit      a function that changes the drawn CPU tensor in place
local dtypes = require "spec.support.dtypes"
local neap = require "neap"

local input = {}

local Input, Options = {}, {}

local function new(options, text, draw)
  local self = setmetatable({ text = text }, Input)
  for key, value in pairs(options or {}) do
    self[key] = value
  end
  function self.draw(dtype)
    local x = draw(self.dtype or dtype)
    if self.edit then self.edit(x) end
    return x
  end
  return self
end

local function text_of(shape) return "[" .. table.concat(shape, ", ") .. "]" end

function input.is_input(value) return getmetatable(value) == Input end

function input.is_options(value) return getmetatable(value) == Options end

-- Floats from `low` (-2) to `high` (2). Integers go up to 9, from 1 if low is above 0.
function input.values(shape, options)
  local low, high = options and options.low or -2, options and options.high or 2
  return new(options, text_of(shape), function(dtype)
    if dtype == "bool" then return neap.rand(shape):lt(0.5) end
    if not dtypes.is_float(dtype) then
      local least = low > 0 and 1 or (low == 0 or dtype == "uint8") and 0 or -9
      return neap.randint(least, 9, shape):to(dtype)
    end
    local unit = neap.rand(shape, { dtype = dtype == "float64" and dtype or "float32" })
    return unit:mul_(high - low):add_(low):to(dtype)
  end)
end

-- Positions from 1 to `count`, which may repeat; int64 unless `dtype` says otherwise.
function input.ids(shape, count, options)
  local text = ("ids %s of %d"):format(text_of(shape), count)
  return new(
    options,
    text,
    function() return neap.randint(1, count, shape):to(options and options.dtype or "int64") end
  )
end

-- Booleans, of which a `share` (0.5) are true.
function input.mask(shape, options)
  local share = options and options.share or 0.5
  return new(options, "mask " .. text_of(shape), function() return neap.rand(shape):lt(share) end)
end

-- The given number or nested lists.
function input.exactly(nested, options)
  local text = "fixed " .. text_of(neap.tensor(nested).shape)
  return new(options, text, function(dtype) return neap.tensor(nested, { dtype = dtype }) end)
end

-- The options of an op that makes a tensor: these, and the dtype and device under test.
function input.options(others) return setmetatable(others or {}, Options) end

return input
