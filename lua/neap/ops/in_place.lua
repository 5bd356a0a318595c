-- The gradients of writes through a view. See src/autograd/in_place.c.
local core = require "neap.core"
local levels = require "neap.base.levels"
local rule = require "neap.ops.rule"

local ops = core.ops

---@param offset integer
---@param shape integer[]
---@param strides integer[]
---@return integer[] layout for `restride`
local function layout_of(offset, shape, strides)
  local layout = { offset, unpack(shape) }
  for _, stride in ipairs(strides) do
    layout[#layout + 1] = stride
  end
  return layout
end

---Lays out zeros as the base tensor is laid out.
---@param g Tensor
---@param base_shape integer[]
---@param layouts integer[] the view's offset, ndim, sizes and strides, then the base's strides
---@return Tensor base
---@return Tensor view of it, with its broadcast dimensions cut to size 1
---@return integer[] broadcast dimensions
local function canvas(g, base_shape, layouts)
  local ndim, broadcast, span = layouts[2], {}, 1
  local shape, strides =
    { unpack(layouts, 3, 2 + ndim) }, { unpack(layouts, 3 + ndim, 2 + 2 * ndim) }
  local base_strides = { unpack(layouts, 3 + 2 * ndim) }
  for d, size in ipairs(base_shape) do
    span = span + math.max(size - 1, 0) * base_strides[d]
  end
  for d = 1, ndim do
    if strides[d] == 0 and shape[d] > 1 then
      shape[d], broadcast[#broadcast + 1] = 1, d
    end
  end
  local memory = levels.fit_for(ops.full(0, g.dtype, g.device, span), g)
  return ops.restride(memory, layout_of(0, base_shape, base_strides)),
    ops.restride(memory, layout_of(layouts[1], shape, strides)),
    broadcast
end

rule.each("rebase", function(g, x_shape, layouts)
  local base, view, broadcast = canvas(g, x_shape, layouts)
  view:copy_(#broadcast > 0 and g:sum(broadcast, { keepdim = true }) or g)
  return base
end)

rule.all("overwrite", function(g, x_shape, layouts)
  local base, view = canvas(g, x_shape, layouts)
  base:copy_(g)
  local written = view:clone()
  view:zero_()
  return base, written
end)

-- Only `canvas` uses this op: x is a vector, and no two elements of the view coincide.
rule.each("restride", function(g, x_shape, layout)
  local memory = levels.fit_for(ops.full(0, g.dtype, g.device, x_shape), g)
  ops.restride(memory, layout):copy_(g)
  return memory
end)

return {}
