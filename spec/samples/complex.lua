-- The harness has real tensors, so complex ones come and go as pairs along a last dimension.
local Array = require "spec.support.array"
local input = require "spec.support.input"
local neap = require "neap"

local x = input.values

local WIDE = "float64 float32"

local function from_pairs(a) return neap.complex(a:select(-1, 1), a:select(-1, 2)) end

local function on_pairs(name)
  return function(a, ...)
    local y = neap[name](from_pairs(a), ...)
    return y:is_complex() and y:view_as_real() or y
  end
end

-- An op on each complex number, whose formula gives one real number or two.
local function each(name, count, formula, more)
  local entry = more or {}
  entry.dtypes, entry.call = WIDE, entry.call or on_pairs(name)
  entry.samples = entry.samples or { { x { 2 } }, { x { 2, 3, 2 } }, { x { 0, 2 } } }
  function entry.reference(a)
    local shape = { unpack(a.shape, 1, #a.shape - 2 + count) }
    return Array.build(shape, function(at)
      local place = { unpack(at, 1, #a.shape - 1) }
      place[#a.shape] = 1
      local re = a:at(place)
      place[#a.shape] = 2
      return (select(count == 2 and at[#at] or 1, formula(re, a:at(place))))
    end)
  end
  return entry
end

local function same(re, im) return re, im end

local function hann(a) return neap.hann_window(4, { dtype = a.dtype, device = a.device }) end

return {
  complex = each(
    "complex",
    2,
    same,
    { call = function(a) return from_pairs(a):view_as_real() end }
  ),
  view_as_real = each("view_as_real", 2, same),
  view_as_complex = each("view_as_complex", 1, function(_, im) return im end, {
    call = function(a) return a:clone():view_as_complex():imag() end,
  }),
  polar = each("polar", 2, function(r, t) return r * math.cos(t), r * math.sin(t) end, {
    call = function(a) return neap.polar(a:select(-1, 1), a:select(-1, 2)):view_as_real() end,
  }),
  real = each("real", 1, same),
  imag = each("imag", 1, function(_, im) return im end),
  conj = each("conj", 2, function(re, im) return re, -im end),
  angle = each("angle", 1, function(re, im) return math.atan2(im, re) end),
  sgn = each("sgn", 2, function(re, im)
    local size = math.sqrt(re * re + im * im)
    return re / size, im / size
  end),
  isreal = each("isreal", 1, function(_, im) return im == 0 and 1 or 0 end, {
    samples = { { input.exactly { { 1, 0 }, { 0, 2 } } } },
    result = "bool",
    derivatives = 0,
  }),
  is_complex = {
    dtypes = WIDE,
    result = "bool",
    derivatives = 0,
    samples = { { x { 2 } } },
    call = function(a)
      return neap.tensor({ a:is_complex(), from_pairs(a):is_complex() }, { device = a.device })
    end,
    reference = function()
      return Array.build({ 2 }, function(at) return at[1] - 1 end)
    end,
  },
  adjoint = {
    dtypes = WIDE,
    samples = { { x { 2, 3, 2 } } },
    call = on_pairs "adjoint",
    reference = function(a)
      return Array.build(
        { 3, 2, 2 },
        function(at) return a:at { at[2], at[1], at[3] } * (at[3] == 1 and 1 or -1) end
      )
    end,
  },
  stft = {
    dtypes = WIDE,
    samples = { { x { 9 } } },
    call = function(a)
      return a:stft(4, { hop_length = 2, window = hann(a), center = false }):view_as_real()
    end,
    reference = function(a)
      return Array.build({ 3, 3, 2 }, function(at)
        local sum, wave = 0, at[3] == 1 and math.cos or math.sin
        for j, weight in ipairs { 0, 0.5, 1, 0.5 } do
          sum = sum
            + weight * a:at { 2 * at[2] - 2 + j } * wave((1 - at[1]) * (j - 1) * math.pi / 2)
        end
        return sum
      end)
    end,
  },
  istft = {
    dtypes = WIDE,
    samples = { { x { 2, 7 } } },
    call = function(a)
      return a:stft(4, { window = hann(a) }):istft(4, { window = hann(a), length = 7 })
    end,
    reference = function(a) return a end,
  },
}
