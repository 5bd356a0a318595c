-- A random program while it is being written. Each line is run as it is added, so the next can be
-- chosen to fit the tensors that exist.
local dtypes = require "spec.support.dtypes"
local neap = require "neap"

local Draft = {}
Draft.__index = Draft

local LARGEST = 40 -- a value past this would hide its neighbours' errors

-- A variable has a `name`, a `tensor`, and the `memory` that it shares with its views. That knows
-- whether it `is_input` or `is_leaf`, and whether it `is_rough`: rounded in ways that can differ,
-- so that nothing may branch on it. A variable `is_used` once a line has read it.

function Draft.new(seed, profile)
  local self = setmetatable({ profile = profile, variables = {}, lines = {}, inputs = {} }, Draft)
  self.state = (seed * 2654435 + 12345) % 2147483646 + 1
  self.scope = { neap = neap, slice = function(x, ranges) return x[ranges] end }
  self.tolerance = dtypes.tolerance "float64"
  for _ = 1, 3 do
    self:whole(1, 2)
  end
  return self
end

function Draft:whole(low, high)
  self.state = self.state * 48271 % 2147483647
  return low + math.floor(self.state / 2147483647 * (high - low + 1))
end

function Draft:chance(share) return self:whole(1, 1000) <= 1000 * share end

function Draft:one_of(list) return list[self:whole(1, #list)] end

-- A variable whose tensor passes `test`. The latest are the likeliest, so that chains form.
function Draft:pick(test)
  local fitting = {}
  for _, v in ipairs(self.variables) do
    if not v.is_ids and (not test or test(v.tensor, v)) then fitting[#fitting + 1] = v end
  end
  return self:chance(0.5) and fitting[#fitting] or self:one_of(fitting)
end

local function text_of(value)
  if type(value) ~= "table" then return tostring(value) end
  if value.name then return value.name end
  local words = {}
  for i, entry in ipairs(value) do
    words[i] = text_of(entry)
  end
  return "{" .. table.concat(words, ", ") .. "}"
end

-- Fills the %s of `format`. Also says whether any of the variables is rough.
local function compose(format, ...)
  local words, is_rough = {}, false
  local function note(value)
    if type(value) ~= "table" then return end
    if value.memory then
      is_rough, value.is_used = is_rough or value.memory.is_rough, true
    end
    for _, entry in ipairs(value) do
      note(entry)
    end
  end
  for i, value in ipairs { ... } do
    words[i] = text_of(value)
    note(value)
  end
  return format:format(unpack(words)), is_rough
end

function Draft:evaluate(text) return setfenv(assert(loadstring("return " .. text)), self.scope)() end

function Draft:declare(tensor, memory)
  local v = { name = "v" .. #self.variables + 1, tensor = tensor, memory = memory }
  self.variables[#self.variables + 1], self.scope[v.name] = v, tensor
  self.tolerance = math.max(self.tolerance, dtypes.tolerance(tensor.dtype))
  return v
end

-- Quarters from -2 to 2, on which sums and products are exact. `call` varies them.
function Draft.contents(input, call, device)
  neap.seed(input.seed + call)
  local options = { device = device }
  if input.highest then
    return neap.randint(1, input.highest, input.shape, options):to(input.dtype)
  end
  local wholes = neap.randint(input.dtype == "uint8" and 0 or -8, 8, input.shape, options)
  return (dtypes.is_float(input.dtype) and wholes / 4 or wholes):to(input.dtype)
end

-- A tensor from outside the function. With `highest`, it holds ids from 1 to that.
function Draft:input(shape, dtype, highest)
  local input = { shape = shape, dtype = dtype, seed = self:whole(1, 1e6), highest = highest }
  input.is_leaf = dtypes.is_float(dtype) and self:chance(0.6)
  local tensor = Draft.contents(input, 0)
  tensor.requires_grad = input.is_leaf
  local is_rough = input.is_leaf and self.optimizer ~= nil
  input.variable =
    self:declare(tensor, { is_input = true, is_leaf = input.is_leaf, is_rough = is_rough })
  input.name, input.variable.is_ids = input.variable.name, highest ~= nil
  self.inputs[#self.inputs + 1] = input
  return input.variable
end

function Draft:ids(shape, highest)
  return self:input(shape, self:chance(0.8) and "int64" or "int32", highest)
end

-- One of the profile's widths that, times `count`, is not too many elements.
function Draft:width(count)
  for _ = 1, 8 do
    local width = self:one_of(self.profile.widths)
    if width * count <= self.profile.most then return width end
  end
  return 1
end

local function is_tame(x)
  return x:numel() == 0 or x:detach():to("float32"):abs():max():item() <= LARGEST
end

-- Adds a line that makes a tensor, unless it is too large.
function Draft:make(format, ...)
  local text, is_rough = compose(format, ...)
  self.attempt = text
  local tensor = self:evaluate(text)
  if tensor:numel() > self.profile.most or tensor.ndim > 5 or not is_tame(tensor) then return end
  local v = self:declare(tensor, { is_rough = is_rough })
  self.lines[#self.lines + 1] = ("local %s = %s"):format(v.name, text)
  return v
end

function Draft:make_rough(format, ...)
  local v = self:make(format, ...)
  if v then v.memory.is_rough = true end
  return v
end

-- Adds a line that makes a view of `of`.
function Draft:view(format, of, ...)
  local v = self:make(format, of, ...)
  if v then
    v.memory, v.repeats = of.memory, of.repeats
  end
  return v
end

-- Adds a line that writes into `target`.
function Draft:write(format, target, ...)
  local text, is_rough = compose(format, target, ...)
  self.attempt = text
  self:evaluate(text)
  self.lines[#self.lines + 1], target.memory.is_rough = text, is_rough
  self.is_wild = self.is_wild or not is_tame(target.tensor)
end

return Draft
