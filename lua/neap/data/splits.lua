-- Divides a corpus's tokens between training and validation. A split is some spans of them, joined.
local splits = {}

local MOST_SPANS, SHORTEST_SPAN = 256, 1024

---@alias neap.RunReader fun(starts: integer[], length: integer): Tensor

---The first place among `count` where a document begins, or else the first of all.
---@param read neap.RunReader
---@param separator integer
---@param first integer
---@param count integer
---@return integer
local function snap(read, separator, first, count)
  return first + read({ first }, count)[1]:eq(separator):to("uint8"):argmax(1):item() - 1
end

---Chooses what to hold out: a tenth of a small corpus and a hundredth of a large one, up to 2^21
---tokens, evenly spaced. A span may grow to twice its length so as to have whole documents.
---@param read neap.RunReader
---@param size integer
---@param separator integer
---@return integer[] ends the first and last position of each span
function splits.hold_out(read, size, separator)
  local wanted = math.min(math.floor(size / 10), math.max(2 ^ 15, size / 100), 2 ^ 21)
  local spans = math.min(math.ceil(wanted / SHORTEST_SPAN), MOST_SPANS)
  local ends, length = {}, math.floor(wanted / math.max(spans, 1))
  for i = 1, spans do
    local first = snap(read, separator, math.floor((i - 0.5) * size / spans), length)
    ends[2 * i - 1], ends[2 * i] = first, snap(read, separator, first + length, length) - 1
  end
  return ends
end

---@class neap.Split
---@field size integer
---@field firsts integer[] where each span is in the file
---@field befores integer[] how many of the split's tokens are before each span, and then its size
local Split = {}
Split.__index = Split

---@param first integer
---@param count integer
function Split:append(first, count)
  self.size = self.size + count
  table.insert(self.firsts, first)
  table.insert(self.befores, self.size)
end

---@param before integer how many of the split's tokens come before one
---@return integer position of that one in the file
---@return integer count of tokens from there to the end of its span
function Split:locate(before)
  local befores, low, high = self.befores, 1, #self.firsts
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if befores[middle] <= before then
      low = middle
    else
      high = middle - 1
    end
  end
  return self.firsts[low] + before - befores[low], befores[low + 1] - before
end

---A span that begins within a document borrows the file's first token, which is a separator, so
---that no token is predicted from text that did not come before it.
---@param read neap.RunReader
---@param size integer
---@param separator integer
---@param ends integer[] from `hold_out`
---@return table<string, neap.Split>
function splits.join(read, size, separator, ends)
  local function new() return setmetatable({ size = 0, firsts = {}, befores = { 0 } }, Split) end
  local training, validation, firsts = new(), new(), { 1 }
  for i, position in ipairs(ends) do
    firsts[i + 1] = i % 2 == 1 and position or position + 1
  end
  local leaders = read(firsts, 1):totable()
  for i, first in ipairs(firsts) do
    local split = i % 2 == 1 and training or validation
    if leaders[i][1] ~= separator then split:append(1, 1) end
    split:append(first, (firsts[i + 1] or size + 1) - first)
  end
  return { training = training, validation = validation }
end

return splits
