-- What a recording knows of the Lua values that it read: where each came from, what was computed from
-- them, and which of those must stay as they were.
local symbols = {}

---The value of `fn(unpack(operands))`, which each call can find again without the traced function.
---A twin holds one in place of a number that it read, and of what it computes from that.
---@class Symbol
---@field fn function?
---@field operands table symbols or constants, and their count `n`
---@field value any in the call that is being recorded
---@field is_formula boolean? it reads nothing but its operands
---@field varies boolean? it has been seen to change, or comes from one that has
---@field is_pinned boolean? the recording holds only for this value
---@field is_used boolean? the recording needs its value
---@field test (fun(value: any, wanted: any): boolean)? the recording holds only if this does
---@field wanted any
---@field past Past? of the place that it reads
---@field subject table? see `State:depend`
---@field at integer? its place among the values that the guards find
local Symbol = {}

---@param value any
---@return boolean
local function is_symbol(value) return getmetatable(value) == Symbol end
symbols.is_symbol = is_symbol

---@param value any
---@return any what it stands for, on which the recording must not depend
function symbols.peek(value)
  if is_symbol(value) then return value.value end
  return value
end

---@param ... any
---@return any ...
function symbols.peek_all(...)
  if select("#", ...) > 0 then
    return symbols.peek((select(1, ...))), symbols.peek_all(select(2, ...))
  end
end

---@param value any
---@return any what it stands for, for which alone the recording now holds
function symbols.pin(value)
  if not is_symbol(value) then return value end
  value.is_pinned = true
  return value.value
end

---@param value any
---@return boolean
function symbols.varies(value) return is_symbol(value) and value.varies == true end

---Like `rawequal`, but NaN is itself and -0 is not 0.
---@param a any
---@param b any
---@return boolean
function symbols.are_same(a, b)
  if type(a) ~= "number" or type(b) ~= "number" then return rawequal(a, b) end
  return a == b and (a ~= 0 or 1 / a == 1 / b) or a ~= a and b ~= b
end

---@class Graph
---@field [integer] Symbol each after its operands
---@field known table a tree of the symbols, by function and then by each operand
local Graph = {}
Graph.__index = Graph

local LARGE = 50000 -- symbols, past which a formula is kept only if it varies

---@return Graph
function symbols.graph() return setmetatable({ known = {} }, Graph) end

---@param value any
---@param fn function?
---@param ... any
---@return Symbol
function Graph:add(value, fn, ...)
  local symbol = { fn = fn, operands = { n = select("#", ...), ... }, value = value }
  self[#self + 1] = setmetatable(symbol, Symbol)
  return symbol
end

---Equal formulas share a symbol.
---@param fn function of numbers and strings, with no effects, which cannot fail on other values of the same types
---@param ... any
---@return Symbol|any
function Graph:apply(fn, ...)
  local operands, count, varies = { ... }, select("#", ...), false
  for i = 1, count do
    varies = varies or symbols.varies(operands[i])
  end
  if #self > LARGE and not varies then
    for i = 1, count do
      operands[i] = symbols.pin(operands[i])
    end
    return fn(unpack(operands, 1, count))
  end
  self.known[fn] = self.known[fn] or {}
  local branch = self.known[fn]
  for i = 1, count do
    local operand = operands[i]
    local key = (operand == nil or operand == 0 or operand ~= operand) and tostring(operand)
      or operand
    if type(operand) == "string" then key = '"' .. operand end
    branch[key] = branch[key] or {}
    branch, operands[i] = branch[key], symbols.peek(operand)
  end
  branch[Symbol] = branch[Symbol] or self:add(fn(unpack(operands, 1, count)), fn, ...)
  branch[Symbol].varies, branch[Symbol].is_formula = varies, true
  return branch[Symbol]
end

---`fn(...)`, with the recording made to depend on that answer and on nothing more.
---@param fn function see `apply`
---@param ... any
---@return any
function Graph:decide(fn, ...) return symbols.pin(self:apply(fn, ...)) end

---Marks what the pinned and used symbols need. Where nothing varies, it is cheaper to pin a
---formula's operands than to compute it.
function Graph:settle()
  for i = #self, 1, -1 do
    local symbol = self[i]
    local hands_down = symbol.is_pinned and symbol.is_formula and not symbol.varies
    if hands_down then symbol.is_pinned = nil end
    local is_needed = symbol.is_pinned or symbol.is_used or symbol.test
    for k = 1, symbol.operands.n do
      local operand = symbol.operands[k]
      if is_symbol(operand) then
        operand.is_pinned = operand.is_pinned or hands_down
        operand.is_used = operand.is_used or is_needed and true
      end
    end
  end
end

return symbols
