-- Steps that run generated kernels.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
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
  local at, id = each.index, each.id or each.kind == "load" and each[1]
  if each.kind == "random" then return 0, 2, 2 end
  if each.fold then return 0, each.buffer.count, k.rows / k.span * k.bands * k.columns end
  local varies = bit.bor(at.varies, id and id.varies or 0)
  local count = (bit.band(varies, index.ROW) > 0 and k.rows or 1)
    * (varies >= index.COLUMN and k.columns or 1)
  local high = at.high + (id and (id.constant - 1) * (each.stride or each.constant) or 0)
  return at.constant, math.min(high + 1, each.buffer.count), count
end

---The step of one kernel. Each of its inputs is the stretch of one buffer that it touches.
---@param k Kernel
---@param sources Step[] what it does the work of
---@param waits View[]? that it must come after the writes to
---@return Step
function generated.step(k, sources, waits)
  local s, stretches = generated.standing_for(sources), {}
  for _, each in ipairs(k:indexed()) do
    if each.buffer then
      local first, past, count = reach(k, each)
      local v = stretches[each.buffer] or view.of(each.buffer, { 0 }, first)
      if not stretches[each.buffer] then
        stretches[each.buffer], s.inputs[#s.inputs + 1], v.loaded, v.stored = v, v, 0, 0
      end
      past, v.offset = math.max(past, v.offset + v.shape[1]), math.min(first, v.offset)
      v.shape[1], v.is_written = past - v.offset, v.is_written or each.value ~= nil
      v[each.value and "stored" or "loaded"] = v[each.value and "stored" or "loaded"] + count
    end
  end
  for _, v in ipairs(s.inputs) do
    s.bytes = s.bytes + (math.min(v.loaded, v.shape[1]) + v.stored) * dtype.size[v.dtype]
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

---@param s Step
---@return table<Buffer, integer> places of its inputs
function generated.inputs_by_buffer(s)
  local places = {}
  for i = #s.inputs, 1, -1 do
    places[s.inputs[i].buffer] = i
  end
  return places
end

return generated
