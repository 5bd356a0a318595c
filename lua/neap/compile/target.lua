-- What the passes need to know of a processor.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local view = require "neap.compile.ir.view"

---@class Target
---@field dialect "cuda"|"glsl"|nil in which a GPU's kernels are printed
---@field capability integer? with CUDA, as in sm_90
---@field shaders ShaderLimits? with GLSL
---@field processors integer its SMs
---@field warp integer threads; a block and a large row group are multiples of it
---@field most_threads integer of a block
---@field most_blocks integer along one axis of a launch
---@field has_own_kernels boolean for the ops; if not, each is lowered or has a template
---@field least_special integer elements of a pointwise kernel whose code is made for its layout
---@field has_float8 boolean in generated kernels
---@field has_error_flag boolean a bad id is reported later, and the kernel goes on
---@field launch_price integer the bytes that could move in the time of a launch
---@field work_price number what arithmetic costs against moving bytes, where a GPU has 1
---@field widest_held number the longest row that a kernel can both reduce and fold
---@field largest_stored_mask number elements, or more beside many queries; see passes/masks.lua
---@field least_reused number? for tests; see `memory.reuse`
---@field takes_formulas boolean for library ops; on the CPU, their own loops beat passes over a tile
local Target = {}
Target.__index = Target

local target = {}

local SHORTEST_PART, BEST_PART, LONGEST_ROW = 64, 4096, 32768
local FIRST_WITH_FLOAT8 = 89
local GRAIN = 16384 -- see kernels/cpu/pool.h

---The length of the parts in which to reduce a row, where whole rows would leave the device idle.
---It divides the width, unless there is only one row.
---@param rows integer
---@param width integer
---@return integer
function Target:part_of_row(rows, width)
  if width <= LONGEST_ROW or rows >= self.processors and width <= 8 * LONGEST_ROW then
    return width
  end
  for _, multiple in ipairs { 256, 8, 1 } do
    for part = BEST_PART, multiple == 256 and BEST_PART / 4 or SHORTEST_PART, -multiple do
      if width % part == 0 then return part end
    end
  end
  for parts = math.floor(width / BEST_PART), 2, -1 do
    if width % parts == 0 and width / parts <= LONGEST_ROW then return width / parts end
  end
  return rows == 1 and BEST_PART or width
end

---Into how many bands to cut each segment's rows, for sums down the columns.
---@param segments integer
---@param span integer the rows of each
---@param width integer
---@return integer
function Target:bands(segments, span, width)
  local wanted = math.min(span * width / GRAIN, span / 32, 256 / segments)
  if self.dialect then -- whole waves of blocks, and no fewer than a GEMM's epilogue would leave
    local waves =
      math.min(math.max(2, math.ceil((segments * span + 256) / 128 / self.processors)), 8)
    wanted = math.min(waves * self.processors / segments, span / 4)
  end
  return math.max(math.floor(wanted), 1)
end

target.cpu = setmetatable({
  processors = 16,
  has_own_kernels = true,
  has_float8 = false,
  has_error_flag = false,
  launch_price = 2 ^ 12,
  work_price = 16,
  widest_held = math.huge,
  largest_stored_mask = 2 ^ 20,
  takes_formulas = false,
}, Target)

---@param fields table those in which GPUs differ
---@return Target
local function gpu(fields)
  fields.has_error_flag, fields.takes_formulas, fields.largest_stored_mask = true, true, 0
  fields.launch_price, fields.work_price = 2 ^ 22, 1
  fields.widest_held = 8 * fields.most_threads
  return setmetatable(fields, Target)
end

local gpus = {} ---@type table<string, Target>
local USUAL_PROCESSORS = { [80] = 108, [90] = 132 }

---@param capability integer
---@param processors integer? those of the best-known card, by default
---@return Target
function target.gpu(capability, processors)
  processors = processors or USUAL_PROCESSORS[capability] or 128
  local key = capability .. " " .. processors
  gpus[key] = gpus[key]
    or gpu {
      dialect = "cuda",
      capability = capability,
      processors = processors,
      warp = 32,
      most_threads = 1024,
      most_blocks = 2 ^ 31 - 1,
      has_own_kernels = true,
      least_special = 0,
      has_float8 = capability >= FIRST_WITH_FLOAT8,
    }
  return gpus[key]
end

---@param shaders ShaderLimits
---@param processors integer
---@return Target
function target.glsl(shaders, processors)
  return gpu {
    dialect = "glsl",
    shaders = shaders,
    processors = processors,
    warp = math.max(shaders.warp, 32),
    most_threads = math.min(2 ^ math.floor(math.log(shaders.most_threads, 2)), 1024),
    most_blocks = shaders.most_blocks,
    has_own_kernels = false,
    least_special = 1024,
    has_float8 = true,
  }
end

local by_device = { cpu = target.cpu } ---@type table<string, Target>

---@param device string
---@return Target
function target.of(device)
  if not by_device[device] then
    local shaders, _, _, capability, _, processors =
      capabilities(device).shaders, core.describe(device)
    by_device[device] = shaders and target.glsl(shaders, processors)
      or target.gpu(capability, processors)
  end
  return by_device[device]
end

---@param views (View|false)[]
---@param count integer of them to look at
---@param chosen Target
---@return boolean
local function are_plain(views, count, chosen)
  for i = 1, count do
    local v = views[i]
    if
      v
      and (
        v.dtype ~= v.buffer.dtype
        or v.buffer.is_misaligned and chosen.has_own_kernels
        or v.dtype:find "^float8" and not chosen.has_float8
        or view.count(v) == 0
      )
    then
      return false
    end
  end
  return true
end

---@param s Step
---@param chosen Target
---@return boolean
local function has_plain_operands(s, chosen) -- a norm's gradient has an empty second output if it has no weight
  return are_plain(s.inputs, #s.inputs, chosen)
    and are_plain(s.outputs, math.min(#s.outputs, 1), chosen)
end

---@param chosen Target? for every device
---@return fun(s: Step): Target? target_of gives none for a step that only its own kernel can run
---@return fun(device: string): Target
function target.chooser(chosen)
  local function of_device(device) return chosen or target.of(device) end
  local function of_step(s)
    local found = of_device(s.device)
    return has_plain_operands(s, found) and found or nil
  end
  return of_step, of_device
end

return target
