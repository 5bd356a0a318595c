-- Gives each buffer a place by its lifetime, and finds which steps must wait for which.
local dtype = require "neap.base.dtype"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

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
local MOST_PACKED = 3000 -- buffers, as packing each looks at all the others
local WINDOW = 64 -- words of 32 steps, among which `link` looks for implied links

---Whether a kernel loads from `old` only the elements that it stores to `new`, in the same places.
---@param k Kernel
---@param old Buffer
---@param new Buffer
---@return boolean
local function can_replace(k, old, new)
  local is_stored = {}
  for _, store in ipairs(k.stores) do
    if store.buffer == new and (store.fold or store.id or store.is_per_row) then return false end
    if store.buffer == new then is_stored[store.index.key] = true end
  end
  for _, v in ipairs(k:live()) do
    if v.buffer == old and (v[1] or not is_stored[v.index.key]) then return false end
  end
  return true
end

---Whether the step at `at` is the first to use a buffer, and only generated kernels write it.
---@param uses Use[]
---@param at integer
---@return boolean
local function is_begun_at(uses, at)
  for _, use in ipairs(uses) do
    if use.writes and not use.step.body then return false end
  end
  return uses[1].at == at and view.is_private(uses[1].view.buffer)
end

---An input whose memory a step's output could take.
---@param uses table<Buffer, Use[]>
---@param s Step
---@param at integer
---@param new View
---@return View?
local function spent_input(uses, s, at, new)
  for _, old in ipairs(s.inputs) do
    local olds, is_alike =
      uses[old.buffer], old.dtype == new.dtype and old.buffer.count == new.buffer.count
    local is_spent = is_alike
      and not old.is_written
      and olds[#olds].at == at
      and view.is_private(old.buffer)
    if is_spent and can_replace(s.body, old.buffer, new.buffer) then return old end
  end
end

---Has generated kernels write over what they are the last to read, as a loss does over its logits.
---@param steps Step[]
---@param least number the bytes that a kernel must move
function memory.reuse(steps, least)
  local uses = step.uses_on_demand(steps)
  for at, s in ipairs(steps) do
    local is_eligible = s.body and not s.alone and #s.inputs <= 16 and s.bytes >= least
    for _, new in ipairs(is_eligible and s.inputs or {}) do
      local is_new = new.is_written
        and dtype.is_float(new.dtype)
        and not new.buffer.host
        and is_begun_at(uses[new.buffer], at)
      local old = is_new and spent_input(uses, s, at, new)
      if old then
        -- As the step now writes all of the old buffer, it follows that one's uses, and other writers follow it.
        new.buffer.host, s.inputs[#s.inputs + 1] =
          old.buffer.host or old.buffer, view.of(old.buffer)
        old.is_written, s.inputs[#s.inputs].is_written = true, true
        for _, use in ipairs(uses[new.buffer]) do
          if use.writes and use.step ~= s then
            use.step.alone, use.step.inputs[#use.step.inputs + 1] = nil, view.of(old.buffer)
          end
        end
      end
    end
  end
end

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

---Adds the uses of a buffer to the life of its host.
---@param life Life
---@param uses Use[]
function memory.extend(life, uses)
  for _, use in ipairs(uses) do
    life.uses[#life.uses + 1], life.last = use, math.max(life.last, use.at)
  end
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

---The first place from `place` on at which a buffer lies within one piece of memory.
---@param place integer
---@param bytes integer
---@param start integer of the first piece
---@param piece integer bytes
---@return integer
local function in_one_piece(place, bytes, start, piece)
  local used = (place - start) % piece
  return used > 0 and used + bytes > piece and place + piece - used or place
end

---Places buffers above `top`, each in memory that one of its size has left.
---@param lives Life[]
---@param top integer
---@param fit fun(place: integer, bytes: integer): integer
local function recycle(lives, top, fit)
  local events, free = {}, {}
  for i, life in ipairs(lives) do
    events[2 * i - 1] = { life = life, time = life.first, number = i }
    events[2 * i] = { life = life, time = life.last + 0.5, number = i }
  end
  table.sort(
    events,
    function(a, b) return a.time < b.time or a.time == b.time and a.number < b.number end
  )
  for _, event in ipairs(events) do
    local life = event.life
    free[life.bytes] = free[life.bytes] or {}
    if event.time > life.last then
      table.insert(free[life.bytes], life.place)
    else
      life.place = table.remove(free[life.bytes]) or fit(top, life.bytes)
      top = math.max(top, life.place + life.bytes)
    end
  end
end

---Places the largest buffers first, each as low as it can go.
---@param lives Life[]
---@param piece integer no buffer crosses a multiple of these bytes, from 0 or from `lasting`
---@return integer lasting the bytes that hold gradients
function memory.place(lives, piece)
  local placed, rest, lasting, top = {}, {}, 0, 0
  for i, life in ipairs(lives) do
    if life.buffer.is_gradient then
      placed[#placed + 1], life.place = life, in_one_piece(lasting, life.bytes, 0, piece)
      lasting = life.place + life.bytes
    else
      rest[#rest + 1], life.place = life, i
    end
  end
  table.sort(
    rest,
    function(a, b) return a.bytes > b.bytes or a.bytes == b.bytes and a.place < b.place end
  )
  local small = {}
  for i = #rest, MOST_PACKED + 1, -1 do
    small[#small + 1], rest[i] = rest[i], nil
  end
  local function fit(place, bytes)
    local low = in_one_piece(place, bytes, 0, piece)
    if low + bytes <= lasting then return low end
    return in_one_piece(math.max(place, lasting), bytes, lasting, piece)
  end
  for _, life in ipairs(rest) do
    local place = fit(0, life.bytes)
    for _, other in ipairs(placed) do
      if other.place >= place + life.bytes then break end
      if other.first <= life.last and life.first <= other.last then
        place = fit(math.max(place, other.place + other.bytes), life.bytes)
      end
    end
    local at = #placed + 1
    while at > 1 and placed[at - 1].place > place do
      at = at - 1
    end
    table.insert(placed, at, life)
    life.place, top = place, math.max(top, place + life.bytes)
  end
  recycle(small, math.max(top, lasting), fit)
  return lasting
end

---Notes that `new` is now in its memory, and gives those that were last there.
---@param tenants { from: integer, to: integer, life: Life }[] by place
---@param new Life
---@return Life[]
local function move_in(tenants, new)
  local from, to, low, high, olds = new.place, new.place + new.bytes, 1, #tenants + 1, {}
  while low < high do
    local middle = math.floor((low + high) / 2)
    low, high =
      tenants[middle].to <= from and middle + 1 or low,
      tenants[middle].to <= from and high or middle
  end
  local pieces = { { from = from, to = to, life = new } }
  while tenants[low] and tenants[low].from < to do
    local old = table.remove(tenants, low)
    olds[#olds + 1] = old.life
    if old.from < from then
      table.insert(pieces, 1, { from = old.from, to = from, life = old.life })
    end
    if old.to > to then table.insert(pieces, { from = to, to = old.to, life = old.life }) end
  end
  for i, piece in ipairs(pieces) do
    table.insert(tenants, low + i - 1, piece)
  end
  return olds
end

---Has the writes to each buffer wait for the uses of those whose memory it takes.
---@param needs integer[][]
---@param steps Step[]
---@param lives Life[]
local function wait_for_memory(needs, steps, lives)
  local place_of, tenants, by_birth = {}, {}, {}
  for at, s in ipairs(steps) do
    place_of[s] = at
  end
  for i, life in ipairs(lives) do
    by_birth[i] = life
  end
  table.sort(
    by_birth,
    function(a, b) return a.first < b.first or a.first == b.first and a.place < b.place end
  )
  for _, new in ipairs(by_birth) do
    local earlier = {}
    for _, old in ipairs(move_in(tenants, new)) do
      for _, use in ipairs(old.uses) do
        earlier[#earlier + 1] = place_of[use.step]
      end
    end
    for _, use in ipairs(new.uses) do
      local at = use.writes and place_of[use.step]
      for _, need in ipairs(at and earlier or {}) do
        table.insert(needs[at], need)
      end
      if at and #earlier > 8 then earlier = { at } end
    end
  end
end

---Sets `follows` in each of `steps`, leaving out most of what other links imply.
---@param steps Step[]
---@param lives Life[]
function memory.link(steps, lives)
  local needs, behind = step.dependencies(steps), {} -- a bit for every step that each waits for
  wait_for_memory(needs, steps, lives)
  for at, s in ipairs(steps) do
    local words, lowest = {}, math.max(bit.rshift(at, 5) - WINDOW, 0)
    s.follows, behind[at] = {}, words
    table.sort(needs[at])
    for i = #needs[at], 1, -1 do
      local earlier = needs[at][i]
      local word, mask = bit.rshift(earlier, 5), bit.lshift(1, earlier)
      if earlier < at and bit.band(words[word] or 0, mask) == 0 then
        s.follows[#s.follows + 1], words[word] = earlier, bit.bor(words[word] or 0, mask)
        for w = lowest, word do
          words[w] = bit.bor(words[w] or 0, behind[earlier][w] or 0)
        end
      end
    end
  end
end

return memory
