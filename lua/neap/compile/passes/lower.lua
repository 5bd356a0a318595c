-- Turns primitive steps into nodes: each says what one element is, in the kernel IR, along a flat
-- axis. A step with no lowering becomes an opaque node.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---A view, in the order in which a node goes through it.
---@class Access
---@field view View
---@field walk Walk
---@field count integer
---@field is_direct boolean false if the node does not simply take one element after another
---@field sources Link[]? of a read: the writes that it may see, the latest first
---@field overwriters Node[]? of a read

---@class Node
---@field step Step
---@field is_opaque boolean?
---@field reads Access[] each direct one gives `make` an operand
---@field writes Access[] only an opaque node has several
---@field count integer of the elements that it makes or reduces
---@field make (fun(k: Kernel, flat: Index, ...: Value): Value, Value?)? an element, and its store's id
---@field work number? what an element costs to make again, in bytes moved; none if it must not be
---@field reduce string? the op that joins each run of `width` elements
---@field finish (fun(k: Kernel, reduced: Value): Value)?
---@field fold string? the op that joins the rows, of `width` elements, in each band
---@field width integer?
---@field span integer? see Kernel
---@field bands integer?
---@field stride integer? that the store's id moves it by
---@field checks string? the op that its errors name
---@field waits boolean? it reads only to come after the writer
---@field is_whole boolean? it is all of its step
---@field is_repeated boolean? a later kernel makes it again
---@field is_stored boolean? something reads it from memory

local CHEAP, COSTLY, RANDOM = 0.05, 1, 4
local SHORTEST_ROW = 8
local UNROLLED = 8 -- the most terms of a sum that is written out

local IS_CHEAP = kernel.IS_CHEAP
local COPIES = { clone = "copy", cast = "copy", full = "copy" }
local DIVIDES = { floor_divide = true, remainder = true, fmod = true }
local JOINS = { sum = "add", mean = "add", max = "maximum", min = "minimum" }
local SUMS_POWERS = { softmax = true, cross_entropy = true } -- so NaN spreads without their maximum

---@class Lowering
---@field nodes Node[]
---@field orders table<string, integer[]> by the shape of the rows, since the last opaque node
---@field target Target
local Lowering = {}
Lowering.__index = Lowering

---@param v View
---@param shape integer[] to broadcast it to
---@param order integer[]?
---@return Access
local function access(v, shape, order)
  local _, count = view.row_major(shape)
  local walk = view.walk(shape, view.broadcast(v, shape), order)
  return { view = v, walk = walk, count = count, is_direct = true }
end

---@param v View
---@return Access
local function any_of(v) return { view = v, walk = {}, count = view.count(v), is_direct = false } end

---@param v View
---@param shape integer[]
---@return boolean
local function fills(v, shape)
  for d, size in ipairs(shape) do
    if size > 1 and (v.shape[d] ~= size or v.stride[d] == 0) then return false end
  end
  return #v.shape == #shape
end

---The first input that fills `out`'s dimensions, or else `out`.
---@param inputs (View|false)[]
---@param out View
---@return View
local function leading_operand(inputs, out)
  for _, v in ipairs(inputs) do
    if v and fills(v, out.shape) then return v end
  end
  return out
end

---The order in which to go through `out`'s dimensions: that in which its inputs lie. The order of whole
---rows matters little to memory, so neighbouring nodes keep to one, and can then share a kernel.
---@param inputs (View|false)[]
---@param out View
---@return integer[]
function Lowering:order(inputs, out)
  local v, last = leading_operand(inputs, out), #out.shape
  local has_rows = last > 2 and v.stride[last] == 1 and v.shape[last] >= SHORTEST_ROW
  if not (has_rows or last > 2 and v.shape[last] == 1) then return view.order(v.stride) end
  local rows = table.concat(out.shape, " ", 1, last - 1)
  local order = self.orders[rows] or view.order(v.stride)
  self.orders[rows] = (has_rows or self.orders[rows]) and order or nil
  return order
end

---@param node table a Node without its step
---@param s Step
---@return true
function Lowering:add(node, s)
  node.step, node.count = s, node.count or node.writes[1].count
  table.insert(self.nodes, node)
  return true
end

---A node that makes each element of its step's output from the same one of each of `inputs`.
---@param s Step
---@param inputs View[]
---@param order integer[]?
---@param node table
---@return true
function Lowering:map(s, inputs, order, node)
  local out = s.outputs[1]
  node.reads, node.writes, node.is_whole = {}, { access(out, out.shape, order) }, not s.origin
  for i, v in ipairs(inputs) do
    node.reads[i] = access(v, out.shape, order)
  end
  return self:add(node, s)
end

---By kernel. Each returns true if it could add nodes for the step.
---@type table<string, fun(lowering: Lowering, s: Step): boolean?>
local LOWER = {}

