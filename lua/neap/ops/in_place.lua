-- The gradients of writes through a view. See src/autograd/in_place.c.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local levels = require "neap.base.levels"
local rule = require "neap.ops.rule"

local ops = core.ops

---@param memory Tensor a real vector
---@param offset integer
---@param shape integer[]
---@param strides integer[]
---@param is_complex boolean
---@return Tensor
local function view_in(memory, offset, shape, strides, is_complex)
  local layout = { offset, unpack(shape) }
  layout[#layout + 1] = is_complex and 2 or nil
  for _, stride in ipairs(strides) do
    layout[#layout + 1] = is_complex and 2 * stride or stride
  end
  layout[#layout + 1] = is_complex and 1 or nil
  local view = ops.restride(memory, layout)
  return is_complex and ops.view_as_complex(view) or view
end

---Lays out zeros as the base tensor is laid out.
---@param g Tensor
---@param base_shape integer[]
---@param base_dtype string
---@param layouts integer[] see `describe` in src/autograd/in_place.c
---@return Tensor base
---@return Tensor view of it, with its broadcast dimensions cut to size 1
---@return integer[] broadcast dimensions
local function canvas(g, base_shape, base_dtype, layouts)
  local ndim, broadcast, span = layouts[2], {}, 1
  local shape, strides =
    { unpack(layouts, 3, 2 + ndim) }, { unpack(layouts, 3 + ndim, 2 + 2 * ndim) }
  local base_strides = { unpack(layouts, 3 + 2 * ndim, #layouts - 1) }
  for d, size in ipairs(base_shape) do
    span = span + math.max(size - 1, 0) * base_strides[d]
  end
  for d = 1, ndim do
    if strides[d] == 0 and shape[d] > 1 then
      shape[d], broadcast[#broadcast + 1] = 1, d
    end
  end
  local is_complex = dtype.is_complex(base_dtype)
  local memory = ops.full(0, dtype.real(g.dtype), g.device, is_complex and 2 * span or span)
  memory = levels.fit_for(memory, g)
  return view_in(memory, 0, base_shape, base_strides, is_complex),
    view_in(memory, layouts[1], shape, strides, layouts[#layouts] == 1),
    broadcast
end

rule.each("rebase", function(g, x_shape, x_dtype, layouts)
  local base, view, broadcast = canvas(g, x_shape, x_dtype, layouts)
  view:copy_(#broadcast > 0 and g:sum(broadcast, { keepdim = true }) or g)
  return base
end)

rule.all("overwrite", function(g, x_shape, x_dtype, layouts)
  local base, view = canvas(g, x_shape, x_dtype, layouts)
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
