-- Rearranging the pixels and channels of images.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local sliding = require "neap.ops.window"
local widened = require("neap.ops.floats").widened

local ops, need, join, triple = core.ops, common.need, common.join, sliding.triple

---@class neap.images
local M = {}

---@param x Tensor [..., C, H, W]
---@return integer[] front
---@return integer channels
---@return integer height
---@return integer width
local function sizes_of(x)
  need(x.ndim >= 3, "x has shape %s; it must be [..., C, H, W]", x)
  return { unpack(x.shape, 1, x.ndim - 3) }, x:size(-3), x:size(-2), x:size(-1)
end

---[..., C·r², H, W] becomes [..., C, H·r, W·r].
---@type fun(x: Tensor, factor: integer): Tensor
M.pixel_shuffle = define("pixel_shuffle", "x factor:size", {}, function(x, r)
  local front, channels, height, width = sizes_of(x)
  need(channels % r ^ 2 == 0, "the %d channels are not a multiple of %.14g", channels, r ^ 2)
  local cells = x:reshape(common.product(front) * channels / r ^ 2, r, r, height, width)
  return cells
    :permute(1, 4, 2, 5, 3)
    :clone()
    :view(join(front, { channels / r ^ 2, height * r, width * r }))
end)

---The reverse.
---@type fun(x: Tensor, factor: integer): Tensor
M.pixel_unshuffle = define("pixel_unshuffle", "x factor:size", {}, function(x, r)
  local front, channels, height, width = sizes_of(x)
  need(height % r == 0 and width % r == 0, "the sides of %s are not multiples of %.14g", x, r)
  local cells = x:reshape(common.product(front) * channels, height / r, r, width / r, r)
  return cells
    :permute(1, 3, 5, 2, 4)
    :clone()
    :view(join(front, { channels * r ^ 2, height / r, width / r }))
end)

---Takes a channel of x [N, C, ...] from each group in turn.
---@type fun(x: Tensor, groups: integer): Tensor
M.channel_shuffle = define("channel_shuffle", "x groups:size", {}, function(x, groups)
  need(
    x.ndim >= 2 and x:size(2) % groups == 0,
    "the channels of %s do not divide among %.14g groups",
    x,
    groups
  )
  local grouped = x:reshape(#x, groups, x:size(2) / groups, common.product(x.shape, 3))
  return grouped:transpose(2, 3):clone():view(x.shape)
end)

---@alias ColumnOptions { stride: Sides?, padding: Sides?, dilation: Sides? }

local COLUMN_OPTIONS =
  { stride = { "wholes", 1 }, padding = { "wholes", 0 }, dilation = { "wholes", 1 } }

---@param sides integer[] a triple
---@param size Sides
---@param options ColumnOptions
---@return integer[] attributes
---@return integer taps
local function window_of(sides, size, options)
  size = triple("size", size, 2, 1)
  local stride, padding =
    triple("stride", options.stride, 2, 1), triple("padding", options.padding, 2, 0)
  return sliding.attributes(
    sides,
    size,
    stride,
    padding,
    triple("dilation", options.dilation, 2, 1)
  ),
    common.product(size)
end

---[N, C, H, W] becomes [N, C · taps, windows]: a column for each place of a sliding window.
---@type fun(x: Tensor, size: Sides, options: ColumnOptions?): Tensor
M.im2col = define("im2col", "x size:wholes", COLUMN_OPTIONS, function(x, size, options)
  local volumes = sliding.as_volumes(x, 2)
  local window, taps = window_of({ unpack(volumes.shape, 3) }, size, options)
  local seen = ops.unfold(sliding.channels_last(volumes), window)
  local batch, channels, stops = #volumes, volumes:size(2), common.product(seen.shape, 2, 4)
  local columns = seen:view(batch, stops, taps, channels):permute(1, 4, 3, 2):clone()
  return columns:view(join(x.ndim == 4 and { batch } or {}, { channels * taps, stops }))
end)

---Its transpose, which adds each column to its window in images with these sides.
---@type fun(columns: Tensor, sides: Sides, size: Sides, options: ColumnOptions?): Tensor
M.col2im = define(
  "col2im",
  "columns sides:wholes size:wholes",
  COLUMN_OPTIONS,
  function(columns, sides, size, options)
    need(
      columns.ndim == 2 or columns.ndim == 3,
      "the columns have shape %s; they must be [N, C · taps, windows]",
      columns
    )
    sides = triple("sides", sides, 2, 1)
    local window, taps = window_of(sides, size, options)
    local stops = ops.unfold(common.full(0, columns, join({ 0 }, sides, { 1 })), window).shape
    local batch, channels = columns.ndim == 3 and #columns or 1, columns:size(-2) / taps
    local count = common.product(stops, 2, 4)
    need(
      channels % 1 == 0 and columns:size(-1) == count,
      "the columns have shape %s; they must be [N, C · %d, %d]",
      columns,
      taps,
      count
    )
    stops[1], stops[5] = batch, taps * channels
    local images = ops.fold(
      columns:reshape(batch, channels, taps, count):permute(1, 4, 3, 2):reshape(stops),
      window
    )
    return images
      :permute(1, 5, 2, 3, 4)
      :clone()
      :view(join(columns.ndim == 3 and { batch } or {}, { channels, sides[2], sides[3] }))
  end
)

---@param directions integer
---@return fun(x: Tensor, ids: Tensor, size: Sides, options: { stride: Sides?, padding: Sides?, output_size: Sides? }?): Tensor
local function unpool(directions)
  local spec = { stride = { "wholes" }, padding = { "wholes", 0 }, output_size = { "wholes" } }
  return define(
    ("max_unpool%dd"):format(directions),
    "x ids size:wholes",
    spec,
    function(x, ids, given, options)
      need(
        common.same_shape(x.shape, ids.shape),
        "x has shape %s and ids has %s; they must be the same",
        x,
        ids
      )
      local volumes, size = sliding.as_volumes(x, directions), triple("size", given, directions, 1)
      local stride = triple("stride", options.stride or given, directions, 1)
      local padding, sides = triple("padding", options.padding, directions, 0), {}
      for axis = 1, 3 do
        sides[axis] = (volumes:size(2 + axis) - 1) * stride[axis] - 2 * padding[axis] + size[axis]
      end
      if options.output_size then
        sides = triple("output_size", options.output_size, directions, 1)
      end
      local front = { unpack(x.shape, 1, x.ndim - directions) }
      local zeros = common.full(0, x, join(front, { unpack(sides, 4 - directions) }))
      return zeros
        :flatten(#front + 1)
        :scatter(-1, ids:flatten(#front + 1), x:flatten(#front + 1))
        :view(zeros.shape)
    end
  )
end

---Zeros, with each element of a max pool's result back at its position.
M.max_unpool1d, M.max_unpool2d, M.max_unpool3d = unpool(1), unpool(2), unpool(3)

---Divides x [N, C, ...] by (k + alpha · the mean square of `size` neighbouring channels) ^ beta.
---@type fun(x: Tensor, size: integer, options: { alpha: number?, beta: number?, k: number? }?): Tensor
M.local_response_norm = widened(
  "local_response_norm",
  "x size:size",
  { alpha = 1e-4, beta = 0.75, k = 1 },
  function(x, size, options)
    need(x.ndim >= 3, "x has shape %s; it must be [N, C, ...]", x)
    if x:numel() == 0 then return x:clone() end
    local squares = x:square():pad(2, math.floor(size / 2), math.floor((size - 1) / 2))
    return x / (options.k + options.alpha * squares:unfold(2, size, 1):mean(-1)) ^ options.beta
  end
)

return M
