-- Holds a device's casts to the CPU's bits, at the ties and ends of every dtype.
local ffi = require "ffi"
local neap = require "neap"

local FLOATS = { "float64", "float32", "bfloat16", "float16", "float8_e4m3", "float8_e5m2" }
local OTHERS = { "int64", "int32", "int16", "int8", "uint8", "bool" }

local function awkward()
  local list = { 1, 0, 1 / 0, 0 / 0, 448, 464, 465, 57344, 61440, 65504, 65519.99, 65520, 300.7 }
  for _, power in ipairs { -1074, -150, -149, -134, -127, -25, -17, -15, -10, 0, 31, 54, 63, 127 } do
    for _, bits in ipairs { 1, 3, 4, 8, 11, 24, 53 } do
      for _, units in ipairs { 0, 1, 3, 1 + 2 ^ -12, 2 ^ bits - 1 } do
        list[#list + 1] = math.ldexp(1 + units * 2 ^ -bits, power)
      end
    end
  end
  local x = neap.tensor(list, { dtype = "float64" })
  return neap.cat({ x, -x }, 1)
end

-- Any NaN will do for another: NVIDIA drops its sign in widening a float16.
local function assert_same(from, got, wanted)
  local size = require("neap.base.dtype").size[wanted.dtype]
  local a, b = ffi.cast("char *", got:data_ptr()), ffi.cast("char *", wanted:data_ptr())
  for i = 0, #wanted - 1 do
    if ffi.string(a + i * size, size) ~= ffi.string(b + i * size, size) then
      local x, y = got:item(i + 1), wanted:item(i + 1)
      local text = "%s to %s gave %s for %s, at %d"
      assert(x ~= x and y ~= y, text:format(from, wanted.dtype, x, y, i + 1))
    end
  end
end

return function(device, sources, skipped)
  for _, from in ipairs(sources) do
    local x = awkward():to(from)
    if from == "int64" then x = neap.cat({ x, x + 1, x + 3 }, 1) end
    local function casts(of)
      local all = {}
      of = of[{ { 2, -1 } }] -- so that a thread has one lane, and little code
      for _, list in ipairs { FLOATS, OTHERS } do
        for _, to in ipairs(list) do
          if to ~= from and from .. " " .. to ~= skipped then all[#all + 1] = of:to(to) end
        end
      end
      return all
    end
    local got = neap.compile(casts)(x:to(device))
    for i, wanted in ipairs(casts(x)) do
      assert_same(from, got[i]:to "cpu", wanted)
    end
  end
end
