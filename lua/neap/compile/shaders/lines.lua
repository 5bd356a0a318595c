-- Scans, sorts and searches. Their operands are contiguous, and work along one dimension.
local dtype = require "neap.base.dtype"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local lines = {}

local JOINS = { cumsum = "op_add", cumprod = "op_mul", running_max = "op_maximum" }

---@param v View
---@param dim integer
---@return integer outer the product of the sizes before it
---@return integer length
---@return integer inner
function lines.along(v, dim)
  local length, inner = v.shape[dim] or 1, view.row_major(v.shape)[dim] or 1
  return view.count(v) / length / inner, length, inner
end

---Totals all chunks of each line but its last, scans those totals, and then scans each chunk.
---@param f Expansion
---@param target Target
---@param reads table<string, View>
---@param writes table<string, View>
---@param dim integer
local function scan(f, target, reads, writes, dim)
  local s, type = f.origin, f.compute
  local tables, total, inner = lines.along(reads.terms or view.narrow(reads.stretches, 4, 0, 1), dim)
  local group = inner < 8 and total > 16 and assert(target.shaders).warp or 1
  local span = group * math.min(8 + math.floor(tables * total * inner / 2 ^ 18), 128)
  local chunks, reverses = math.ceil(total / span), reads.terms and s.attrs[2] ~= 0 and 1 or 0
  local constants = { GROUP = group, JOIN = JOINS[s.op], RECURS = s.op == "recurrence" }
  constants.OF, constants.BITS = type .. "_of", type .. "_bits"
  constants.UNIT = s.op == "cumprod" and type == "float32" and ("%.1f"):format(2 ^ 86)
  local function pass(count, written)
    local sizes = { tables = tables, total = total, inner = inner, span = span, chunks = count }
    sizes.reverses = reverses
    local form = { file = "scan", uses = JOINS[s.op], constants = constants, sizes = sizes }
    form.reads, form.writes, form.blocks = reads, written, math.ceil(tables * count * inner * group / 256)
    shader(f, target, form)
  end
  if chunks > 1 then
    local shape = { tables, chunks - 1, inner, 2 }
    local totals, before = f:new(type, shape), f:new(type, shape)
    pass(chunks - 1, { totals = totals })
    scan(f, target, { stretches = totals }, { sums = before }, 2)
    reads.before = before
  end
  pass(chunks, writes)
end

function lines.scan(f, s, target)
  scan(f, target, { terms = s.inputs[1], gates = s.inputs[2] }, { result = s.outputs[1] }, s.attrs[1])
end

---@param v View
---@return string kind a dtype that holds its keys
---@return table constants
local function keys_of(v)
  if dtype.size[v.dtype] == 8 then return "int64", { Key = "int64_t" } end
  return "int32", { Key = "int" }
end

---@param f Expansion
---@param target Target
---@param x View
---@param out View gets the first places of each line, from 1
---@param dim integer
---@param descends boolean?
---@return View keys of those places; a whole number that ascends is its own key
function lines.sort(f, target, x, out, dim, descends)
  local outer, total, inner = lines.along(x, dim)
  local reads, span, kind, constants = { unsorted = x }, 1, keys_of(x)
  while span < math.min(total, target.most_threads) do
    span = 2 * span
  end
  repeat
    local sorted, threads = reads.unsorted and span or 4 * span, reads.unsorted and target.most_threads or 256
    local places = sorted >= total and out or f:new(total < 2 ^ 31 and "int32" or "int64", x.shape)
    local sizes = { lines = outer * inner, total = total, inner = inner, span = span }
    sizes.padded, sizes.descends = math.ceil(total / span) * span, descends and 1 or 0
    sizes.kept, sizes.pitch, sizes.items = out.shape[dim], places.shape[dim], sizes.lines * sizes.padded
    local form = { file = "sort", reads = reads, constants = constants, sizes = sizes, threads = threads }
    form.writes = { keys = f:new(kind, places.shape), places = places }
    form.blocks = math.ceil(sizes.items / threads)
    shader(f, target, form)
    reads, span = { old_keys = form.writes.keys, old_places = places }, sorted
  until span >= total
  return reads.old_keys
end

function lines.argsort(f, s, target)
  lines.sort(f, target, s.inputs[1], s.outputs[1], s.attrs[1], s.attrs[2] ~= 0)
end

function lines.searchsorted(f, s, target)
  local sorted, out = s.inputs[1], s.outputs[1]
  local count, last = view.count(out), #sorted.shape
  local per_line = last == 1 and count or out.shape[last]
  shader(f, target, {
    file = "sort",
    reads = { sorted = sorted, values = s.inputs[2] },
    writes = { places = out },
    sizes = { items = count, per_line = per_line, total = sorted.shape[last], right = s.attrs[1] },
    constants = select(2, keys_of(sorted)),
    blocks = math.ceil(count / 256),
  })
end

function lines.true_places(f, s, target)
  shader(f, target, {
    reads = { counts = s.inputs[1] },
    writes = { places = s.outputs[1] },
    sizes = { total = view.count(s.outputs[1]) },
    count = view.count(s.inputs[1]),
    code = [[const int64_t before = i > 0 ? counts(i - 1) : 0;
      if (counts(i) > before && uint64_t(before) < total) set_places(before, i + 1);]],
  })
end

return lines
