-- Encoded examples in a nameless file, so that memory holds only where each is and how long.
-- An example is the lengths of two sequences, their ids, all as int32, then its note,
-- a zero byte and its place.
local check = require "neap.base.check"
local ffi = require "ffi"
local system = require "neap.base.system"

local WORD, MODULUS, MULTIPLIER = 4, 2 ^ 40 - 87, 8191 -- a double holds their product exactly

---@class neap.Store
---@field stream file*
---@field offsets integer[] of each example, and of the end
---@field lengths integer[] the inputs that each has
---@field fingerprint integer of all the ids and notes
local Store = {}
Store.__index = Store

---@generic T
---@param result T?
---@param problem string?
---@return T
local function must(result, problem)
  return result or check.fail("finetune", "cannot keep the encoded data: %s", problem)
end

---@param beside string? a path on the disk that is to hold the file
---@return neap.Store
function Store.new(beside)
  local path = beside and ("%s.%d"):format(beside, system.process_id()) or os.tmpname()
  local stream = must(io.open(path, "w+b"))
  os.remove(path)
  return setmetatable({ stream = stream, offsets = { 0 }, lengths = {}, fingerprint = 0 }, Store)
end

---@param example neap.Example
---@return integer inputs: the last token of a sequence is only a target
function Store.length_of(example) return #example[1] - 1 + (example[2] and #example[2] - 1 or 0) end

---@param example neap.Example
function Store:add(example)
  local first, second = example[1], example[2] or {}
  local count = 2 + #first + #second
  local words = ffi.new("int32_t[?]", count, #first, #second)
  for i = 1, #first + #second do
    words[i + 1] = first[i] or second[i - #first]
  end
  local bytes, hash = ffi.string(words, WORD * count) .. (example.note or ""), self.fingerprint
  for i = 1, #bytes do
    hash = (hash * MULTIPLIER + bytes:byte(i)) % MODULUS
  end
  bytes = bytes .. "\0" .. (example.place or "")
  must(self.stream:write(bytes))
  self.lengths[#self.lengths + 1], self.fingerprint = Store.length_of(example), hash
  self.offsets[#self.offsets + 1] = self.offsets[#self.offsets] + #bytes
end

---@param index integer
---@return neap.Example
function Store:get(index)
  must(self.stream:seek("set", self.offsets[index]))
  local bytes = must(self.stream:read(self.offsets[index + 1] - self.offsets[index]))
  local words, example, done = ffi.cast("const int32_t *", bytes), {}, 2
  for k = 1, words[1] > 0 and 2 or 1 do
    example[k] = {}
    for i = 1, words[k - 1] do
      example[k][i] = words[done + i - 1]
    end
    done = done + words[k - 1]
  end
  example.note, example.place = bytes:match("^(%Z*)%z(.*)$", WORD * done + 1)
  return example
end

return Store
