-- Tensors as text.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local EDGE, MOST_ELEMENTS = 3, 1000 -- past that many, only the edges of each dimension are shown

---Cuts the middle out of each long dimension, on the tensor's own device.
---@param x Tensor
---@return Tensor
---@return table<integer, boolean> cut for each dimension
local function abridge(x)
  local cut, is_large = {}, x:numel() > MOST_ELEMENTS
  for dim, size in ipairs(x.shape) do
    cut[dim] = is_large and size > 2 * EDGE
    if cut[dim] then -- a view with both ends, as [2, EDGE], would need a ninth dimension
      x = core.ops.cat({ x:narrow(dim, 1, EDGE), x:narrow(dim, -EDGE, EDGE) }, dim)
    end
  end
  return x, cut
end

---@param values number[]
---@return string a format that suits them all
local function float_format(values)
  local largest, smallest, whole = 0, math.huge, true
  for _, value in ipairs(values) do
    local size = math.abs(value)
    if size > 0 and size < math.huge then
      largest, smallest, whole =
        math.max(largest, size), math.min(smallest, size), whole and size % 1 == 0
    end
  end
  if largest >= 1e8 or (largest > 0 and largest < 1e-3) or (smallest < 1e-4 and largest >= 1e3) then
    return "%.4e"
  end
  return whole and "%.0f" or "%.4f"
end

---@param x Tensor a complex vector
---@return string[]
local function complex_cells(x)
  local parts, cells = x:view_as_real():reshape(-1):totable(), {}
  local format = float_format(parts)
  for i = 1, #x do
    local im = format:format(parts[2 * i])
    cells[i] = ("%s%s%si"):format(format:format(parts[2 * i - 1]), im:find "^%-" and "" or "+", im)
  end
  return cells
end

---@param x Tensor
---@return string[] the elements in order, all of one width
local function cells_of(x)
  x = x:reshape(-1)
  local cells, width = dtype.is_complex(x.dtype) and complex_cells(x) or x:totable(), 0
  local format = dtype.is_float(x.dtype) and float_format(cells) or "%.0f"
  for i, value in ipairs(cells) do
    cells[i] = type(value) == "number" and format:format(value) or tostring(value)
    width = math.max(width, #cells[i])
  end
  for i, cell in ipairs(cells) do
    cells[i] = (" "):rep(width - #cell) .. cell
  end
  return cells
end

---@param x Tensor
---@return string
local function elements(x)
  if x:numel() == 0 then return "[]" end
  local shown, cut = abridge(x:detach())
  local shape, cells, used = shown.shape, cells_of(shown), 0
  local function block(dim)
    if dim > #shape then
      used = used + 1
      return cells[used]
    end
    local parts = {}
    for i = 1, shape[dim] do
      parts[i] = block(dim + 1)
    end
    if cut[dim] then table.insert(parts, EDGE + 1, "...") end
    local gap = dim == #shape and " " or ("\n"):rep(math.min(#shape - dim, 2)) .. (" "):rep(dim)
    return "[" .. table.concat(parts, "," .. gap) .. "]"
  end
  return block(1)
end

---@param x Tensor
---@return string
return function(x)
  local mark = core.mark()
  local heading = ("%s %s on %s%s"):format(
    x.dtype,
    check.shape_text(x.shape),
    x.device,
    x.requires_grad and ", requires_grad" or ""
  )
  if core.level(x) > 0 then return heading .. ", batched by vmap" end
  return core.keep(mark, heading .. "\n" .. elements(x))
end
