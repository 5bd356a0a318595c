-- Several deep GEMMs as one launch; see kernels/device/gemm_list.cuh.
local dtype = require "neap.base.dtype"
local gemm = require "neap.compile.codegen.gemm"
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local view = require "neap.compile.ir.view"

local gemm_list = {}

local TILE, WARPS, SHARED_BYTES = gemm.TILE, 16, 4 * 49152 + 1024 + 64 -- of a pair of blocks; of one
local MEMBER_BYTES = 2 * 128 + 3 * 8 + 5 * 4 -- of the arguments
local SHALLOWEST = 2048 -- with less, storing a tile would take too much of its time

---@class DeepGemm
---@field step Step
---@field a View [depth, rows]
---@field b View [depth, columns]
---@field depth integer
---@field tiles integer
---@field area number of the result, in tiles
---@field at integer? its place among the steps
---@field fold Step? that sums the columns of `a`
---@field squares Step? that sums the squares of the result, in parts

---A GEMM, if the template can take it.
---@param s Step
---@param target Target
---@return DeepGemm?
function gemm_list.of(s, target)
  local a, b, out = s.inputs[1], s.inputs[2], s.outputs[1]
  local is_plain = s.op == "matmul" and s.attrs[1] == 1 and not s.inputs[3] and #a.shape == 2
  if not (target.capability == 90 and is_plain and #b.shape == 2 and out.dtype == "float32") then
    return
  end
  local rows, depth, columns = a.shape[1], a.shape[2], b.shape[2]
  if
    not (dtype.is_half[a.dtype] and a.dtype == b.dtype and a.stride[1] == 1 and b.stride[2] == 1)
  then
    return
  end
  if depth < SHALLOWEST or rows % 8 + columns % 8 + out.offset % 4 > 0 then return end
  local g = { step = s, depth = depth, tiles = math.ceil(rows / TILE) * math.ceil(columns / TILE) }
  g.area = rows * columns / TILE ^ 2
  g.a, g.b = gemm.matrix(a, depth, rows, a.stride[2]), gemm.matrix(b, depth, columns, b.stride[1])
  return g.a and g.b and view.is_contiguous(out) and g or nil
end

---@param k Kernel
---@param v Value
---@param buffer Buffer
---@param offset integer
---@param stride integer
---@return boolean
local function loads_rows(k, v, buffer, offset, stride)
  local at = index.add(index.scale(k.row, stride), index.shift(k.column, offset))
  return v.kind == "load" and not v[1] and v.buffer == buffer and v.index.key == at.key
end

---Whether all that a kernel does is to sum the columns of the first operand, as for a bias's gradient.
---@param g DeepGemm
---@param k Kernel
---@return boolean
function gemm_list.is_fold(g, k)
  local store, a = k.stores[1], g.a
  return #k.stores == 1
    and store.fold == "add"
    and store.index.constant == 0
    and store.stride == k.columns
    and k.rows == g.depth
    and k.span == g.depth
    and k.columns == a.shape[2]
    and loads_rows(k, store.value, a.buffer, a.offset, a.stride[1])
end

---Whether all that a kernel does is to sum the result's squares, in as many parts as the template would.
---Nothing must tell those parts apart.
---@param g DeepGemm
---@param k Kernel
---@return boolean
function gemm_list.is_squares(g, k)
  local store, out = k.stores[1], g.step.outputs[1]
  local sum = #k.stores == 1 and store.dtype == "float64" and store.value
  local square = sum and sum.kind == "reduce" and sum.op == "add" and sum[1]
  local wide = square and square.op == "mul" and square[1] == square[2] and square[1]
  return wide
    and wide.kind == "cast"
    and wide.dtype == "float64"
    and loads_rows(k, wide[1], out.buffer, out.offset, k.columns)
    and k.rows * k.columns == view.count(out)
    and k.rows == WARPS * g.tiles
    and store.index.key == k.row.key
    and store.buffer.count == k.rows
end

---@param kind string
---@param v View|false|nil
---@return LaunchArgument
local function tensor(kind, v)
  if not v then return { kind = "int64", value = 0 } end
  v = view.copy(v)
  v.is_written = kind == "written"
  return { kind = kind, value = v }
end

---One of each of the template's arrays, in their order.
---@param g DeepGemm
---@param tiles integer up to its end
---@return LaunchArgument[]
local function arguments_of(g, tiles)
  local function stored(s) return tensor("written", s and view.of(s.body.stores[1].buffer)) end
  local list = {
    tensor("tiled", g.a),
    tensor("tiled", g.b),
    tensor("written", g.step.outputs[1]),
    stored(g.fold),
    stored(g.squares),
  }
  local bands, adds = g.fold and g.fold.body.bands or 0, g.step.accumulates and 1 or 0
  for _, n in ipairs { g.a.shape[2], g.b.shape[2], bands, adds, tiles } do
    list[#list + 1] = { kind = "int32", value = n }
  end
  return list
end

---@param list DeepGemm[] of one depth and dtype, which do not depend on each other
---@param target Target
---@return Step
function gemm_list.step(list, target)
  local parts, each, tiles, operations, has_folds = {}, {}, 0, 0, false
  for i, g in ipairs(list) do
    tiles, has_folds = tiles + g.tiles, has_folds or g.fold ~= nil
    operations, each[i] = operations + 2 * view.count(g.a) * g.b.shape[2], arguments_of(g, tiles)
    parts[#parts + 1] = g.step
    parts[#parts + 1] = g.fold
    parts[#parts + 1] = g.squares
  end
  local s, section = generated.standing_for(parts), gemm.grid("gemm_list", false, target)
  section.arguments, section.bytes = {}, #list * MEMBER_BYTES
  for field = 1, #each[1] do
    for _, arguments in ipairs(each) do
      local v = type(arguments[field].value) == "table" and arguments[field].value or nil
      section.arguments[#section.arguments + 1], s.inputs[#s.inputs + 1] = arguments[field], v
      s.bytes = s.bytes + (v and view.count(v) * dtype.size[v.dtype] or 0)
    end
  end
  local form = { list[1].a.dtype, list[1].depth, #list, tostring(has_folds) }
  section.fields = ("GemmList<%s> list;"):format(table.concat(form, ", "))
  section.code, section.shared = "  a.list.run();\n", SHARED_BYTES
  s.section, s.parts, s.operations = section, parts, operations
  s.takes_the_gpu = true -- tiles that start apart would not share their operands in the cache
  s.name = ("%s, %d of depth %d"):format(s.name:sub(1, 32), #list, list[1].depth)
  return s
end

return gemm_list
