-- How a GEMV's matrix is shared among blocks, and what each keeps in shared memory; see
-- kernels/device/gemv.cuh.
local dtype = require "neap.base.dtype"

local shaping = {}

local WARP, PACK, WARP_COLUMNS, BARRIER_BYTES, ROW_SLACK = 32, 8, 128, 128, 64
local MOST_STAGES, MOST_PACKS, KB = 16, 4, 1024

shaping.K = {
  room = 108, -- KB
  whole = 100,
  whole_height = 64,
  whole_warps = 8,
  per_sm = 2,
  height = 16,
  q_height = 32,
  warps = 8,
  q_warps = 8,
  vector_room = 66,
  threads = 768,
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

---The fewest warps that cover a row in as few slices as `most` do.
---@param depth integer
---@param most integer
---@return integer
local function warps_for(depth, most)
  local slices = math.ceil(depth / (most * WARP_COLUMNS))
  return math.max(math.ceil(depth / slices / (2 * WARP_COLUMNS)) * 2, math.min(most, 4))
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
  local warps, most = K.whole_warps, target.processors * K.per_sm
  if is_whole then
    height, most = math.min(height, K.whole_height), math.huge
  else
    height, warps = math.min(height, is_quantized and K.q_height or K.height), is_quantized and K.q_warps or K.warps
    while height > 8 and g.length / height < 0.9 * most do height = math.ceil(height / 16) * 8 end
  end
  if size == 4 then height = math.min(height, 16) end
  warps = warps_for(g.depth, widest > 2 and 4 or warps)
  local shape = { height = height, warps = warps, least_resident = math.max(math.floor(K.threads / (warps * WARP)), 1) }
  local bands
  shape.blocks, bands = share_bands(g, height, math.min(most, g.length))
  shape.stage_bytes = height * (warps * WARP_COLUMNS * widest + ROW_SLACK)
  local apart = math.ceil(g.depth * size / 128) * 128 + (is_quantized and 16 or 64)
  local holds = g.rows * apart <= K.vector_room * KB and g.depth <= 8 * PACK * warps * WARP
  shape.apart = holds and apart or nil
  local fixed = BARRIER_BYTES + (holds and g.rows * apart or 0) + math.min(bands, 2) * 4 * warps * g.rows * height
  local turns = bands * math.ceil(g.depth / (warps * WARP_COLUMNS))
  local stages = is_whole and turns or math.max(math.floor((room - fixed) / shape.stage_bytes), 2)
  shape.stages = math.min(stages, turns, K.stages or MOST_STAGES)
  shape.shared = fixed + shape.stages * shape.stage_bytes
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
