local Array = require "spec.support.array"
local formula = require "spec.support.formula"
local input = require "spec.support.input"
local neap = require "neap"

local x, exactly, entry, gives = input.values, input.exactly, formula.entry, formula.gives

local IMAGE = { { { 1, 2, 3 }, { 4, 5, 6 } } }
local CELLS, PIXELS =
  { { { 1, 5 } }, { { 2, 6 } }, { { 3, 7 } }, { { 4, 8 } } }, { { { 1, 2, 5, 6 }, { 3, 4, 7, 8 } } }

-- A pool and then its reverse keep only the winners.
local function unpool(sides, shape, size)
  local function call(a)
    local y, ids = neap[("max_pool%dd"):format(sides)](a, size, { return_indices = true })
    return neap[("max_unpool%dd"):format(sides)](y, ids, size)
  end
  return entry(function(a)
    return a:along(-1, function(v)
      for i = 1, #v, 2 do
        v[v[i] >= v[i + 1] and i + 1 or i] = 0
      end
      return v
    end)
  end, { { x(shape) }, call = call })
end

local function cubic(d)
  return d <= 1 and (1.25 * d - 2.25) * d * d + 1
    or d < 2 and ((3.75 - 0.75 * d) * d - 6) * d + 3
    or 0
end

local KERNELS = {
  bilinear = function(d) return math.max(1 - d, 0) end,
  nearest = function(d) return d < 0.5 and 1 or 0 end,
  bicubic = cubic,
}

-- The position that stands for one outside a side, both from 0. The image is extended, and then sampled.
local PADDINGS = {
  zeros = function(at, size) return at >= 0 and at < size and at end,
  border = function(at, size) return math.max(0, math.min(at, size - 1)) end,
  reflection = function(at, size) return math.min(at % (2 * size), 2 * size - 1 - at % (2 * size)) end,
}

local function sampled(a, grid, options)
  local kernel, pad = KERNELS[options.mode], PADDINGS[options.padding_mode]
  local function blend(share, size, value_at)
    local at = options.align_corners and (share + 1) / 2 * (size - 1)
      or ((share + 1) * size - 1) / 2
    return Array.total(4, function(k)
      local place = math.floor(at) + k - 2
      return pad(place, size) and kernel(math.abs(at - place)) * value_at(pad(place, size) + 1) or 0
    end)
  end
  return Array.build({ a.shape[1], a.shape[2], grid.shape[2], grid.shape[3] }, function(at)
    return blend(grid:at { at[1], at[3], at[4], 2 }, a.shape[3], function(row)
      return blend(
        grid:at { at[1], at[3], at[4], 1 },
        a.shape[4],
        function(column) return a:at { at[1], at[2], row, column } end
      )
    end)
  end)
end

local function sampling(mode, padding, aligns, derivatives)
  local options = { mode = mode, padding_mode = padding, align_corners = aligns }
  return {
    x { 2, 1, 2, 3 },
    x({ 2, 1, 2, 2 }, { low = -1.5, high = 1.5 }),
    options,
    derivatives = derivatives,
  }
end

return {
  pixel_shuffle = gives({ exactly(CELLS), 2 }, PIXELS),
  pixel_unshuffle = gives({ exactly(PIXELS), 2 }, CELLS),
  channel_shuffle = gives({ exactly { { 1, 2, 3, 4, 5, 6 } }, 2 }, { { 1, 4, 2, 5, 3, 6 } }),
  im2col = gives({ exactly(IMAGE), 2 }, { { 1, 2 }, { 2, 3 }, { 4, 5 }, { 5, 6 } }),
  col2im = gives(
    { exactly { { 1, 2 }, { 2, 3 }, { 4, 5 }, { 5, 6 } }, { 2, 3 }, 2 },
    { { { 1, 4, 3 }, { 4, 10, 6 } } }
  ),
  max_unpool1d = unpool(1, { 2, 4 }, 2),
  max_unpool2d = unpool(2, { 1, 2, 4 }, { 1, 2 }),
  max_unpool3d = unpool(3, { 1, 1, 2, 2, 2 }, { 1, 1, 2 }),
  local_response_norm = entry(function(a)
    return a:along(2, function(v)
      local y = {}
      for c = 1, #v do
        y[c] = v[c] / (1 + 0.5 * ((v[c - 1] or 0) ^ 2 + v[c] ^ 2) / 2) ^ 0.75
      end
      return y
    end)
  end, { { x { 1, 3, 2 }, 2, { alpha = 0.5 } } }),
  grid_sample = entry(sampled, {
    sampling("bilinear", "zeros", false, 2),
    sampling("bilinear", "reflection", false, 1),
    sampling("nearest", "border", true, 0),
    sampling("bicubic", "border", true, 0),
    large = { { x { 2, 5, 33, 31 }, x { 2, 40, 41, 2 }, { mode = "bicubic" }, dtypes = "float64" } },
  }),
  affine_grid = gives(
    { exactly { { { 2, 0, 1 }, { 1, 4, 0 } } }, { 1, 1, 2, 2 } },
    { { { { 0, -2.5 }, { 2, -1.5 } }, { { 0, 1.5 }, { 2, 2.5 } } } }
  ),
}
