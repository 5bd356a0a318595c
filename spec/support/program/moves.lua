-- The kinds of line in a random program. Each takes a draft and one of its variables, and adds a
-- line if it can. These have a reference in plain.lua, and those in network.lua have none.
local dtypes = require "spec.support.dtypes"

local moves = { views = {}, plain = {} }
local views, plain = moves.views, moves.plain

local function is_float(x) return dtypes.is_float(x.dtype) end

local function is_sharp(v) return not v.memory.is_rough and v.tensor.dtype ~= "bool" end

local function is_writable(v) return not v.memory.is_leaf and not v.repeats end

local function broadcasts_to(x, shape)
  local missing = #shape - x.ndim
  for d, size in ipairs(x.shape) do
    if missing < 0 or size ~= 1 and size ~= shape[d + missing] then return false end
  end
  return true
end

local function any_dim(draft, x) return draft:whole(1, x.ndim) end

local function with_size(shape, dim, size)
  shape[dim] = size
  return shape
end

-- Another operand that broadcasts to the shape of x: a variable if one passes `test`, or a new input.
local function partner(draft, x, test)
  local found = draft:chance(0.75)
    and draft:pick(
      function(y, v)
        return y.dtype ~= "bool" and broadcasts_to(y, x.shape) and (not test or test(y, v))
      end
    )
  if found then return found end
  local shape = { unpack(x.shape, draft:whole(1, math.max(x.ndim, 1))) }
  for d = 1, #shape do
    if draft:chance(0.2) then shape[d] = 1 end
  end
  return draft:input(shape, x.dtype)
end

local function twin(draft, x, shape)
  local wanted = table.concat(shape, " ")
  return draft:pick(
    function(y) return y.dtype == x.dtype and table.concat(y.shape, " ") == wanted end
  ) or draft:input(shape, x.dtype)
end

local function any_number(draft, x)
  return draft:one_of(is_float(x) and { 2, -1, 0.5, 0, 1, -0.25 } or { 0, 1, 2, 3 })
end

-- A value with a history would lead the next call's backward pass into this one.
local function source_for(v) return v.memory.is_input and "%s:detach()" or "%s" end

function views.transpose(draft, v, x)
  if x.ndim > 1 then draft:view("%s:transpose(%s, %s)", v, any_dim(draft, x), any_dim(draft, x)) end
end

function views.slice(draft, v, x)
  local ranges = {}
  for d, size in ipairs(x.shape) do
    ranges[d] = {}
    if size > 0 and draft:chance(0.5) then
      local first = draft:whole(1, size)
      ranges[d] = { first, draft:whole(first, size), draft:one_of { 1, 1, 2 } }
      if size % 2 == 0 and draft:chance(0.6) then
        ranges[d] = draft:one_of { { 1, size / 2 }, { size / 2 + 1, size } }
      elseif draft:chance(0.05) then
        ranges[d] = { first, first - 1 }
      end
    end
  end
  if x.ndim > 0 then draft:view("slice(%s, %s)", v, ranges) end
end

function views.select(draft, v, x)
  local dim = any_dim(draft, x)
  if x.ndim > 0 and x.shape[dim] > 0 then
    draft:view("%s:select(%s, %s)", v, dim, draft:whole(1, x.shape[dim]))
  end
end

function views.expand(draft, v, x)
  local dim, shape = draft:whole(1, x.ndim + 1), x.shape
  table.insert(shape, dim, draft:whole(1, 3))
  local made = draft:view("%s:unsqueeze(%s):expand(%s)", v, dim, shape)
  if made and shape[dim] > 1 then made.repeats = true end
end

local function any_shape(draft, x)
  local shape, rest = {}, x:numel()
  for _ = 1, draft:whole(0, 2) do
    local size = draft:one_of { 1, 2, 3, 4, 8 }
    if rest % size == 0 then
      table.insert(shape, 1, size)
      rest = rest / size
    end
  end
  table.insert(shape, 1, rest)
  return shape
end

function views.view(draft, v, x)
  local shape = any_shape(draft, x)
  if pcall(x.view, x, shape) then draft:view("%s:view(%s)", v, shape) end
end

-- Only where it copies.
function plain.reshape(draft, v, x)
  local shape = any_shape(draft, x)
  if not pcall(x.view, x, shape) then draft:make("%s:reshape(%s)", v, shape) end
end

function plain.smooth(draft, v, x)
  if is_float(x) then draft:make_rough("%s:%s()", v, draft:one_of { "sin", "tanh", "sigmoid" }) end
end

function plain.unary(draft, v, x)
  local names = is_sharp(v) and { "neg", "square", "abs", "relu", "floor" } or { "neg", "square" }
  if x.dtype ~= "bool" then draft:make("%s:%s()", v, draft:one_of(names)) end
end

function plain.binary(draft, v, x)
  if x.dtype == "bool" then return end
  local other = draft:chance(0.2) and any_number(draft, x) or partner(draft, x)
  if type(other) == "table" and draft:chance(0.3) then
    v, other = other, v
  end
  draft:make("%s:%s(%s)", v, draft:one_of { "add", "add", "sub", "mul" }, other)
