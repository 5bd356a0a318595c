-- A quantised weight: a frozen matrix that is kept as blocks, in parts one above another. It is no
-- tensor, so any op that cannot take one refuses it. Its fields never change, which lets `compile`
-- guard it by identity.
local check = require "neap.base.check"
local core = require "neap.core"

local cat, ops = require("neap.ops.shape").cat, core.ops

local quantized = {}

---@type table<string, { id: integer, values: integer, bytes: integer }> a block's values and bytes
quantized.types = core.weight_types()

local MOST_PARTS = 32
local MOST_EXPANDED = 2 ^ 21 -- elements that backward holds at once

---@class neap.WeightPart
---@field type string a key of `quantized.types`
---@field data Tensor uint8 [rows, bytes of a row]
---@field interleaved integer? the rows of a head, if row i of its first half is stored before row i of its second

---@class Quantized
---@field shape integer[] [out, in]
---@field ndim integer
---@field dtype string of its rows, once they are expanded
---@field device string
---@field requires_grad boolean
---@field type string of its parts, such as "q4_k" or "q4_k+q6_k"
---@field parts neap.WeightPart[]
---@field package blocks Tensor[] the parts, as the op takes them
---@field package layouts integer[]
---@operator len: integer
local Quantized = { ndim = 2, requires_grad = false }

---@param what string
local function refuse(what)
  check.fail("quantised weight", "it has no %s; expand it first with weight:dequantize()", what)
end

---@param _ table
---@param key any
local function missing(_, key) refuse(type(key) == "string" and ("'%s'"):format(key) or "indexing") end

setmetatable(Quantized, { __index = missing })

---@param fields table
---@return Quantized
local function seal(fields)
  local weight = newproxy(true) -- a table would have a length of 0
  local meta = getmetatable(weight)
  meta.is_quantized, meta.__index = true, setmetatable(fields, { __index = Quantized })
  function meta.__len() return fields.shape[1] end
  function meta.__tostring() return fields.type .. " " .. check.shape_text(fields.shape) end
  function meta.__newindex(_, key) refuse(("'%s' to set, as it is frozen"):format(tostring(key))) end
  for event in ("add sub mul div mod pow unm"):gmatch "%S+" do
    meta["__" .. event] = function() refuse "arithmetic" end
  end
  return weight --[[@as Quantized]]
end

---@param name string
---@return { id: integer, values: integer, bytes: integer }
local function type_named(name)
  local format = "unknown type %s; there are %s"
  return quantized.types[name]
    or check.fail("quantize", format, check.describe(name), check.key_list(quantized.types))
end

