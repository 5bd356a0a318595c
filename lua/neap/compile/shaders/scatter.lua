-- Writes and sums at ids, which are sorted first; see kernels/vulkan/scatter.glsl.
local lines = require "neap.compile.shaders.lines"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local scatter = {}

local PIECE, MOST_LEAPS = 16, 32
local JOINS = { scatter_mul = "op_mul", scatter_max = "op_maximum" }
JOINS.scatter, JOINS.scatter_ = "LATTER", "LATTER"
local KEY = [[const int64_t id = checked(flag, ids(i), limit, true);
  set_keys(i, id < 0 ? id : (i / inner / total * int64_t(limit) + id) * inner + i % inner);]]

---@param f Expansion
---@param target Target
---@param along table<string, integer> the lines of the origin's ids, and their `limit`
---@param source View [..., width], which has a row for each id in each table
---@param to View contiguous
local function join_rows(f, target, along, source, to)
  local ids, last, join = f.origin.inputs[1], #source.shape, JOINS[f.origin.op] or "op_add"
  local n = { total = view.count(ids), width = source.shape[last], reach = 1 }
  local tables, lanes = view.count(source) / n.total / n.width, n.width >= 128 and 4 or 1
  n.rows, n.columns = along.tables * along.limit * along.inner, math.ceil(n.width / lanes)
  local kind = math.max(n.rows, n.total) < 2 ^ 31 and "int32" or "int64"
  local keys, places = f:new(kind, { n.total }), f:new(kind, { n.total })
  local form = { reads = { ids = ids }, writes = { keys = keys }, sizes = along, code = KEY }
  form.count = n.total
  shader(f, target, form)
  keys = lines.argsort(f, { inputs = { keys }, outputs = { places }, attrs = { 1, 0 } }, target)
  form = { file = "scatter", uses = join, constants = { N = lanes, PIECE = PIECE, JOIN = join } }
  form.sizes, form.walks = n, { row_at = view.narrow(source, last, 0, 1) }
  form.reads = { source = source, places = places, keys = keys }
  local partials = f:new(f.compute, { tables, math.ceil(n.total / PIECE), n.width })
  form.writes = { target = to, partials = partials }
  repeat
    n.span = n.total > MOST_LEAPS * n.reach and PIECE * n.reach or 1
    n.nodes = math.floor(n.total / n.span)
    form.count = tables * n.nodes * n.columns
    shader(f, target, form)
    n.reach = n.span
  until n.span == 1
end

-- Where each element has its own id, it is a row, and the target is one table.
function scatter.scatter(f, s, target)
  local ids, source, x, dim = s.inputs[1], s.inputs[2], s.inputs[3], s.attrs[1]
  local to, count, along =
    s.outputs[1] or x, view.count(source), lines.along(ids, math.min(dim, #ids.shape))
  if s.outputs[1] then f:set(to, x or 0) end
  if count == 0 then return end
  local width = #ids.shape == 1 and lines.along(source, dim).inner or 1
  along.limit = to.shape[dim]
  join_rows(f, target, along, view.of(source.buffer, { count / width, width }, source.offset), to)
end

function scatter.embedding_backward(f, s, target)
  local along = { tables = 1, total = view.count(s.inputs[1]), inner = 1, limit = s.attrs[1] }
  if not s.accumulates then f:set(s.outputs[1], 0) end
  if view.count(s.inputs[2]) > 0 then join_rows(f, target, along, s.inputs[2], s.outputs[1]) end
end

-- Only a table with no rows is not lowered, and every id of that is bad.
function scatter.embedding(f, s) f:set(s.outputs[1], f:total(f:ids(s.inputs[1], 0)) * 0) end

return scatter
