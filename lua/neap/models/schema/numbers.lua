-- The automaton of the JSON numbers within bounds, which it compares digit by digit.
local dfa = require "neap.models.schema.dfa"

local MOST_WHOLE, MOST_DECIMALS, MOST_EXPONENT = 20, 24, 2 -- digits
local TINY = 1e-30 -- nearer to 0 than any number with that many decimals

local RANGES = {}
for character in ("+-.0123456789Ee"):gmatch "." do
  RANGES[#RANGES + 1] = { character:byte(), character:byte() }
end

---@class neap.NumberRule
---@field low number
---@field high number
---@field is_whole boolean
---@field unit integer of which a whole number is a multiple

---@alias neap.Digits { whole: string, decimals: string }

---The shortest decimal that reads as `size`. Rounding keeps order, so it bounds what `size` does.
---@param size number 0 or more
---@return neap.Digits
local function digits_of(size)
  size = size > 0 and math.min(math.max(size, TINY), 10 ^ (MOST_WHOLE + 1)) or 0
  local text, places = ("%.0f"):format(size), 0
  while tonumber(text) ~= size do
    places = places + 1
    text = ("%." .. places .. "f"):format(size)
  end
  return { whole = text:match "%d+", decimals = text:match "%.(%d+)" or "" }
end

---@param order integer -1, 0 or 1: how the digits so far compare with the bound's
---@param digit integer
---@param theirs string
---@param place integer
---@return integer order with one more digit
local function compare(order, digit, theirs, place)
  local other = (theirs:byte(place) or 48) - 48
  return order ~= 0 and order or digit < other and -1 or digit > other and 1 or 0
end

---@param order integer
---@param length integer of the whole part, which has ended
---@param bound neap.Digits
---@return integer order
local function settle(order, length, bound)
  return length < #bound.whole and -1 or length > #bound.whole and 1 or order
end

---@param rule neap.NumberRule
---@param spend fun(work: integer)
---@return neap.DfaNode?
return function(rule, spend)
  local is_free = rule.low == -math.huge and rule.high == math.huge
  local sizes = { -- the least and the greatest, for each sign
    [""] = rule.high >= 0 and { digits_of(math.max(rule.low, 0)), digits_of(rule.high) },
    ["-"] = rule.low <= 0 and { digits_of(math.max(-rule.high, 0)), digits_of(-rule.low) },
  }

  ---`low` and `high` are the orders against those, and `rest` the remainder by the unit.
  local function state(sign, part, length, low, high, rest)
    local self = { sign = sign, part = part, length = length, low = low, high = high, rest = rest }
    self.key, self.is_final = table.concat({ sign, part, length, low, high, rest }, " "), false
    if length > 0 then
      local least, most = sizes[sign][1], sizes[sign][2]
      if part == "whole" or part == "zero" then
        low, high, length = settle(low, length, least), settle(high, length, most), 0
      end
      self.is_final = rest == 0
        and high <= 0
        and (low > 0 or low == 0 and length >= #least.decimals)
    end
    return self
  end

  local function add_digit(old, digit)
    local sign, part, place = old.sign, old.part, old.length + 1
    if not sizes[sign] or part == "zero" then return nil end
    if part == "e" or part == "exponent" then
      return place <= MOST_EXPONENT and state(sign, "exponent", place, 1, -1, 0) or nil
    elseif
      place > (part == "whole" and math.min(MOST_WHOLE, #sizes[sign][2].whole) or MOST_DECIMALS)
    then
      return nil
    end
    local low = compare(old.low, digit, sizes[sign][1][part], place)
    local high = compare(old.high, digit, sizes[sign][2][part], place)
    part = part == "whole" and place == 1 and digit == 0 and "zero" or part
    return state(sign, part, place, low, high, (old.rest * 10 + digit) % rule.unit)
  end

  local function step(old, code)
    local character, sign, part, length = string.char(code), old.sign, old.part, old.length
    if code >= 48 and code <= 57 then
      return add_digit(old, code - 48)
    elseif part == "e" then
      return character:find "[+-]" and state(sign, "exponent", 0, 1, -1, 0) or nil
    elseif length == 0 then
      return character == "-" and part == "whole" and sign == "" and state("-", part, 0, 0, 0, 0)
        or nil
    elseif rule.is_whole or part == "exponent" then
      return nil
    elseif character == "." and part ~= "decimals" then
      local low, high =
        settle(old.low, length, sizes[sign][1]), settle(old.high, length, sizes[sign][2])
      return state(sign, "decimals", 0, low, high, 0)
    end
    return is_free and character:find "[Ee]" and state(sign, "e", 0, 1, -1, 0) or nil
  end

  return dfa.build(state("", "whole", 0, 0, 0, 0), RANGES, step, spend)
end
