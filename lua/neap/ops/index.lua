-- x[key] and x[key] = value.
local check = require "neap.check"
local core = require "neap.core"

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
        "entry %d is %s; it must be a number or a range",
        i,
        check.describe(entry)
      )
    end
  end
  return x
end

---@param x Tensor
---@param ids Tensor
---@return Tensor
local function rows_at(x, ids)
  local shape, rest = ids.shape, x.shape
  local rows, width = table.remove(rest, 1), 1
  if not rows then check.fail("index", "a tensor of 0 dimensions has no rows") end
  for _, size in ipairs(rest) do
    shape[#shape + 1], width = size, width * size
  end
  return ops.embedding(ids, x:reshape(rows, width)):view(shape)
end

---@param x Tensor
---@param key any
---@return Tensor
function index.get(x, key)
  local mark = core.mark()
  return core.keep(mark, (check.is_tensor(key) and rows_at or view_at)(x, key))
end

---@param x Tensor
---@param key any
---@param value Tensor|number|boolean
function index.set(x, key, value)
  local mark = core.mark()
  core.in_place.copy(view_at(x, key), value)
  core.keep(mark)
end

core.name_function(index.get, "index")
core.name_function(index.set, "index")

return index
