-- The inputs and attributes of the `launch` op; see src/ops/variants.h.
local launch = {}

---@class LaunchArgument
---@field kind "read"|"tiled"|"written"|"int32"|"int64"|"float32"|"float64"|"error_flag"|string
---@field value any a number, or for the first three kinds, what stands for a tensor

local KINDS = {
  read = 0,
  tiled = 1,
  written = 2,
  int32 = 3,
  int64 = 4,
  float32 = 5,
  float64 = 6,
  error_flag = 7,
}

launch.MOST_ARGUMENTS = 32

---@class Grid
---@field blocks integer[]
---@field threads integer[]
---@field shared integer? bytes
---@field starts_early boolean? see kernels/device/early.cuh

---@param kernel integer from `core.compile`
---@param grid Grid
---@param arguments LaunchArgument[]
---@return any[] inputs
---@return number[] attrs
---@return boolean[] is_written for each input
function launch.encode(kernel, grid, arguments)
  local inputs, attrs, is_written = {}, { kernel }, {}
  for axis = 1, 3 do
    attrs[1 + axis], attrs[4 + axis] = grid.blocks[axis] or 1, grid.threads[axis] or 1
  end
  attrs[8], attrs[9] = grid.shared or 0, grid.starts_early and 1 or 0
  for i, argument in ipairs(arguments) do
    local kind, value = KINDS[argument.kind], argument.value
    if kind <= KINDS.written then
      inputs[#inputs + 1], is_written[#inputs + 1], value = value, kind == KINDS.written, #inputs
    end
    attrs[8 + 2 * i], attrs[9 + 2 * i] = kind, value
  end
  return inputs, attrs, is_written
end

---Adds arguments to a template's attributes; see `start_template` in kernels/cuda/jit.cuh.
---@param attrs number[]
---@param arguments LaunchArgument[]
---@param inputs any[] among which are those that the arguments stand for
function launch.append(attrs, arguments, inputs)
  local place_of = {}
  for i, input in ipairs(inputs) do
    place_of[input] = i - 1
  end
  for _, argument in ipairs(arguments) do
    local kind, at = KINDS[argument.kind], #attrs
    attrs[at + 1], attrs[at + 2] =
      kind, kind <= KINDS.written and place_of[argument.value] or argument.value
  end
end

return launch