local BITS = { bfloat16 = 8, float16 = 11 }

---How much of a step's result matters, if it is rounded to half precision or its library op's input was.
---@param s Step
---@return integer?
local function bits_wanted(s)
  local first = s.origin and s.origin.inputs[1]
  return BITS[s.outputs[1].dtype] or first and BITS[first.dtype] and 20 or nil
end

function LOWER.elementwise(lowering, s)
  local op, inputs, compute = COPIES[s.op] or s.op, {}, s.compute
  local may_be_zero = (s.inputs[2] or s.numbers[2] == 0) and not s.has_safe_divisor
  if DIVIDES[op] and compute == "int64" and may_be_zero then return end
  local is_mixed_test = compute == "float64" and op ~= "copy" and s.outputs[1].dtype == "bool"
  for _, v in ipairs(s.inputs) do
    inputs[#inputs + 1] = v or nil
    is_mixed_test = is_mixed_test and not (v and v.dtype == "float64")
  end
  if is_mixed_test then compute = dtype.widest(s.device) end
  local bits = not IS_CHEAP[op] and compute == "float32" and bits_wanted(s) or nil
  local function make(k, _, ...)
    local operands, taken = {}, 0
    for i, v in ipairs(s.inputs) do
      taken = taken + (v and 1 or 0)
      operands[i] = v and (select(taken, ...)) or k:constant(s.numbers[i], compute)
    end
    return k:approximate(bits, op, compute, unpack(operands))
  end
  local is_cheap = IS_CHEAP[op] or (op == "div" or op == "pow") and not s.inputs[2]
  local work = (not is_cheap or compute == "float64") and COSTLY
    or compute == "int64" and 4 * CHEAP
    or CHEAP
  return lowering:map(
    s,
    inputs,
    lowering:order(s.inputs, s.outputs[1]),
    { make = make, work = work }
  )
end

function LOWER.ramp(lowering, s)
  local first, by = s.attrs[1], s.attrs[2]
  if
    first % 1 ~= 0
    or by % 1 ~= 0
    or math.abs(first) + math.abs(by) * view.count(s.outputs[1]) > 2 ^ 53
  then
    return
  end
  local function make(k, flat)
    local steps = k:apply("mul", "int64", k:index(flat), k:constant(by, "int64"))
    return first == 0 and steps or k:apply("add", "int64", steps, k:constant(first, "int64"))
  end
  return lowering:map(s, {}, nil, { make = make, work = 0 })
end

function LOWER.ids(lowering, s)
  local op = s.origin.op:gsub("_backward$", "")
  local function make(k, _, id) return k:id(id, s.attrs[1], op) end
  return lowering:map(
    s,
    s.inputs,
    lowering:order(s.inputs, s.outputs[1]),
    { make = make, checks = op }
  )
end

function LOWER.is_sound(lowering, s)
  if not lowering.target.has_error_flag then
    return lowering:map(
      s,
      {},
      nil,
      { make = function(k) return k:constant(1, "float32") end, work = 0 }
    )
  end
  local node = { make = function(k) return k:no_error() end, waits = true }
  lowering:map(s, {}, nil, node)
  node.reads[1] = any_of(s.inputs[1])
  return true
end

function LOWER.dropout(lowering, s)
  local key, draw, p, type = s.inputs[2], s.attrs[1], s.attrs[2], s.compute
  if key.offset ~= 0 or s.inputs[3] then return end
  local function make(k, flat, x)
    local is_kept = k:random(key.buffer, draw, flat, math.floor(math.min(p * 2 ^ 32, 2 ^ 32 - 1)))
    local gain = k:constant(p < 1 and 1 / (1 - p) or 0, type)
    return k:apply("mul", type, x, k:apply("where", type, is_kept, gain, k:constant(0, type)))
  end
  local node = { make = make, work = RANDOM }
  lowering:map(s, { s.inputs[1] }, nil, node)
  node.reads[2] = any_of(key)
  return true
end

---The ids of a gather or a scatter, as a view with the shape of what they pick.
---@param s Step
---@param picked View
---@return View
local function ids_along(s, picked)
  local ids = view.copy(s.inputs[1] --[[@as View]])
  if #ids.shape == #picked.shape then return ids end
  ids.shape, ids.stride = picked.shape, {}
  for d = 1, #picked.shape do
    ids.stride[d] = d == s.attrs[1] and s.inputs[1].stride[1] or 0
  end
  return ids
end

---@param s Step
---@param ids View with the output's shape
---@param x View
---@param stride integer[] of `x` along the output's dimensions, with 0 where the ids choose
---@param dim integer of `x`, that the ids choose along
---@return true
function Lowering:pick(s, ids, x, stride, dim)
  local walk = view.walk(s.outputs[1].shape, stride)
  local function make(k, flat, id)
    local at = index.along(walk, x.offset, flat)
    return k:load(x.buffer, x.dtype, at, k:id(id, x.shape[dim], s.op), x.stride[dim])
  end
  local node = { make = make, checks = s.op }
  self:map(s, { ids }, nil, node)
  node.reads[2] = any_of(x)
  return true
end

function LOWER.gather(lowering, s)
  local x, dim = s.inputs[2], s.attrs[1]
  local stride = { unpack(x.stride) }
  stride[dim] = 0
  return lowering.target.has_error_flag
    and lowering:pick(s, ids_along(s, s.outputs[1]), x, stride, dim)
end

function LOWER.embedding(lowering, s)
  local ids, weight, stride = view.copy(s.inputs[1] --[[@as View]]), s.inputs[2], {}
  ids.shape, ids.stride = s.outputs[1].shape, { unpack(ids.stride) }
  ids.stride[#ids.shape] = 0
  for d = 1, #ids.shape do
    stride[d] = d == #ids.shape and weight.stride[2] or 0
  end
  return lowering.target.has_error_flag and lowering:pick(s, ids, weight, stride, 1)
end

function LOWER.scatter(lowering, s)
  local source, x, dim = s.inputs[2], s.inputs[3], s.attrs[1]
  if s.op ~= "scatter_" or source.shape[dim] ~= 1 or not lowering.target.has_error_flag then
    return
  end
  local order, write = lowering:order({ source }, source), any_of(x)
  write.walk, write.count = view.walk(source.shape, x.stride, order), view.count(source)
  return lowering:add({
    reads = {
      access(source, source.shape, order),
      access(ids_along(s, source), source.shape, order),
      any_of(x),
    },
    writes = { write },
    make = function(k, _, value, id) return value, k:id(id, x.shape[dim], s.op) end,
    stride = x.stride[dim],
    checks = s.op,
    is_whole = true,
  }, s)
end

---A reduction that is under way.
---@class Reducing
---@field step Step
---@field op string
---@field out View with every dimension of the input
---@field finish fun(k: Kernel, reduced: Value): Value

---@param _ Kernel
---@param value Value
---@return Value
local function unchanged(_, value) return value end

---Some of the elements of an access that goes along one line.
---@param read Access
---@param first integer
---@param count integer
---@return Access
local function stretch_of(read, first, count)
  local line = view.copy(read.view)
  line.shape, line.stride = { read.count }, { read.walk[1].stride }
  return access(view.narrow(line, 1, first, count), { count })
end

---Reduces each run of `width` elements. Long runs that are too few to fill the device take two nodes.
---@param r Reducing
---@param read Access
---@param width integer
---@param write Access
---@param finish fun(k: Kernel, reduced: Value): Value
function Lowering:reduce_rows(r, read, width, write, finish)
  local s, part = r.step, self.target:part_of_row(write.count, width)
  local whole, rest = math.floor(read.count / part), read.count % part
  if part < width and (rest == 0 or #read.walk == 1) then
    local parts = view.new(s.device, s.compute, { math.ceil(read.count / part) })
    local first = rest == 0 and read or stretch_of(read, 0, whole * part)
    self:reduce_rows(r, first, part, access(view.narrow(parts, 1, 0, whole), { whole }), unchanged)
    if rest > 0 then
      local last = access(view.narrow(parts, 1, whole, 1), { 1 })
      self:reduce_rows(r, stretch_of(read, whole * part, rest), rest, last, unchanged)
    end
    return self:reduce_rows(r, access(parts, parts.shape), math.ceil(width / part), write, finish)
  end
  local node = { reads = { read }, writes = { write }, count = read.count, width = width }
  node.reduce, node.finish, node.is_whole =
    r.op, finish, not s.origin and read.view == s.inputs[1] and write.view == r.out
  node.make = function(k, _, x) return k:cast(x, s.compute) end
  self:add(node, s)
end

---Reduces dimensions that are followed by others: a fold of each band of rows, then the bands' sum.
---@param r Reducing
---@param read Access
---@param span integer
---@param width integer
---@param order integer[]
---@param dim integer one that is reduced
function Lowering:reduce_columns(r, read, span, width, order, dim)
  local s, segments = r.step, read.count / span / width
  local bands = self.target:bands(segments, span, width)
  local parts = view.new(s.device, s.compute, { segments, bands, width })
  local node = { reads = { read }, writes = { any_of(parts) }, count = read.count, fold = r.op }
  node.width, node.span, node.bands = width, span, bands
  node.make = function(k, _, x) return k:cast(x, s.compute) end
  self:add(node, s)
  if bands <= UNROLLED or not self.target.dialect then
    local rest = view.copy(parts)
    rest.shape = { unpack(r.out.shape) }
    rest.shape[dim] = bands
    rest.stride = view.in_order(rest.shape, order)
    return self:reduce(r, rest)
  end
  local across = access(view.copy(parts), parts.shape, { 1, 3, 2 })
  self:reduce_rows(r, across, bands, access(r.out, r.out.shape, order), r.finish)
end

---A short sum, written out.
---@param r Reducing
---@param x View
---@param order integer[]
function Lowering:unroll(r, x, order)
  local terms, s = { x }, r.step
  for d, size in ipairs(x.shape) do
    local longer = {}
    for i = 0, size ~= r.out.shape[d] and size * #terms - 1 or -1 do
      longer[i + 1] = view.narrow(terms[math.floor(i / size) + 1], d, i % size, 1)
    end
    terms = longer[1] and longer or terms
  end
  local node = { reads = {}, writes = { access(r.out, r.out.shape, order) }, work = CHEAP * #terms }
  for i, term in ipairs(terms) do
    node.reads[i] = access(term, term.shape, order)
  end
  function node.make(k, _, sum, ...)
    for _, term in ipairs { ... } do
      sum = k:apply(r.op, s.compute, sum, term)
    end
    return r.finish(k, k:cast(sum, s.compute))
  end
  self:add(node, s)
end

---@param r Reducing
---@param x View
function Lowering:reduce(r, x)
  local order, runs = self:order({ x }, x), {} -- of dimensions that are all kept or all reduced
  for _, d in ipairs(order) do
    local is_reduced, last = x.shape[d] ~= r.out.shape[d], runs[#runs]
    if x.shape[d] > 1 and (not last or last.is_reduced ~= is_reduced) then
      last = { is_reduced = is_reduced, size = 1 }
      runs[#runs + 1] = last
    end
    if x.shape[d] > 1 then
      last[#last + 1], last.size = d, last.size * x.shape[d]
    end
  end
  local last, terms = runs[#runs], view.count(x) / view.count(r.out)
  if terms == 1 or not last.is_reduced and terms <= UNROLLED then
    return self:unroll(r, x, order)
  end
  if last.is_reduced and last.size == terms then
    local write = access(r.out, r.out.shape, order)
    return self:reduce_rows(r, access(x, x.shape, order), terms, write, r.finish)
  end
  local inner = last.is_reduced and last or runs[#runs - 1]
  if inner.size == terms then
    return self:reduce_columns(r, access(x, x.shape, order), terms, last.size, order, inner[1])
  end
  local shape = { unpack(x.shape) }
  for _, d in ipairs(inner) do
    shape[d] = 1
  end
  local partly = view.new(r.step.device, r.step.compute, shape)
  partly.stride = view.in_order(shape, order)
  self:reduce({
    step = setmetatable({ origin = r.step.origin or r.step }, { __index = r.step }),
    op = r.op,
    out = partly,
    finish = unchanged,
  }, x)
  return self:reduce(r, view.copy(partly))
end

function LOWER.reduce(lowering, s)
  local x, out, op = s.inputs[1], view.copy(s.outputs[1]), JOINS[s.op]
  if s.op == "prod" and not lowering.target.has_own_kernels then op = "mul" end
  if s.op == "max" and lowering.target.dialect == "glsl" and s.origin then
    op = SUMS_POWERS[s.origin.kernel] and "fmax" or op
  end
  if not op or not view.is_contiguous(out) then return end
  out.shape = { unpack(x.shape) }
  for i = 3, #s.attrs do
    out.shape[s.attrs[i]] = 1
  end
  out.stride = view.row_major(out.shape)
  local terms = view.count(x) / view.count(out)
  local function mean(k, sum) return k:apply("div", s.compute, sum, k:constant(terms, s.compute)) end
  lowering:reduce(
    { step = s, op = op, out = out, finish = s.op == "mean" and mean or unchanged },
    x
  )
  return true
end

---Whether it writes elements that it reads in another order, which only its own kernel can be trusted with.
---@param s Step
---@return boolean
local function crosses_itself(s)
  local out = s.outputs[1]
  for _, v in ipairs(out and s.inputs or {}) do
    if v and v.buffer == out.buffer and not view.are_same(v, out) and view.overlap(v, out) then
      return true
    end
  end
  return false
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Node[]
return function(steps, target_of)
  local self = setmetatable({ nodes = {}, orders = {} }, Lowering)
  for _, s in ipairs(steps) do
    local target = LOWER[s.kernel] and not s.is_a_check and not crosses_itself(s) and target_of(s)
    self.target = target or self.target
    if not (target and LOWER[s.kernel](self, s)) then
      local node = { step = s, is_opaque = true, reads = {}, writes = {}, count = 0 }
      step.each_view(s, function(v, reads, writes)
        if reads then table.insert(node.reads, any_of(v)) end
        if writes then table.insert(node.writes, any_of(v)) end
      end)
      self.nodes[#self.nodes + 1], self.orders = node, {}
    end
  end
  return self.nodes
end
