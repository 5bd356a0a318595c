-- Gives each buffer a place by its lifetime, and finds which steps must wait for which.
local dtype = require "neap.base.dtype"
local step = require "neap.compile.ir.step"

local memory = {}

---@class Life
---@field buffer Buffer
---@field uses Use[]
---@field bytes integer
---@field first integer the place of a step
---@field last number
---@field place integer gradients come first, and other buffers borrow their room before they exist

local GRAIN = 512
local SLACK, SPARE_BYTES = 24, 256 * 2 ^ 20 -- see `lengthen`

---@param buffer Buffer
---@param uses Use[]
---@return Life
function memory.life(buffer, uses)
  local bytes = math.ceil(math.max(buffer.count, 1) * dtype.size[buffer.dtype] / GRAIN) * GRAIN
  local last = buffer.is_gradient and math.huge or uses[#uses].at
  return {
    buffer = buffer,
    uses = uses,
    bytes = bytes,
    first = uses[1] and uses[1].at or 1,
    last = last,
    place = 0,
  }
end

---The bytes that are in use at each step, and the most of them.
---@param lives Life[]
---@param count integer of steps
---@return integer[]
---@return integer
function memory.load(lives, count)
  local load, peak = {}, 0
  for _, life in ipairs(lives) do
    local past = math.min(life.last, count) + 1
    load[life.first], load[past] =
      (load[life.first] or 0) + life.bytes, (load[past] or 0) - life.bytes
  end
  for at = 1, count do
    load[at] = (load[at - 1] or 0) + (load[at] or 0)
    peak = math.max(peak, load[at])
  end
  return load, peak
end

---Steps that share memory cannot overlap in time. Where there is room well under the peak, this
---keeps a buffer's memory from the next few steps.
---@param lives Life[]
---@param count integer
function memory.lengthen(lives, count)
  local load, peak = memory.load(lives, count)
  local room = math.max(0.9 * peak, SPARE_BYTES)
  for _, life in ipairs(lives) do
    for at = life.last + 1, math.min(life.last + SLACK, count) do
      if load[at] + life.bytes > room then break end
      load[at], life.last = load[at] + life.bytes, at
    end
  end
end

---Places the largest buffers first, each as low as it can go.
---@param lives Life[]
---@return integer lasting the bytes that hold gradients
---@return integer scratch the bytes past those
function memory.place(lives)
  local placed, rest, lasting, top = {}, {}, 0, 0
  for i, life in ipairs(lives) do
    if life.buffer.is_gradient then
      placed[#placed + 1], life.place, lasting = life, lasting, lasting + life.bytes
    else
      rest[#rest + 1], life.place = life, i
    end
  end
  table.sort(
    rest,
    function(a, b) return a.bytes > b.bytes or a.bytes == b.bytes and a.place < b.place end
  )
  for _, life in ipairs(rest) do
    local place = life.bytes > lasting and lasting or 0
    for _, other in ipairs(placed) do
      if other.place >= place + life.bytes then break end
      if other.first <= life.last and life.first <= other.last then
        place = math.max(place, other.place + other.bytes)
        if place < lasting and place + life.bytes > lasting then place = lasting end
      end
    end
    local at = #placed + 1
    while at > 1 and placed[at - 1].place > place do
      at = at - 1
    end
    table.insert(placed, at, life)
    life.place, top = place, math.max(top, place + life.bytes)
  end
  return lasting, math.max(top - lasting, 0)
end

---Sets `follows` in each of `steps`, leaving out what other links imply.
---@param steps Step[]
---@param lives Life[]
function memory.link(steps, lives)
  local needs, place_of = {}, {}
  for at, s in ipairs(steps) do
    needs[at], place_of[s] = {}, at
  end
  step.each_hazard(steps, function(earlier, later) needs[later][earlier] = true end)
  for _, new in ipairs(lives) do
    for _, old in ipairs(lives) do
      if
        old.last < new.first
        and old.place < new.place + new.bytes
        and new.place < old.place + old.bytes
      then
        for _, write in ipairs(new.uses) do
          local need = write.writes and needs[place_of[write.step]]
          for i = 1, need and #old.uses or 0 do
            need[place_of[old.uses[i].step] or 0] = true
          end
        end
      end
    end
  end
  local behind = {} -- for each step, a bit for every step that it waits for, at any remove
  for at, s in ipairs(steps) do
    local words = {}
    s.follows, behind[at] = {}, words
    for earlier = at - 1, 1, -1 do
      local word, mask = bit.rshift(earlier, 5), bit.lshift(1, earlier)
      if needs[at][earlier] and bit.band(words[word] or 0, mask) == 0 then
        table.insert(s.follows, earlier)
        for i = 0, word do
          words[i] = bit.bor(words[i] or 0, behind[earlier][i] or 0, i == word and mask or 0)
        end
      end
    end
  end
end

return memory
