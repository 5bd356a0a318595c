-- Index arithmetic: a constant plus multiples of axes and of digits, which are quotients and
-- remainders of other indices. Nothing is negative, and every index knows its range.
local index = {}

index.ROW, index.COLUMN = 1, 2 -- the bits of `varies`

---An axis, or the digit `floor(of / divisor) % modulus`.
---@class Atom
---@field key string
---@field high integer its largest value
---@field varies integer
---@field axis string?
---@field of Index?
---@field divisor integer?
---@field modulus integer? none for a plain quotient

---@class Summand
---@field atom Atom
---@field factor integer

---@class Index
---@field constant integer which is also its least value
---@field terms Summand[] largest factor first
---@field high integer
---@field varies integer the axes that it depends on
---@field key string equal for equal indices

---@param a integer
---@param b integer
---@return integer
function index.gcd(a, b)
  while b ~= 0 do
    a, b = b, a % b
  end
  return a
end

---@param a Summand
---@param b Summand
---@return boolean
local function comes_first(a, b)
  return a.factor > b.factor or a.factor == b.factor and a.atom.key < b.atom.key
end

---@param constant integer
---@param terms Summand[] with distinct atoms
---@return Index
local function new(constant, terms)
  if #terms > 1 then table.sort(terms, comes_first) end
  local high, varies, key = constant, 0, ("%d"):format(constant)
  for _, term in ipairs(terms) do
    high, varies = high + term.factor * term.atom.high, bit.bor(varies, term.atom.varies)
    key = ("%s+%d%s"):format(key, term.factor, term.atom.key)
  end
  return { constant = constant, terms = terms, high = high, varies = varies, key = key }
end

---@param n integer
---@return Index
function index.constant(n) return new(n, {}) end

---@param name string
---@param size integer
---@param varies integer
---@return Index
function index.axis(name, size, varies)
  if size == 1 then return new(0, {}) end
  return new(
    0,
    { { factor = 1, atom = { key = name, axis = name, high = size - 1, varies = varies } } }
  )
end

---@param of Index
---@param divisor integer
---@param modulus integer?
---@return Index
local function digit(of, divisor, modulus)
  local high = math.floor(of.high / divisor)
  if modulus and high < modulus then modulus = nil end
  if divisor == 1 and not modulus then return of end
  local key = ("(%s/%d%%%d)"):format(of.key, divisor, modulus or 0)
  high = modulus and modulus - 1 or high
  local atom =
    { key = key, of = of, divisor = divisor, modulus = modulus, high = high, varies = of.varies }
  return new(0, { high > 0 and { factor = 1, atom = atom } or nil })
end

---@param a Index
---@param factor integer
---@return Index
function index.scale(a, factor)
  if factor == 1 then return a end
  local terms = {}
  for i, term in ipairs(factor == 0 and {} or a.terms) do
    terms[i] = { atom = term.atom, factor = term.factor * factor }
  end
  return new(a.constant * factor, terms)
end

---@param a Index
---@param by integer
---@return Index
function index.shift(a, by) return by == 0 and a or new(a.constant + by, { unpack(a.terms) }) end

---The places of two terms that are neighbouring digits of one index.
---@param terms Summand[]
---@return integer? upper
---@return integer? lower
local function neighbours(terms)
  for j, low in ipairs(terms) do
    local atom = low.atom
    for i, high in ipairs(atom.modulus and terms or {}) do
      if
        high.atom.divisor == atom.divisor * atom.modulus
        and high.factor == low.factor * atom.modulus
        and high.atom.of.key == atom.of.key
      then
        return i, j
      end
    end
  end
end

---@param a Index
---@param b Index
---@return Index
function index.add(a, b)
  if #b.terms == 0 then return index.shift(a, b.constant) end
  if #a.terms == 0 then return index.shift(b, a.constant) end
  local terms = { unpack(a.terms) }
  for _, term in ipairs(b.terms) do
    local at = 1
    while terms[at] and terms[at].atom.key ~= term.atom.key do
      at = at + 1
    end
    terms[at] = terms[at] and { atom = term.atom, factor = terms[at].factor + term.factor } or term
  end
  local i, j = neighbours(terms)
  if not i or not j then return new(a.constant + b.constant, terms) end
  local upper, lower = terms[i].atom, terms[j]
  table.remove(terms, math.max(i, j))
  table.remove(terms, math.min(i, j))
  local modulus = upper.modulus and upper.modulus * lower.atom.modulus
  local joined = digit(lower.atom.of, lower.atom.divisor, modulus)
  return index.add(new(a.constant + b.constant, terms), index.scale(joined, lower.factor))
end

