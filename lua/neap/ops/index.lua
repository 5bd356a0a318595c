-- x[key] and x[key] = value.
local check = require "neap.base.check"
local core = require "neap.core"
local levels = require "neap.base.levels"
local places = require "neap.ops.places"

local ops = core.ops

local index = {}

---@param x Tensor
---@param dim integer
---@param range integer[] {}, { first, last } or { first, last, step }
---@return Tensor
local function take_range(x, dim, range)
  check.argument("index", "a range", "shape", range)
  if #range == 0 then return x end
  if #range == 1 or #range > 3 then
    check.fail(
      "index",
      "a range is {}, { first, last } or { first, last, step }, not %d numbers",
      #range
    )
  end
  local size, first, last, step = x:size(dim), range[1], range[2], range[3] or 1
  if step < 1 then
    check.fail("index", "step %d is not above 0; flip reverses a dimension", step)
  end
  -- An empty range may start just past the end, or end just before the start.
  if first ~= size + 1 then first = check.position("index", "position", first, size) end
  if last ~= first - 1 and not (last == -1 and size == 0) then
    last = check.position("index", "position", last, size)
  end
  last = math.max(last, 0)
  if last < first - 1 then
    check.fail("index", "the range { %d, %d } runs backward", range[1], range[2])
  end
  return ops.narrow(x, dim, first, math.ceil((last - first + 1) / step), step)
end

---The view that a number or a table of entries names.
---@param x Tensor
---@param key any
---@return Tensor
local function view_at(x, key)
  if type(key) == "number" then key = { key } end
  if type(key) ~= "table" then check.fail("index", "cannot index with %s", check.describe(key)) end
  local count, dim = 0, 1
  for _ in pairs(key) do
    count = count + 1
  end
  if count > x.ndim then
    check.fail("index", "got %d entries for shape %s", count, check.shape_text(x.shape))
  end
  for i = 1, count do
    local entry = key[i]
    if type(entry) == "number" then
      x = ops.select(x, dim, entry)
    elseif type(entry) == "table" then
      x, dim = take_range(x, dim, entry), dim + 1
    else
      check.fail(
        "index",
        "entry %d is %s; it must be a number or a range%s",
        i,
        check.describe(entry),
        check.is_tensor(entry) and " (use index_select or gather)" or ""
      )
    end
  end
  return x
end

---The shape of x[key]: `front`, then what is left of x after its first `used` dimensions.
---@param front integer[]
---@param x Tensor
---@param used integer
---@return integer[]
local function with_rest(front, x, used)
  local shape = x.shape
  for d = used + 1, #shape do
    front[#front + 1] = shape[d]
  end
  return front
end

---@param x Tensor
---@param key Tensor ids, or a mask over the first dimensions of x
---@return boolean is_mask
local function check_key(x, key)
  if key.dtype ~= "bool" then
    if x.ndim == 0 then check.fail("index", "a tensor of 0 dimensions has no rows") end
    return false
  end
  local shape, mask = x.shape, check.shape_text(key.shape)
  if mask ~= check.shape_text { unpack(shape, 1, math.min(#shape, key.ndim)) } then
    check.fail(
      "index",
      "a mask of shape %s does not match the first dimensions of %s",
      mask,
      check.shape_text(shape)
    )
  end
  return true
end

---`x` with the dimensions that a mask covers merged into one.
---@param x Tensor
---@param mask Tensor
---@return Tensor
local function rows_under(x, mask) return ops.reshape(x, with_rest({ mask:numel() }, x, mask.ndim)) end

---@param x Tensor
---@param key Tensor
---@return Tensor
local function pick(x, key)
  if check_key(x, key) then return ops.gather(places.where_true(key), rows_under(x, key), 1) end
  return ops.view(ops.gather(key:flatten(), x, 1), with_rest(key.shape, x, 1))
end

---An assigned value, with the dtype of `x`, broadcast to the shape of what it replaces.
---@param value any a tensor, a number or a boolean
---@param x Tensor
---@param shape integer[]
---@return Tensor
local function fitted(value, x, shape)
  if not check.is_tensor(value) then return places.filled(value, x, shape) end
  return core.in_place.copy(levels.fit_for(ops.empty(x.dtype, x.device, shape), value), value)
end

---@param x Tensor
---@param mask Tensor
---@param value any a tensor, a number or a boolean
local function assign_masked(x, mask, value)
  local row = with_rest({ 1 }, x, mask.ndim)
  if check.is_tensor(value) and value.ndim >= #row and #value ~= 1 then
    local ids = places.where_true(mask)
    row[1] = #ids
    local written = ops.scatter(ids, fitted(value, x, row), rows_under(x, mask), 1)
    core.in_place.copy(x, ops.view(written, x.shape))
    return
  end
  -- Every row gets the same, so the host need not know how many there are.
  value = ops.select(fitted(value, x, row), 1, 1)
  while mask.ndim < x.ndim do
    mask = mask:unsqueeze(-1)
  end
  core.in_place.copy(x, ops.where(mask, value, x))
end

---@param x Tensor
---@param key Tensor
---@param value Tensor|number|boolean
local function assign(x, key, value)
  if check_key(x, key) then return assign_masked(x, key, value) end
  local source = fitted(value, x, with_rest(key.shape, x, 1))
  places.write(
    "scatter",
    key:flatten(),
    ops.reshape(source, with_rest({ key:numel() }, x, 1)),
    x,
    1
  )
end

---@param x Tensor
---@param key any
---@return Tensor
function index.get(x, key)
  local mark = core.mark()
  return core.keep(mark, (check.is_tensor(key) and pick or view_at)(x, key))
end

---@param x Tensor
---@param key any
---@param value Tensor|number|boolean
function index.set(x, key, value)
  local mark = core.mark()
  check.argument("index", "the value", "value", value)
  if check.is_tensor(key) then
    assign(x, key, value)
  else
    core.in_place.copy(view_at(x, key), value)
  end
  core.keep(mark)
end

core.name_function(index.get, "index")
core.name_function(index.set, "index")

return index
