-- Arithmetic on views that adds primitive steps to a list, for passes that write a step as others.
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---A view with operators. Results broadcast, and have the formula's compute type.
---@class Term: View
---@field formula Expansion
---@operator add(Term|number): Term
---@operator sub(Term|number): Term
---@operator mul(Term|number): Term
---@operator div(Term|number): Term
---@operator pow(Term|number): Term
local Term = {}

for event, op in pairs { __add = "add", __sub = "sub", __mul = "mul", __div = "div", __pow = "pow" } do
  Term[event] = function(a, b) return (type(a) == "table" and a or b).formula:op(op, a, b) end
end

---@class Expansion
---@field steps Step[]
---@field origin Step the one that it stands for
---@field compute string
local Expansion = {}
Expansion.__index = Expansion

---@param steps Step[] gets the new ones
---@param origin Step
---@param compute string? the origin's, by default
---@return Expansion
local function new(steps, origin, compute)
  return setmetatable(
    { steps = steps, origin = origin, compute = compute or origin.compute },
    Expansion
  )
end

---The same, computing in another type.
---@param compute string
---@return Expansion
function Expansion:as(compute) return new(self.steps, self.origin, compute) end

---@param v View
---@return Term
function Expansion:operand(v)
  local operand = setmetatable(view.copy(v), Term) --[[@as Term]]
  operand.formula = self
  return operand
end

---@param s Step
---@return Term output
function Expansion:add(s)
  s.origin, s.lines = self.origin.origin or self.origin, self.origin.lines
  table.insert(self.steps, s)
  return self:operand(s.outputs[1])
end

---A step that is not elementwise.
---@param op string
---@param kernel string
---@param out View
---@param x View?
---@param attrs number[]
---@return Term
function Expansion:primitive(op, kernel, out, x, attrs)
  local s = step.elementwise(op, self.compute, out, x)
  s.kernel, s.attrs = kernel, attrs
  return self:add(s)
end

---@param kind string
---@param shape integer[]
---@return View
function Expansion:new(kind, shape) return view.new(self.origin.device, kind, shape) end

---An elementwise op into `out`.
---@param out View
---@param op string
---@param ... View|number
---@return Term
function Expansion:into(out, op, ...) return self:add(step.elementwise(op, self.compute, out, ...)) end

---@param out View
---@param x View|number
---@return Term
function Expansion:set(out, x) return self:into(out, "copy", x) end

---@param op string
---@param ... View|number
---@return Term
function Expansion:op(op, ...)
  local shape = {}
  for _, operand in ipairs { ... } do
    local other = type(operand) == "table" and operand.shape or {}
    local long, short = #other > #shape and other or shape, #other > #shape and shape or other
    shape = { unpack(long) }
    for d, size in ipairs(short) do
      if size ~= 1 then shape[#long - #short + d] = size end
    end
  end
  return self:into(self:new(self.compute, shape), op, ...)
end

---@param x View
---@param kind string
---@return Term
function Expansion:cast(x, kind) return self:set(self:new(kind, x.shape), x) end

---Reduces some dimensions to size 1.
---@param op string sum, mean or max
---@param x View
---@param first integer? the last one, by default
---@param last integer?
---@return Term
function Expansion:reduce(op, x, first, last)
  local shape, attrs = { unpack(x.shape) }, { 1, 0 }
  for d = first or #shape, last or #shape do
    shape[d], attrs[#attrs + 1] = 1, d
  end
  return self:primitive(op, "reduce", self:new(self.compute, shape), x, attrs)
end

---The sum of all of `x`, with no dimensions.
---@param x View
---@return Term
function Expansion:total(x) return self:operand(view.of(self:reduce("sum", x, 1).buffer, {})) end

---0, 1, 2 and so on, in this shape.
---@param shape integer[]
---@return Term
function Expansion:ramp(shape)
  return self:as("int64"):primitive("ramp", "ramp", self:new("int64", shape), nil, { 0, 1 })
end

---Checks ids as the origin would, and counts them from 0.
---@param ids View
---@param limit integer
---@return Term
function Expansion:ids(ids, limit)
  return self:as("int64"):primitive("ids", "ids", self:new("int64", ids.shape), ids, { limit })
end

---Whether each place along a dimension is the one that `ids` names.
---@param ids View of size 1 in that dimension
---@param dim integer
---@param size integer
---@return Term
function Expansion:one_hot(ids, dim, size)
  local line, shape = {}, { unpack(ids.shape) }
  for d = 1, #shape do
    line[d] = d == dim and size or 1
  end
  shape[dim] = size
  local checked = self:ids(ids, size)
  return self:operand(
    self:as("int64"):into(self:new("bool", shape), "eq", self:ramp(line), checked)
  )
end

return new
