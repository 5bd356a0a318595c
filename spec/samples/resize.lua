local Array = require "spec.support.array"
local input = require "spec.support.input"

local x = input.values

local function entry(given, i) return type(given) == "table" and given[i] or given end

-- Replaces each line of the last `dims` dimensions by fn(line, place from 0, size, which dimension).
local function resized(a, dims, size_of, fn)
  for i = 1, dims do
    local size = size_of(i, a:size(i - dims - 1))
    a = a:along(i - dims - 1, function(line)
      local new = {}
      for place = 0, size - 1 do
        new[place + 1] = fn(line, place, size, i)
      end
      return new
    end, size)
  end
  return a
end

local function window(line, place, size)
  return {
    unpack(line, math.floor(place * #line / size) + 1, math.ceil((place + 1) * #line / size)),
  }
end

local function average(...)
  local values = window(...)
  return Array.total(#values, function(i) return values[i] end) / #values
end

local function maximum(...) return math.max(unpack(window(...))) end

local function tent(d) return math.max(0, 1 - d) end

local function cubic(d)
  if d >= 2 then return 0 end
  return d <= 1 and 1.25 * d ^ 3 - 2.25 * d ^ 2 + 1 or -0.75 * (d ^ 3 - 5 * d ^ 2 + 8 * d - 4)
end

local function interpolate(a, options)
  local mode, factors = options.mode or "nearest", options.scale_factor
  local function size_of(i, from)
    return entry(options.size, i) or math.floor(from * entry(factors, i))
  end
  return resized(a, #a.shape - 2, size_of, function(line, place, size, i)
    local function at(j) return line[math.max(1, math.min(math.floor(j) + 1, #line))] end
    local step = factors and 1 / entry(factors, i) or #line / size
    if mode == "area" then return average(line, place, size) end
    if mode:find "nearest" then return at((place + (mode == "nearest" and 0 or 0.5)) * step) end
    local centre = options.align_corners and place * (#line - 1) / math.max(size - 1, 1)
      or (place + 0.5) * step - 0.5
    return Array.total(4, function(tap)
      local j = math.floor(centre) + tap - 2
      return at(j) * (mode == "bicubic" and cubic or tent)(math.abs(j - centre))
    end)
  end)
end

local SHAPES = {
  { { x { 2, 7 }, 3 }, { x { 1, 2, 6 }, 2 }, { x { 2, 3 }, 5 }, { x { 1, 8 }, 5 } },
  { { x { 1, 2, 5, 4 }, { 3, 2 } }, { x { 2, 4, 2 }, 1 }, { x { 0, 2, 3, 3 }, 2 } },
  { { x { 1, 1, 3, 4, 3 }, { 2, 2, 3 } }, { x { 2, 2, 2, 2 }, 1 } },
}
local LARGE =
  { { x { 3, 5, 1001 }, 77 }, { x { 3, 5, 33, 64 }, { 7, 16 } }, { x { 2, 9, 10, 11 }, 4 } }

local samples = {
  interpolate = {
    reference = interpolate,
    samples = {
      { x { 1, 2, 2, 3 }, { scale_factor = 2 }, dtypes = "all" },
      { x { 1, 2, 5 }, { size = 7 }, dtypes = "all" },
      { x { 1, 1, 5, 3 }, { size = { 3, 4 }, mode = "nearest-exact" } },
      { x { 2, 1, 5 }, { scale_factor = 1.7, mode = "linear" } },
      { x { 1, 2, 3, 4 }, { size = { 5, 3 }, mode = "bilinear" } },
      { x { 1, 1, 3, 4 }, { size = { 1, 6 }, mode = "bilinear", align_corners = true } },
      { x { 1, 1, 2, 3, 2 }, { scale_factor = { 2, 1, 1.5 }, mode = "trilinear" } },
      { x { 1, 1, 4, 3 }, { size = { 3, 7 }, mode = "bicubic" } },
      { x { 1, 1, 3, 2 }, { size = 4, mode = "bicubic", align_corners = true } },
      { x { 1, 1, 5, 4 }, { size = { 3, 2 }, mode = "area" } },
      { x { 0, 1, 2 }, { size = 3, mode = "linear" } },
    },
    large = {
      { x { 3, 5, 17, 24 }, { scale_factor = 2 } },
      { x { 3, 5, 17, 24 }, { size = { 40, 31 }, mode = "bilinear" } },
      { x { 2, 3, 33, 16 }, { size = { 15, 40 }, mode = "bicubic" } },
    },
  },
}

for dims = 1, 3 do
  for name, fn in pairs { avg = average, max = maximum } do
    samples[("adaptive_%s_pool%dd"):format(name, dims)] = {
      dtypes = name == "max" and "float int32" or "float",
      samples = SHAPES[dims],
      large = { LARGE[dims] },
      reference = function(a, size)
        return resized(a, dims, function(i) return entry(size, i) end, fn)
      end,
    }
  end
end

return samples
