-- Sound on its way to or from a library, which takes it a block at a time: float32 on the CPU, as
-- [samples, channels].
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local ffi = require "ffi"

local blocks = { VALUES = 2 ^ 18, MOST_VALUES = 2 ^ 30, MOST_CHANNELS = 1024 }

---@alias neap.SoundBlocks fun(): Tensor? the next block, or nil at the end

---@param samples integer
---@param channels integer
---@return Tensor uninitialised
function blocks.new(samples, channels) return core.ops.empty("float32", "cpu", samples, channels) end

---@param block Tensor
---@return ffi.cdata*
function blocks.pointer(block) return ffi.cast("float *", core.address(block)) end

---Integers are refused, since nothing says what their full scale is.
---@param caller string
---@param x Tensor
function blocks.check_float(caller, x)
  if not dtype.is_float(x.dtype) or x.ndim == 0 then
    local format = "needs floats with samples as the last dimension, not %s %s"
    check.fail(caller, format, x.dtype, check.shape_text(x.shape))
  end
end

---@param caller string
---@param x Tensor [samples] or [channels, samples]
---@return Tensor [channels, samples]
function blocks.with_channels(caller, x)
  blocks.check_float(caller, x)
  if x.ndim == 1 then return x:unsqueeze(1) end
  if x.ndim > 2 or #x == 0 or #x > blocks.MOST_CHANNELS then
    local format = "needs [samples] or [channels, samples], with 1 to %d channels, not %s"
    check.fail(caller, format, blocks.MOST_CHANNELS, check.shape_text(x.shape))
  end
  return x
end

---@param x Tensor [channels, samples]
---@return neap.SoundBlocks
function blocks.of(x)
  local done, samples, step = 0, x:size(2), math.ceil(blocks.VALUES / #x)
  return function()
    if done == samples then return nil end
    local count = math.min(step, samples - done)
    done = done + count
    return x:detach():narrow(2, done - count + 1, count):t():to("float32"):contiguous():to "cpu"
  end
end

---@param source neap.SoundBlocks
---@param channels integer
---@return Tensor [channels, samples]
function blocks.join(source, channels)
  local mark, parts = core.mark(), { blocks.new(0, channels) }
  repeat
    local block = core.keep(core.mark(), source())
    parts[#parts + 1] = block
  until not block
  local samples, done = 0, 0
  for _, part in ipairs(parts) do
    samples = samples + #part
  end
  local x = core.ops.empty("float32", "cpu", channels, samples)
  for _, part in ipairs(parts) do
    if #part > 0 then x:narrow(2, done + 1, #part):copy_(part:t()) end
    done = done + #part
  end
  return core.keep(mark, x)
end

return blocks
