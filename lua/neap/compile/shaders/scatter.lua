-- Writes and sums at ids, which are sorted first; see kernels/vulkan/scatter.glsl.
local lines = require "neap.compile.shaders.lines"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local scatter = {}

local PIECE, MOST_LEAPS = 16, 32
local JOINS = { scatter = "LATTER", scatter_ = "LATTER", scatter_mul = "op_mul", scatter_max = "op_maximum" }

---The place that each id names among the rows of the target, or -1 if it is bad.
---@param f Expansion
---@param target Target
---@param ids View
---@param limit integer
---@param dim integer? along which they choose, if each is for one element
---@return View
local function keys_of(f, target, ids, limit, dim)
  local count, outer, total, inner = view.count(ids), 1, view.count(ids), 1
  if dim then outer, total, inner = lines.along(ids, dim) end
  local keys = f:new(outer * limit * inner < 2 ^ 31 and "int32" or "int64", { count })
  shader(f, target, {
    reads = { ids = ids },
    writes = { keys = keys },
    sizes = { limit = limit, inner = inner, slab = total * inner },
    count = count,
    code = [[const int64_t id = checked(flag, ids(i), limit, true);
      set_keys(i, id < 0 ? id : (i / slab * int64_t(limit) + id) * inner + i % inner);]],
  })
  return keys
end

---@param f Expansion
---@param target Target
---@param unsorted View keys
---@param source View [..., width], which has a row for each key in each table
---@param to View contiguous
local function join_rows(f, target, unsorted, source, to)
  local total, last, join = view.count(unsorted), #source.shape, JOINS[f.origin.op] or "op_add"
  local width, places = source.shape[last], f:new(total < 2 ^ 31 and "int32" or "int64", { total })
  local tables, lanes = view.count(source) / total / width, width >= 128 and 4 or 1
  local partials = f:new(f.compute, { tables, math.ceil(total / PIECE), width })
  local sizes = { tables = tables, total = total, width = width, reach = 1 }
  sizes.rows, sizes.columns = view.count(to) / tables / width, math.ceil(width / lanes)
  local form = { file = "scatter", uses = join, sizes = sizes, walks = { row_at = view.narrow(source, last, 0, 1) } }
  form.reads = { source = source, places = places, keys = lines.sort(f, target, unsorted, places, 1) }
  form.writes = { target = to, partials = partials }
  form.constants = { N = lanes, PIECE = PIECE, JOIN = join, ["LATTER(first, then)"] = "then" }
  repeat
    sizes.span = total > MOST_LEAPS * sizes.reach and PIECE * sizes.reach or 1
    sizes.nodes = math.floor(total / sizes.span)
    form.blocks = math.ceil(tables * sizes.nodes * sizes.columns / 256)
    shader(f, target, form)
    sizes.reach = sizes.span
  until sizes.span == 1
end

function scatter.scatter(f, s, target)
  local ids, source, x, dim = s.inputs[1], s.inputs[2], s.inputs[3], s.attrs[1]
  local to, count = s.outputs[1] or x, view.count(source)
  if s.outputs[1] then f:set(to, x or 0) end
  if count == 0 then return end
  local shares = #ids.shape == 1
  local width = shares and select(3, lines.along(source, dim)) or 1
  local rows = view.of(source.buffer, { count / width, width }, source.offset)
  join_rows(f, target, keys_of(f, target, ids, to.shape[dim], not shares and dim or nil), rows, to)
end

function scatter.embedding_backward(f, s, target)
  local ids, upstream, out = s.inputs[1], s.inputs[2], s.outputs[1]
  if not s.accumulates then f:set(out, 0) end
  if view.count(upstream) == 0 then return end
  join_rows(f, target, keys_of(f, target, ids, out.shape[1]), upstream, out)
end

-- Only a table with no rows is not lowered.
function scatter.embedding(f, s, target)
  keys_of(f, target, s.inputs[1], 0)
  f:set(s.outputs[1], 0)
end

return scatter
