-- Random orders that take no memory: a Feistel network, run again until its result is in range.
local bit = require "bit"

local bxor, rshift, tobit = bit.bxor, bit.rshift, bit.tobit

local ROUNDS = 8

---The factors are small enough for a double to hold each product exactly.
---@param x integer
---@return integer
local function mix(x)
  x = tobit(bxor(x, rshift(x, 16)) * 0x1b8735)
  x = tobit(bxor(x, rshift(x, 13)) * 0x19e377)
  x = tobit(bxor(x, rshift(x, 15)) * 0x185ebd)
  return bxor(x, rshift(x, 16))
end

---@param key integer
---@param number integer of up to 53 bits
---@return integer key
local function absorb(key, number)
  return mix(bxor(mix(bxor(key, tobit(number % 2 ^ 32))), math.floor(number / 2 ^ 32)))
end

---@param place integer from 0
---@param count integer
---@param seed integer
---@param epoch integer
---@return integer item from 0, that this order has at this place
return function(place, count, seed, epoch)
  local side, key = math.ceil(math.sqrt(count)), absorb(absorb(1, seed), epoch)
  repeat
    local left, right = math.floor(place / side), place % side
    for round = 1, ROUNDS do
      left, right = right, (left + mix(bxor(mix(tobit(key + round)), right))) % side
    end
    place = left * side + right
  until place < count
  return place
end