---`a` as `by * whole + rest`.
---@param a Index
---@param by integer
---@return Index whole
---@return Index rest
local function split(a, by)
  local whole, rest = {}, {}
  for _, term in ipairs(a.terms) do
    if term.factor % by == 0 then
      whole[#whole + 1] = { atom = term.atom, factor = term.factor / by }
    else
      rest[#rest + 1] = term
    end
  end
  return new(math.floor(a.constant / by), whole), new(a.constant % by, rest)
end

---A divisor of `n` that splits `a` with no carry from the rest into the whole part.
---@param a Index
---@param n integer
---@return integer by 1 if there is none
---@return Index whole
---@return Index rest
local function clean_split(a, n)
  for _, term in ipairs(a.terms) do
    local by = index.gcd(n, term.factor)
    local whole, rest = split(a, by)
    if by > 1 and rest.high < by then return by, whole, rest end
  end
  return 1, a, a
end

---@param a Index
---@return Atom? digit that is all of `a`
local function lone_digit(a)
  local term = a.terms[1]
  return #a.terms == 1 and a.constant == 0 and term.factor == 1 and term.atom.of and term.atom
    or nil
end

---@param a Index
---@param divisor integer
---@return Index
function index.div(a, divisor)
  if divisor == 1 then return a end
  local whole, rest = split(a, divisor)
  if rest.high < divisor then return whole end
  local by, upper = clean_split(rest, divisor)
  if by > 1 then return index.add(whole, index.div(upper, divisor / by)) end
  local atom = lone_digit(rest)
  if atom and (atom.modulus or 0) % divisor == 0 then
    local modulus = atom.modulus and atom.modulus / divisor
    return index.add(whole, digit(atom.of, atom.divisor * divisor, modulus))
  end
  return index.add(whole, digit(rest, divisor))
end

---@param a Index
---@param modulus integer
---@return Index
function index.mod(a, modulus)
  if a.high < modulus then return a end
  local _, rest = split(a, modulus)
  if rest.high < modulus then return rest end
  local by, upper, lower = clean_split(rest, modulus)
  if by > 1 then return index.add(index.scale(index.mod(upper, modulus / by), by), lower) end
  local atom = lone_digit(rest)
  if atom and (atom.modulus or 0) % modulus == 0 then
    return digit(atom.of, atom.divisor, modulus)
  end
  return digit(rest, 1, modulus)
end

---Where the element that is number `flat` along a walk lies.
---@param walk Walk
---@param offset integer
---@param flat Index
---@return Index
function index.along(walk, offset, flat)
  local sum, below = nil, 1
  for d = #walk, 1, -1 do
    if walk[d].stride ~= 0 then
      local place = index.div(flat, below)
      local term = index.scale(d == 1 and place or index.mod(place, walk[d].size), walk[d].stride)
      sum = sum and index.add(sum, term) or term
    end
    below = below * walk[d].size
  end
  return sum and index.shift(sum, offset) or index.constant(offset)
end

---@param a Index
---@param axes table<string, Index> what to put for some of the axes
---@return Index
function index.substitute(a, axes)
  local sum = index.constant(a.constant)
  for _, term in ipairs(a.terms) do
    local atom = term.atom
    local value = axes[atom.axis]
    if atom.of then
      value = index.div(index.substitute(atom.of, axes), atom.divisor)
      value = atom.modulus and index.mod(value, atom.modulus) or value
    end
    sum = index.add(sum, index.scale(value or new(0, { { atom = atom, factor = 1 } }), term.factor))
  end
  return sum
end

---How far one step along an axis moves it, unless that differs from step to step.
---@param a Index
---@param axis string
---@return integer?
function index.stride(a, axis)
  local stride = 0
  for _, term in ipairs(a.terms) do
    if term.atom.axis == axis then stride = term.factor end
    if term.atom.of and index.stride(term.atom.of, axis) ~= 0 then return end
  end
  return stride
end

---The longest runs along an axis, starting at multiples of their length, in which its steps are even.
---@param a Index
---@param axis string
---@return integer length 0 for any
function index.even_run(a, axis)
  local length = 0
  for _, term in ipairs(a.terms) do
    local atom = term.atom
    local stride = atom.of and index.stride(atom.of, axis)
    if atom.of and stride ~= 0 then
      local period = atom.divisor > 1 and atom.divisor or assert(atom.modulus)
      period = index.gcd(period, index.alignment(atom.of, axis))
      length = index.gcd(length, stride and period % stride == 0 and period / stride or 1)
    end
  end
  return length
end

---How far a step along an axis moves it within one of its even runs.
---@param a Index
---@param axis string
---@return integer
function index.stride_in_run(a, axis)
  local stride = 0
  for _, term in ipairs(a.terms) do
    local atom = term.atom
    local by = atom.axis == axis and 1 or atom.divisor == 1 and index.stride(atom.of, axis) or 0
    stride = stride + by * term.factor
  end
  return stride
end

---The largest number that surely divides it, leaving out an axis.
---@param a Index
---@param axis string?
---@return integer 0 for any
function index.alignment(a, axis)
  local common = a.constant
  for _, term in ipairs(a.terms) do
    if not axis or term.atom.axis ~= axis then common = index.gcd(common, term.factor) end
  end
  return common
end

return index
