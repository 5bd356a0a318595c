-- How a GEMV's matrix is shared among blocks, and what each keeps in shared memory; see
-- kernels/device/gemv.cuh.
local dtype = require "neap.base.dtype"

local shaping = {}

local WARP, PACK, WARP_COLUMNS, BARRIER_BYTES, ROW_SLACK = 32, 8, 128, 256, 64
local MOST_STAGES, MOST_STEPS, MOST_PACKS, KB = 16, 4, 4, 1024
local ROOM = { [75] = 60, [80] = 160, [90] = 200, [100] = 200 } -- KB that a block takes; 96 elsewhere

-- Blocks of a kernel that starts early go wherever there is room, and those that crowd on one SM hold
-- up the rest. With this much shared memory, no more than two do.
local CROWDING = { [90] = 76 * KB, [100] = 76 * KB }

---@class GemvShape
---@field height integer of a band
---@field warps integer
---@field steps integer
---@field blocks integer[] of each part
---@field stages integer
---@field stage_bytes integer
---@field apart integer? the vectors' pitch in shared memory, if they are there
---@field shared integer bytes
---@field least_resident integer
---@field streams boolean? the matrix is too large to wait in shared memory

---@param target Target
---@return integer bytes
local function room_of(target) return (ROOM[target.capability] or 96) * KB end

---@param g Gemv
---@return number bytes of a value, in the widest part
local function widest_of(g)
  local widest = 0
  for _, part in ipairs(g.parts) do
    widest = math.max(widest, part.value_bytes)
  end
  return widest
end

---The vectors' pitch in shared memory, which puts them in different banks.
---@param g Gemv
---@param target Target
---@return integer? if there is room for them
function shaping.pitch(g, target)
  local bytes = g.depth * dtype.size[g.step.inputs[1].dtype]
  local apart = math.ceil(bytes / 128) * 128 + (widest_of(g) < 2 and 16 or 64)
  return g.rows * apart <= room_of(target) / 3 and g.depth <= 2 ^ 14 and apart or nil
end

---The fewest warps that cover a row in as few steps as `most` do.
---@param depth integer
---@param most integer
---@return integer warps
---@return integer steps
local function warps_for(depth, most)
  local steps = math.ceil(depth / (most * WARP_COLUMNS))
  return math.max(math.ceil(depth / steps / (2 * WARP_COLUMNS)) * 2, 4), steps
end

---Gives a shape its blocks and its memory.
---@param g Gemv
---@param target Target
---@param shape table its height, warps and steps
---@param bands integer of a block
---@return GemvShape? unless too few stages fit to keep memory busy
local function complete(g, target, shape, bands)
  local columns = shape.steps * shape.warps * WARP_COLUMNS
  local slices = math.ceil(g.depth / columns)
  shape.blocks, shape.least_resident = {}, 1
  for i, part in ipairs(g.parts) do
    shape.blocks[i] = math.ceil(part.rows * g.halves / shape.height / bands)
  end
  shape.apart = (g.has_prologue or slices * bands > 1) and shaping.pitch(g, target) or nil
  shape.stage_bytes = shape.height * (columns * widest_of(g) + ROW_SLACK)
  local sums = math.min(bands, 2) * 4 * shape.warps * g.rows * shape.height
  local rest = BARRIER_BYTES + g.rows * (shape.apart or 0) + sums
  local fitting = math.floor((room_of(target) - rest) / shape.stage_bytes)
  shape.stages = math.min(fitting, slices * bands, MOST_STAGES)
  shape.shared = rest + shape.stages * shape.stage_bytes
  return fitting >= math.min(slices * bands, widest_of(g) < 2 and 2 or 3) and shape or nil
end

---A small matrix lies whole in shared memory before the kernel's turn comes, and then takes one
---slice, since all that counts is the time from its input to its result.
---@param g Gemv
---@param target Target
---@param tallest integer
---@return GemvShape?
local function resident(g, target, tallest)
  local unit, warps, steps = 8 * g.halves, warps_for(g.depth, 12)
  local height = math.ceil(g.length / target.processors / unit) * unit
  if height * g.depth * math.max(widest_of(g), 2) > room_of(target) / 2 or steps > MOST_STEPS then
    return
  end
  local shape =
    complete(g, target, { height = math.min(height, tallest), warps = warps, steps = steps }, 1)
  if not shape then return end
  local registers = g.rows > 2 and 96 or 72 -- of a thread, so that other kernels find room
  shape.least_resident = math.max(math.floor(2 ^ 16 / (registers * (warps + 1) * WARP)), 1)
  shape.shared = math.max(shape.shared, height <= tallest and CROWDING[target.capability] or 0)
  return shape
end

---A large matrix streams through one block on each SM. Decoding needs more warps than floats do.
---@param g Gemv
---@param target Target
---@param tallest integer
---@return GemvShape?
local function streaming(g, target, tallest)
  for most = widest_of(g) < 2 and 16 or 8, 4, -4 do
    local best, least = nil, math.huge
    for height = math.min(tallest, 48), 8 * g.halves, -8 do
      local bands = math.ceil(g.length / height / target.processors)
      local shape = { height = height, warps = warps_for(g.depth, most), steps = 1, streams = true }
      local cost = bands * (height + 4)
      if
        (height % 16 == 0 or height == 8)
        and cost < least
        and complete(g, target, shape, bands)
      then
        best, least = shape, cost
      end
    end
    if best then return best end
  end
end

---@param g Gemv
---@param target Target
---@return GemvShape?
function shaping.choose(g, target)
  local has_mma = target.capability >= 80 and g.step.inputs[1].dtype ~= "float32"
  local tallest = has_mma and 64 or 16
  return resident(g, target, tallest) or streaming(g, target, tallest)
end

---The row groups of a prologue: as many as there are vectors, while registers can hold a row.
---@param g Gemv
---@param warps integer
---@return integer threads
---@return integer packs of each
function shaping.row_group(g, warps)
  local group = warps
  for groups = 2, math.min(g.rows, warps) do
    if warps % groups == 0 and g.depth <= MOST_PACKS * PACK * WARP * warps / groups then
      group = warps / groups
    end
  end
  return group * WARP, math.ceil(g.depth / PACK / (group * WARP))
end

return shaping
