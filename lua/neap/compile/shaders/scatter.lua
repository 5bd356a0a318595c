-- Writes and sums at ids, which are sorted first; see kernels/vulkan/scatter.glsl.
local dtype = require "neap.base.dtype"
local glsl = require "neap.compile.codegen.glsl"
local index = require "neap.compile.ir.index"
local lines = require "neap.compile.shaders.lines"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local scatter = {}

local PIECE, MOST_LEAPS = 16, 32
local JOINS = { scatter = false, scatter_ = false, scatter_mul = "mul", scatter_max = "maximum" }
local KEY = [[const int64_t id = checked(flag, ids(i), limit, true);
  set_keys(i, id < 0 ? id : (i / inner / total * int64_t(limit) + id) * inner + i % inner);]]

---@param source View
---@param to View
---@return table constants with which a thread moves a pack of N elements
local function packs_of(source, to)
  local size, common = dtype.size[to.dtype], index.gcd(source.offset, to.offset)
  for d, stride in ipairs(source.stride) do
    common = index.gcd(common, d < #source.shape and stride or source.shape[d])
  end
  local is_misaligned, lanes = source.buffer.is_misaligned or to.buffer.is_misaligned, 16 / size
  local N = common % lanes == 0 and not is_misaligned and lanes or 1
  local is = { N = N, Pack = glsl.stored(to.dtype, N), LANE = glsl.lane("pack", to.dtype, "lane") }
  is["LOAD(from, at)"] = ("load%d(from + uint64_t(at) * %d)"):format(N * size, size)
  is["STORE(at, x)"] = ("store%d(target_data + uint64_t(at) * %d, x)"):format(N * size, size)
  is.PUT, is.PIECE = ("PUT%d(pack, lane, %s_bits(sums[lane]))"):format(size, to.dtype), PIECE
  return is
end

---@param f Expansion
---@param target Target
---@param along table<string, integer> the lines of the origin's ids, and their `limit`
---@param source View [..., width], which has a row for each id in each table
---@param to View contiguous
local function join_rows(f, target, along, source, to)
  local ids, last, is = f.origin.inputs[1], #source.shape, packs_of(source, to)
  local n = { total = view.count(ids), width = source.shape[last], reach = 1 }
  local tables, join = view.count(source) / n.total / n.width, JOINS[f.origin.op]
  n.rows, n.packs = along.tables * along.limit * along.inner, n.width / is.N
  local kind = math.max(n.rows, n.total) < 2 ^ 31 and "int32" or "int64"
  local keys, places = f:new(kind, { n.total }), f:new(kind, { n.total })
  local form = { reads = { ids = ids }, writes = { keys = keys }, sizes = along, code = KEY }
  form.count, is.JOIN = n.total, join ~= false and "op_" .. (join or "add")
  shader(f, target, form)
  keys = lines.argsort(f, { inputs = { keys }, outputs = { places }, attrs = { 1, 0 } }, target)
  form = { file = "scatter", uses = is.JOIN or "", constants = is, sizes = n }
  form.reads = { source = source, places = places, keys = keys }
  local partials = is.JOIN and f:new(f.compute, { tables, math.ceil(n.total / PIECE), n.width })
  form.writes = { target = to, partials = partials }
  form.walks = { row_at = view.narrow(source, last, 0, 1) }
  repeat
    n.span = is.JOIN and n.total > MOST_LEAPS * n.reach and PIECE * n.reach or 1
    n.nodes = math.floor(n.total / n.span)
    form.count = tables * n.nodes * n.packs
    shader(f, target, form)
    n.reach = n.span
  until n.span == 1
end

-- Where each element has its own id, it is a row, and the target is one table.
function scatter.scatter(f, s, target)
  local ids, source, x, dim = s.inputs[1], s.inputs[2], s.inputs[3], s.attrs[1]
  local to, count = s.outputs[1] and f:set(s.outputs[1], x or 0) or x, view.count(source)
  if count == 0 then return end
  local along = lines.along(ids, math.min(dim, #ids.shape))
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
