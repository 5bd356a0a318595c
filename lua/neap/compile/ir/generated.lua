-- Steps that run generated kernels.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local view = require "neap.compile.ir.view"

local generated = {}

---@param list string[]
---@param more string[]
local function add_new(list, more)
  for _, word in ipairs(more) do
    local at = 1
    while list[at] and list[at] ~= word do
      at = at + 1
    end
    if at <= 16 then list[at] = word end
  end
end
generated.add_new = add_new

---A step with no operands yet, which has the names and lines of others.
---@param sources Step[]
---@return Step
function generated.standing_for(sources)
  local s =
    { op = "generated", kernel = "generated", device = sources[1].device, compute = "float32" }
  s.inputs, s.outputs, s.attrs, s.numbers, s.ops, s.lines, s.bytes = {}, {}, {}, {}, {}, {}, 0
  for _, source in ipairs(sources) do
    add_new(s.ops, source.ops or { (source.origin or source).op })
    add_new(s.lines, source.lines)
    s.culprit = s.culprit or source.culprit
  end
  s.name = table.concat(s.ops, "+")
  return s
end

---The elements of a buffer that a load, a draw or a store may touch.
---@param k Kernel
---@param each Value|Store
---@return integer first
---@return integer past
---@return integer count that it does touch
local function reach(k, each)
  local at, id, stride = assert(each.index), kernel.id_of(each)
  if each.kind == "random" then return 0, 2, 2 end
  if each.fold then return 0, each.buffer.count, k.rows / k.span * k.bands * k.columns end
  local varies = bit.bor(at.varies, id and id.varies or 0)
  local count = (bit.band(varies, index.ROW) > 0 and k.rows or 1)
    * (varies >= index.COLUMN and k.columns or 1)
  local high = at.high + (id and (id.constant - 1) * stride or 0)
  return at.constant, math.min(high + 1, each.buffer.count), count
end

---Narrows a stretch to the same part of each of its rows, if the indices keep to one. Kernels that
---touch different columns of a matrix then need not wait for each other.
---@param v View
---@param indices Index[]
local function narrow_to_columns(v, indices)
  local span, best = v.shape[1], 1
  for _, candidate in ipairs(indices[1].terms) do
    local period, width = candidate.factor, 0
    for _, at in ipairs(indices) do
      local last = (at.constant - v.offset) % period
      for _, term in ipairs(at.terms) do
        last = last + (term.factor % period == 0 and 0 or term.factor * term.atom.high)
      end
      width = math.max(width, last + 1)
    end
    if width / period < best and span > period then
      best, v.shape, v.stride = width / period, { math.ceil(span / period), width }, { period, 1 }
    end
  end
end

---Fits a view to what a kernel touches of its buffer.
---@param v View
---@param k Kernel
---@param touches (Value|Store)[]
---@return integer elements that move
local function fit(v, k, touches)
  local first, past, loaded, stored, indices = math.huge, 0, 0, 0, {}
  for _, each in ipairs(touches) do
    local from, to, count = reach(k, each)
    first, past = math.min(first, from), math.max(past, to)
    loaded, stored = loaded + (each.value and 0 or count), stored + (each.value and count or 0)
    indices[#indices + 1] = not (each.fold or each.id or each[1]) and each.index or nil
  end
  v.offset, v.shape, v.is_written = first, { past - first }, stored > 0
  if #indices == #touches then narrow_to_columns(v, indices) end
  return math.min(loaded, view.count(v)) + stored
end

---The step of one kernel. Each of its inputs is the stretch of one buffer that it touches.
---@param k Kernel
---@param sources Step[] what it does the work of
---@param waits View[]? that it must come after the writes to
---@return Step
function generated.step(k, sources, waits)
  local s, touches = generated.standing_for(sources), {}
  for _, each in ipairs(k:indexed()) do
    if each.buffer and not touches[each.buffer] then
      touches[each.buffer], s.inputs[#s.inputs + 1] = {}, view.of(each.buffer)
    end
    if each.buffer then table.insert(touches[each.buffer], each) end
  end
  for _, v in ipairs(s.inputs) do
    s.bytes = s.bytes + fit(v, k, touches[v.buffer]) * dtype.size[v.dtype]
  end
  for _, v in ipairs(k:live()) do
    s.culprit = v.kind == "id" and v.op or s.culprit
  end
  s.body, s.waits = k, waits or {}
  for _, v in ipairs(s.waits) do
    s.inputs[#s.inputs + 1] = view.copy(v)
  end
  return s
end

---One step for several generated ones that do not depend on each other.
---@param parts Step[]
---@return Step
function generated.bundle(parts)
  local s = generated.standing_for(parts)
  for _, part in ipairs(parts) do
    s.bytes = s.bytes + part.bytes
    for _, v in ipairs(part.inputs) do
      s.inputs[#s.inputs + 1] = v
    end
  end
  s.parts = parts
  return s
end

---@param s { inputs: View[] }
---@return table<Buffer, integer> places of its inputs
function generated.inputs_by_buffer(s)
  local places = {}
  for i = #s.inputs, 1, -1 do
    places[s.inputs[i].buffer] = i
  end
  return places
end

return generated