end

function plain.branch(draft, v, x)
  if not is_sharp(v) then return end
  local other = partner(draft, x, function(y, w) return is_sharp(w) and y.dtype == x.dtype end)
  draft:make("%s:%s(%s)", v, draft:one_of { "gt", "gt", "maximum" }, other)
end

function plain.where(draft, v, x)
  local mask = draft:pick(function(y) return y.dtype == "bool" and broadcasts_to(y, x.shape) end)
  if not mask or x.dtype == "bool" then return end
  if is_writable(v) and draft:chance(0.4) then
    draft:write("%s:masked_fill_(%s, %s)", v, mask, any_number(draft, x))
  else
    draft:make("%s:where(%s, %s)", mask, v, partner(draft, x))
  end
end

function plain.cast(draft, v, x)
  local dtype = draft:one_of(draft.dtypes)
  local is_safe = dtypes.is_float(dtype) or not is_float(x) or is_sharp(v) and dtype ~= "uint8"
  if dtype ~= x.dtype and is_safe then draft:make("%s:to('%s')", v, dtype) end
end

function plain.clone(draft, v)
  draft:make(draft:chance(0.8) and "%s:clone()" or "%s:detach():clone()", v)
end

function plain.reduce(draft, v, x)
  if x.ndim == 0 then return end
  local dims = { any_dim(draft, x) }
  if x.ndim > 2 and draft:chance(0.5) then dims = { 1, draft:whole(2, x.ndim) } end
  local name = is_sharp(v) and x:numel() > 0 and draft:chance(0.3) and "max" or "sum"
  draft:make("%s:%s(%s, { keepdim = %s })", v, name, dims, tostring(draft:chance(0.5)))
end

function plain.along(draft, v, x)
  if x.ndim == 0 or not is_float(x) then return end
  draft:make_rough("%s:%s(%s)", v, draft:one_of { "cumsum", "softmax" }, any_dim(draft, x))
end

function plain.matmul(draft, v, x)
  if x.ndim < 2 or not is_float(x) then return end
  local other = twin(draft, x, { x:size(-1), draft:one_of(draft.profile.widths) })
  draft:make_rough("%s:mul(0.125):matmul(%s)", v, other)
end

function plain.cat(draft, v, x)
  if x.ndim > 0 then
    draft:make("neap.cat(%s, %s)", { v, twin(draft, x, x.shape) }, any_dim(draft, x))
  end
end

function plain.ids(draft, v, x)
  if x.ndim == 0 or x:numel() == 0 then return end
  local dim, ids = any_dim(draft, x), {}
  for i = 1, draft:whole(1, 3) do
    ids[i] = draft:whole(1, x.shape[dim])
  end
  if not is_writable(v) or x.dtype == "bool" or draft:chance(0.4) then
    return draft:make("%s:index_select(%s, %s)", v, dim, ids)
  end
  local source = twin(draft, x, with_size(x.shape, dim, #ids))
  local name = draft:one_of { "index_copy_", "index_add_" }
  draft:write("%s:%s(%s, %s, " .. source_for(v) .. ")", v, name, dim, ids, source)
end

function plain.update(draft, v, x)
  if not is_writable(v) or x.dtype == "bool" then return end
  local name = draft:one_of { "add_", "add_", "sub_", "mul_", "copy_", "copy_" }
  if draft:chance(0.2) then
    return draft:write("%s:%s(%s)", v, name == "copy_" and "fill_" or name, any_number(draft, x))
  end
  local source = partner(draft, x, function(y) return is_float(x) or not is_float(y) end)
  draft:write("%s:%s(" .. source_for(v) .. ")", v, name, source)
end

function plain.update_input(draft)
  local v = draft:pick(function(_, w) return w.memory.is_input and is_writable(w) end)
  if v then plain.update(draft, v, v.tensor) end
end

-- Reads and writes one tensor through two views that overlap.
function plain.overlap(draft, v, x)
  if not is_writable(v) or x.ndim == 0 or x.dtype == "bool" then return end
  local dim, name = any_dim(draft, x), draft:one_of { "add_", "sub_", "copy_" }
  local size, source = x.shape[dim], source_for(v)
  if x.ndim > 1 and x.shape[1] == x.shape[2] and draft:chance(0.5) then
    draft:write("%s:%s(" .. source .. ":transpose(1, 2))", v, name, v)
  elseif size > 1 and draft:chance(0.3) then
    draft:write("%s:%s(" .. source .. ":narrow(%s, %s, 1))", v, name, v, dim, draft:whole(1, size))
  elseif size > 1 then
    local to = draft:whole(1, 2)
    local format = "%s:narrow(%s, %s, %s):%s(" .. source .. ":narrow(%s, %s, %s))"
    draft:write(format, v, dim, to, size - 1, name, v, dim, 3 - to, size - 1)
  end
end

moves.is_float, moves.is_sharp, moves.is_writable = is_float, is_sharp, is_writable
moves.partner, moves.twin, moves.source_for = partner, twin, source_for

return moves
