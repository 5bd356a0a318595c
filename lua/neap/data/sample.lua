-- A bounded sample of a source's text, spread over all of it, to learn a tokenizer from.
local source = require "neap.data.source"

local MOST_KEPT, MOST_READ = 2 ^ 25, 2 ^ 31
local SLICE, OVERHEAD = 2 ^ 14, 32 -- bytes; the second is what a slice costs beyond its text

---A number from 0 to 1 for each slice. Those under any bound are evenly spread, and never periodic.
---@param number integer
---@return number
local function lot(number) return number * 0.6180339887498949 % 1 end

---The slices whose lots are under `share`, which falls as they grow too many.
---@class neap.Sample
---@field slices string[]
---@field lots number[]
---@field offered integer
---@field bytes integer
---@field share number
local Sample = {}
Sample.__index = Sample

---@param slice string
---@param drawn number
function Sample:keep(slice, drawn)
  if drawn >= self.share then return end
  local place = #self.slices + 1
  self.slices[place], self.lots[place], self.bytes = slice, drawn, self.bytes + #slice + OVERHEAD
end

function Sample:thin()
  local slices, lots = self.slices, self.lots
  self.slices, self.lots, self.bytes, self.share = {}, {}, 0, self.share * 0.75
  for i, slice in ipairs(slices) do
    self:keep(slice, lots[i])
  end
end

---@param part string
function Sample:offer(part)
  local first = 1
  while first <= #part do
    local after = part:find("[^\128-\191]", first + SLICE) or #part + 1
    self.offered = self.offered + 1
    local drawn = lot(self.offered)
    if drawn < self.share then self:keep(part:sub(first, after - 1), drawn) end
    if self.bytes > MOST_KEPT then self:thin() end
    first = after
  end
end

---@return string[] slices by their lots, so that the first of them are a sample too
function Sample:sorted()
  local lots, order = self.lots, {}
  for i = 1, #lots do
    order[i] = i
  end
  table.sort(order, function(a, b) return lots[a] < lots[b] end)
  for i, place in ipairs(order) do
    order[i] = self.slices[place]
  end
  return order
end

---Of a source over 2 GiB, only the start of each file is read, or of small files only some.
---@param files neap.SourceFile[]
---@param options { column: string, encoding: string? }
---@param poll fun() called often
---@return string[] slices
return function(files, options, poll)
  local sample = setmetatable({ slices = {}, lots = {}, offered = 0, bytes = 0, share = 1 }, Sample)
  local share, allowed, unpolled = MOST_READ / source.size("prepare", files), 0, 0
  for _, file in ipairs(files) do
    allowed = allowed + math.min(share, 2) * file.size
    if allowed > 0 then
      local documents = source.documents(file, options)
      for part in documents.next do
        sample:offer(part)
        unpolled = unpolled + #part + OVERHEAD
        if unpolled > 2 ^ 22 then
          unpolled = 0
          poll()
        end
        if share < 1 and documents.share() * file.size > allowed then break end
      end
      allowed = allowed - documents.share() * file.size
      documents.close()
    end
  end
  return sample:sorted()
end
