-- Follows the reads and writes of buffers in order, and says which earlier ones each must wait for.
-- Each costs a bounded time: one write stands in for a long history of a buffer's parts.
local view = require "neap.compile.ir.view"

local LONGEST_HISTORY = 64

---A read or a write. Callers add fields of their own.
---@class Touch
---@field view View
---@field is_write boolean?
---@field covers boolean? its buffer
---@field hides Touch[]? earlier writes that it stands in for, wherever they were

---@class Hazards
---@field private reads table<Buffer, Touch[]>
---@field private writes table<Buffer, Touch[]>
local Hazards = {}
Hazards.__index = Hazards

---Notes a read, and gives the writes that it may see, the latest first.
---@param touch Touch
---@return any[]
function Hazards:read(touch)
  local buffer, seen = touch.view.buffer, {}
  local writes = self.writes[buffer] or {}
  for i = #writes, 1, -1 do
    if writes[i].hides or writes[i].covers or view.overlap(writes[i].view, touch.view) then
      seen[#seen + 1] = writes[i]
    end
  end
  self.reads[buffer] = self.reads[buffer] or {}
  table.insert(self.reads[buffer], touch)
  return seen
end

---Those of `list` that a write does not stand in for.
---@param write Touch
---@param list Touch[]
---@param earlier Touch[] gets those that it must follow
---@return Touch[]
local function left_by(write, list, earlier)
  local left = list[1] and {} or list
  for _, other in ipairs(list) do
    local is_replaced = write.covers
      or write.hides
      or not other.hides and view.are_same(other.view, write.view)
    if is_replaced or other.hides or view.overlap(other.view, write.view) then
      earlier[#earlier + 1] = other
    end
    if not is_replaced then left[#left + 1] = other end
  end
  return left
end

---Notes a write, and gives the reads and writes that it must follow.
---@param touch Touch
---@return any[]
function Hazards:write(touch)
  local v, earlier = touch.view, {}
  local reads, writes, covers =
    self.reads[v.buffer] or {}, self.writes[v.buffer] or {}, view.covers(v)
  touch.is_write, touch.covers, touch.hides =
    true, covers, not covers and #reads + #writes > LONGEST_HISTORY and writes or nil
  self.reads[v.buffer], self.writes[v.buffer] =
    left_by(touch, reads, earlier), left_by(touch, writes, earlier)
  table.insert(self.writes[v.buffer], touch)
  return earlier
end

---@return Hazards
return function() return setmetatable({ reads = {}, writes = {} }, Hazards) end
