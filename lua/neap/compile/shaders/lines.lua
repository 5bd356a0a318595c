-- Scans, sorts and searches. Their operands are contiguous, and they work along one dimension.
local dtype = require "neap.base.dtype"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local lines = {}

local JOINS = { cumsum = "op_add", cumprod = "op_mul", running_max = "op_maximum" }
local TERMS = { recurrence = "Stretch(terms(at), gates(i > 0 ? at + reverses * inner : at))" }
TERMS.cumprod = "join(term(at), Stretch(1, 0))"

---@param v View
---@param dim integer
---@return table<string, integer> sizes of `v`, as [tables, total, inner]
function lines.along(v, dim)
  local total, inner = v.shape[dim] or 1, view.row_major(v.shape)[dim] or 1
  return { tables = view.count(v) / total / inner, total = total, inner = inner }
end

-- Totals each line's chunks but the last, scans those totals, and then scans each chunk. A product
-- is taken in the widest type, since no grouping keeps its rounding errors from adding up.
function lines.scan(f, s, target)
  if TERMS[s.op] and f.compute == "float32" then f = f:as(dtype.widest(s.device)) end
  local function scan(reads, writes, n)
    local group = n.inner < 8 and n.total > 16 and target.shaders.warp or 1
    n.span = group * math.min(8 + math.floor(n.tables * n.total * n.inner / 2 ^ 18), 128)
    n.reverses = reads.terms and s.attrs[2] ~= 0 and 1 or 0
    local is = { GROUP = group, JOIN = JOINS[s.op], OF = f.compute .. "_of" }
    is.UNIT = s.op == "cumprod" and f.compute == "float32" and ("%.1f"):format(2 ^ 86)
    is.TERM = reads.parts and "stretch_at(parts, at)" or TERMS[s.op] or "term(at)"
    local form = { file = "scan", uses = JOINS[s.op], constants = is, sizes = n, reads = reads }
    local function pass(chunks, written)
      is.BITS, is.TOTALS = f.compute .. "_bits", tostring(written ~= writes)
      n.chunks, form.writes, form.count = chunks, written, n.tables * chunks * n.inner * group
      shader(f, target, form)
    end
    local shape = { n.tables, math.ceil(n.total / n.span) - 1, n.inner, 2 }
    if shape[2] > 0 then
      local totals, before = f:new(f.compute, shape), f:new(f.compute, shape)
      pass(shape[2], { stretches = totals })
      scan({ parts = totals }, { stretches = before }, lines.along(view.narrow(totals, 4, 0, 1), 2))
      reads.before = before
    end
    pass(shape[2] + 1, writes)
  end
  local x = s.inputs[1]
  scan({ terms = x, gates = s.inputs[2] }, { result = s.outputs[1] }, lines.along(x, s.attrs[1]))
end

---@param v View
---@return View comparable in which a float64 is its bits, since the device may lack that type
---@return table constants for kernels/vulkan/sort.glsl
local function keyed(v)
  local own, key = view.copy(v), dtype.size[v.dtype] == 8 and "int64_t" or "int"
  own.dtype = v.dtype == "float64" and "int64" or v.dtype
  return own, { Key = key, IS_BITS = tostring(own.dtype ~= v.dtype) }
end

---@return View keys in their order; whole numbers that ascend are their own
function lines.argsort(f, s, target)
  local out, dim, x, is = s.outputs[1], s.attrs[1], keyed(s.inputs[1])
  local n, kind = lines.along(x, dim), dtype.size[x.dtype] == 8 and "int64" or "int32"
  local form = { file = "sort", reads = { unsorted = x }, constants = is, sizes = n }
  n.kept, n.descends = out.shape[dim], s.attrs[2] ~= 0 and 1 or 0
  is.KEY_AT = "tile[uint(start + at)]"
  n.span = math.min(2 ^ select(2, math.frexp(n.total - 1)), target.most_threads)
  n.padded, form.threads = math.ceil(n.total / n.span) * n.span, target.most_threads
  local sorted, place, spare = n.span, n.total < 2 ^ 31 and "int32" or "int64", nil
  repeat -- two lists take turns
    local to = spare or { keys = f:new(kind, sorted < n.total and x.shape or out.shape) }
    to.places = sorted >= n.total and out or to.places or f:new(place, x.shape)
    spare, form.writes, n.pitch = form.writes, to, to.places.shape[dim]
    form.count = math.ceil(n.tables * n.padded * n.inner / form.threads) * form.threads
    shader(f, target, form)
    form.reads, form.threads = { old_keys = to.keys, old_places = to.places }, 256
    n.padded, n.span, is.KEY_AT = n.total, sorted, "old_keys(start + at * inner)"
    sorted = 4 * sorted
  until n.span >= n.total
  return form.writes.keys
end

function lines.searchsorted(f, s, target)
  local out, last, sorted, is = s.outputs[1], #s.inputs[1].shape, keyed(s.inputs[1])
  local per_line = last == 1 and view.count(out) or out.shape[last]
  is.KEY_AT = "key_of(sorted(start * total + at))"
  shader(f, target, {
    file = "sort",
    reads = { sorted = sorted, values = keyed(s.inputs[2]) },
    writes = { places = out },
    sizes = { per_line = per_line, total = sorted.shape[last], right = s.attrs[1] },
    constants = is,
    count = view.count(out),
    code = "set_places(i, search(i / per_line, 0, total, Key(key_of(values(i))), right != 0) + 1);",
  })
end

-- The nth true place is the first at which the counts reach n.
function lines.true_places(f, s, target)
  local inputs = { s.inputs[1], f:ramp(s.outputs[1].shape) }
  lines.searchsorted(f, { inputs = inputs, outputs = s.outputs, attrs = { 1 } }, target)
end

return lines
