-- How a GEMV's matrix is shared among blocks, and what each keeps in shared memory; see
-- kernels/device/gemv.cuh.
local dtype = require "neap.base.dtype"

local shaping = {}

local WARP, PACK, WARP_COLUMNS, BARRIER_BYTES, ROW_SLACK = 32, 8, 128, 256, 64
local MOST_STAGES, MOST_PACKS, KB = 16, 4, 1024

shaping.K = {
  room = 200, -- KB
  whole = 100,
  whole_height = 64,
  whole_warps = 24,
  per_sm = 1,
  height = 16,
  q_height = 48,
  warps = 8,
  q_warps = 16,
  steps = 1,
  vector_room = 30,
  regs = 64,
  least = 0,
}
local K = shaping.K

---@class GemvShape
---@field height integer of a band
---@field warps integer
---@field blocks integer[] of each part
---@field stages integer
---@field stage_bytes integer
---@field apart integer? the vectors' pitch in shared memory, if they are there
---@field shared integer bytes
---@field least_resident integer

---The fewest warps that cover a row in as few steps as `most` do.
---@param depth integer
---@param most integer
---@return integer warps
---@return integer steps
local function warps_for(depth, most)
  local steps = math.ceil(depth / (most * WARP_COLUMNS))
  return math.max(math.ceil(depth / steps / (2 * WARP_COLUMNS)) * 2, 4), steps
end

---@param g Gemv
---@param height integer
---@param most integer blocks
---@return integer[] blocks of each part
---@return integer bands of a block
local function share_bands(g, height, most)
  local each, blocks = math.ceil(g.length / height / most), {}
  for i, part in ipairs(g.parts) do
    blocks[i] = math.ceil(part.rows / height / each)
  end
  return blocks, each
end

---@param g Gemv
---@param target Target
---@return GemvShape
function shaping.choose(g, target)
  local widest, size = 0, dtype.size[g.step.inputs[1].dtype]
  for _, part in ipairs(g.parts) do
    widest = math.max(widest, part.value_bytes)
  end
  local is_quantized = widest < 2
  local room = (target.capability == 75 and 60 or (target.capability == 90 or target.capability == 100) and K.room or 96) * KB
  local height = math.ceil(g.length / target.processors / 8) * 8
  local is_whole = height <= 64 and height * g.depth * widest <= K.whole * KB
  local warps, steps = warps_for(g.depth, K.whole_warps)
  local most = target.processors * K.per_sm
  if is_whole then
    height, most = math.min(height, K.whole_height), math.huge
  else
    local best = math.huge
    for each = is_quantized and K.q_height or K.height, 8, -16 do
      local cost = math.ceil(g.length / each / most) * (each + 4)
      if cost < best then best, height = cost, each end
    end
    warps, steps = warps_for(g.depth, is_quantized and K.q_warps or K.warps), is_quantized and K.steps or 1
  end
  local shape = { height = height, warps = warps, steps = steps }
  shape.least_resident = is_whole and math.max(math.floor(2048 / K.regs / (warps + 1)), 1) or K.resident or K.per_sm
  local bands
  shape.blocks, bands = share_bands(g, height, math.min(most, g.length))
  shape.stage_bytes = height * (steps * warps * WARP_COLUMNS * widest + ROW_SLACK)
  local apart = math.ceil(g.depth * size / 128) * 128 + (is_quantized and 16 or 64)
  local holds = g.rows * apart <= K.vector_room * KB and g.depth <= 8 * PACK * warps * WARP
  shape.apart = holds and apart or nil
  local fixed = BARRIER_BYTES + (holds and g.rows * apart or 0) + math.min(bands, 2) * 4 * warps * g.rows * height
  local turns = bands * math.ceil(g.depth / (steps * warps * WARP_COLUMNS))
  local stages = is_whole and turns or math.max(math.floor((room - fixed) / shape.stage_bytes), 1)
  shape.stages = math.min(stages, turns, K.stages or MOST_STAGES)
  shape.shared = math.max(fixed + shape.stages * shape.stage_bytes, K.least * KB)
  if K.edit then K.edit(shape, g) end
  return shape
end

---The row groups of a prologue: as many as there are vectors, while registers can hold a row.
---@param g Gemv
---@return integer threads
---@return integer packs of each
function shaping.row_group(g)
  local warps, group = g.shape.warps, g.shape.warps
  for groups = 2, math.min(g.rows, warps) do
    if warps % groups == 0 and g.depth <= MOST_PACKS * PACK * WARP * warps / groups then
      group = warps / groups
    end
  end
  return group * WARP, math.ceil(g.depth / PACK / (group * WARP))
end

return shaping