---@param part neap.WeightPart
---@return integer width
local function width_of(part)
  local type, data, head = type_named(part.type), part.data, part.interleaved or 2
  if
    data.dtype ~= "uint8"
    or data.ndim ~= 2
    or data:numel() == 0
    or data:size(2) % type.bytes > 0
  then
    check.fail(
      "quantize",
      "%s needs a uint8 matrix with rows of %d-byte blocks",
      part.type,
      type.bytes
    )
  elseif part.interleaved and (head % 2 ~= 0 or #data % head ~= 0) then
    check.fail("quantize", "%d rows are not interleaved heads of %s", #data, head)
  end
  return data:size(2) / type.bytes * type.values
end

---A weight that shares the memory of its parts.
---@param parts neap.WeightPart[]
---@param dtype string? float32 by default
---@return Quantized
function quantized.new(parts, dtype)
  dtype = dtype or "float32"
  if dtype ~= "float32" and dtype ~= "float16" and dtype ~= "bfloat16" then
    check.fail("quantize", "a quantised weight cannot work in %s; see neap.dequantize", dtype)
  elseif #parts < 1 or #parts > MOST_PARTS then
    check.fail("quantize", "a weight has 1 to %d parts, not %d", MOST_PARTS, #parts)
  end
  local own, blocks, layouts, names, rows, width = {}, {}, {}, {}, 0, width_of(parts[1])
  for i, part in ipairs(parts) do
    if width_of(part) ~= width then
      check.fail("quantize", "its parts have widths %d and %d", width, width_of(part))
    elseif part.data.device ~= parts[1].data.device then
      check.fail("quantize", "its parts are on %s and %s", parts[1].data.device, part.data.device)
    end
    blocks[i], rows = core.pin(part.data:contiguous():detach()), rows + #part.data
    own[i] = { type = part.type, data = blocks[i], interleaved = part.interleaved }
    layouts[2 * i - 1], layouts[2 * i] = quantized.types[part.type].id, part.interleaved or 0
    if names[#names] ~= part.type then names[#names + 1] = part.type end
  end
  return seal {
    shape = { rows, width },
    dtype = dtype,
    device = blocks[1].device,
    type = table.concat(names, "+"),
    parts = own,
    blocks = blocks,
    layouts = layouts,
  }
end

---Rounds floats to blocks. The CPU does that for every device, so that all get the same bits.
---@param x Tensor [rows, width]
---@param type string
---@return neap.WeightPart
function quantized.round(x, type)
  return { type = type, data = ops.quantize(x:to "cpu", type_named(type).id):to(x.device) }
end

---@param blocks Tensor [rows, bytes]
---@param id integer
---@param head integer
---@param dtype string
---@return Tensor
local function expand(blocks, id, head, dtype)
  if head > 0 then blocks = blocks:view(-1, head / 2, 2, blocks:size(2)):transpose(2, 3) end
  return ops.dequantize(blocks, id, dtype):flatten(1, -2)
end

---The floats of one part.
---@param part neap.WeightPart
---@param dtype string
---@return Tensor [rows, width]
function quantized.expand(part, dtype)
  return expand(part.data, type_named(part.type).id, part.interleaved or 0, dtype)
end

---@param weight Quantized
---@param dtype string
---@return Tensor
local function expand_all(weight, dtype)
  local list = {}
  for i, blocks in ipairs(weight.blocks) do
    list[i] = expand(blocks, weight.layouts[2 * i - 1], weight.layouts[2 * i], dtype)
  end
  return list[2] and cat(list) or list[1]
end

---The matrix that it stands for, which is exact in float32.
---@param dtype string? its own by default
---@return Tensor
function Quantized:dequantize(dtype)
  if dtype ~= nil then check.argument("dequantize", "dtype", "string", dtype) end
  return core.keep(core.mark(), expand_all(self, dtype or self.dtype))
end

---@param dim integer
---@return integer
function Quantized:size(dim) return self.shape[check.position("size", "dimension", dim, 2)] end

---@return integer
function Quantized:numel() return self.shape[1] * self.shape[2] end

---The same blocks, on another device or with rows that expand to another dtype.
---@param target string
---@return Quantized
function Quantized:to(target)
  if not check.names_device(check.argument("to", "the target", "string", target)) then
    return target == self.dtype and self or quantized.new(self.parts, target)
  end
  local moved = {}
  for i, part in ipairs(self.parts) do
    moved[i] = { type = part.type, data = part.data:to(target), interleaved = part.interleaved }
  end
  return moved[1].data.device == self.device and self or quantized.new(moved, self.dtype)
end

---Its blocks, under names that say how to read them.
---@return table<string, Tensor>
function Quantized:state_dict()
  local state = {}
  for i, part in ipairs(self.parts) do
    local order = part.interleaved and "_interleaved_" .. part.interleaved or ""
    state[i .. "." .. part.type .. order] = part.data:detach()
  end
  return state
end

---x·weightᵀ + bias.
---@param x Tensor
---@param weight Quantized
---@param bias Tensor?
---@return Tensor
function quantized.linear(x, weight, bias)
  return ops.quantized_linear(x, bias, weight.blocks, weight.layouts)
end

---@param ids Tensor
---@param weight Quantized
---@return Tensor
function quantized.embedding(ids, weight)
  if weight.blocks[2] or weight.layouts[2] > 0 then
    refuse "lookup while it is stacked or interleaved"
  end
  return ops.dequantize(ops.embedding(ids, weight.blocks[1]), weight.layouts[1], weight.dtype)
end

---g·weight in float32, with a few of its rows expanded at a time.
---@param g Tensor [..., out]
---@param parts Tensor[]
---@param layouts integer[]
---@return Tensor [..., in]
function quantized.times_weight(g, parts, layouts)
  local sum, done = nil, 0
  local function add(blocks, id, head)
    local rows = expand(blocks, id, head, g.dtype)
    local product = ops.matmul(g:narrow(-1, done + 1, #blocks), rows, nil, 1, "float32")
    return sum and sum + product or product
  end
  for i, blocks in ipairs(parts) do
    local id, head = layouts[2 * i - 1], layouts[2 * i]
    local unit = head > 0 and head or 64
    local step = math.ceil(MOST_EXPANDED / blocks:size(2) / unit) * unit
    for first = 1, #blocks, step do
      local some, before = blocks:narrow(1, first, math.min(step, #blocks + 1 - first)), sum
      sum, done = core.keep(core.mark(), add(some, id, head)), done + #some
      if before then core.free(before) end
    end
  end
  return sum --[[@as Tensor]]
end

return quantized
