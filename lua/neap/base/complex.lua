-- Complex numbers in Lua are LuaJIT's own, as `2i` makes. It has no arithmetic for them, so this
-- adds it, unless the host has.
local core = require "neap.core"
local ffi = require "ffi"

---@class Complex
---@field re number
---@field im number

local complex = {}

---@type fun(re: number, im: number): Complex
complex.new = ffi.typeof "complex double" --[[@as any]]

local new = complex.new

---@param value any
---@return boolean
function complex.is(value)
  return type(value) == "cdata" and ffi.istype(new --[[@as any]], value)
end

---@param value any
---@return number? re nil for anything but a real or complex number
---@return number im
function complex.parts(value)
  if complex.is(value) then return value.re, value.im end
  return type(value) == "number" and value or nil, 0
end

---@param name string of the op for tensors
---@param formula fun(a: number, b: number, c: number, d: number): number, number for a + bi and c + di
---@return fun(first: any, second: any): Complex|Tensor
local function operator(name, formula)
  return function(first, second)
    local a, b = complex.parts(first)
    local c, d = complex.parts(second)
    if a and c then return new(formula(a, b, c, d)) end
    return core.ops[name](first, second)
  end
end

---Smith's method, in which nothing is squared.
---@type fun(a: number, b: number, c: number, d: number): number, number
local function divide(a, b, c, d)
  if d == 0 then return a / c, b / c end
  local p, q = 1, d / c
  if math.abs(c) < math.abs(d) then
    p, q = c / d, 1
  end
  return (a * p + b * q) / (c * p + d * q), (b * p - a * q) / (c * p + d * q)
end

---@type fun(a: number, b: number, c: number, d: number): number, number
local function multiply(a, b, c, d) return a * c - b * d, a * d + b * c end

---@type fun(a: number, b: number, c: number, d: number): number, number
local function power(a, b, c, d)
  if d == 0 and c == 0 then return 1, 0 end
  if d == 0 and c % 1 == 0 and c > 0 and c <= 64 then
    return multiply(a, b, power(a, b, c - 1, 0))
  end
  local unit = math.max(math.abs(a), math.abs(b))
  if unit == 0 and c > 0 then return 0, 0 end
  local log, angle =
    math.log(unit) + math.log((a / unit) ^ 2 + (b / unit) ^ 2) / 2, math.atan2(b, a)
  local size, turn = math.exp(c * log - d * angle), d * log + c * angle
  return size * math.cos(turn), size * math.sin(turn)
end

pcall(ffi.metatype, new, {
  __add = operator("add", function(a, b, c, d) return a + c, b + d end),
  __sub = operator("sub", function(a, b, c, d) return a - c, b - d end),
  __mul = operator("mul", multiply),
  __div = operator("div", divide),
  __pow = operator("pow", power),
  __unm = function(z) return new(-z.re, -z.im) end,
  __eq = function(first, second)
    local a, b = complex.parts(first)
    local c, d = complex.parts(second)
    return a == c and b == d
  end,
})

return complex
