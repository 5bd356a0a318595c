-- Changes the rate of sound, through libsoxr at its "high quality".
local blocks = require "neap.audio.blocks"
local check = require "neap.base.check"
local core = require "neap.core"
local ffi = require "ffi"
local libraries = require "neap.base.libraries"
local tracing = require "neap.base.tracing"

ffi.cdef [[
  void *neap_soxr_create(double from, double to, unsigned channels, const char **error,
                         const void *io, const void *quality, const void *runtime) __asm__("soxr_create");
  const char *neap_soxr_process(void *state, const float *data, size_t samples, size_t *used,
                                float *out, size_t capacity, size_t *made) __asm__("soxr_process");
  double neap_soxr_delay(void *state) __asm__("soxr_delay");
  void neap_soxr_delete(void *state) __asm__("soxr_delete");
]]

local resample = {}

local NAME, MOST_RATIO = "audio.resample", 256

---@param values number in the sound as it is
---@param from integer
---@param to integer
---@return string? cause if that is past a limit
function resample.find_excess(values, from, to)
  if math.max(from / to, to / from) > MOST_RATIO then
    return ("%.0f Hz and %.0f Hz are over the limit of %d times apart"):format(from, to, MOST_RATIO)
  elseif values * to / from > blocks.MOST_VALUES then
    return "the sound would be over the limit of 2^30 samples"
  end
end

---@param source neap.SoundBlocks
---@param channels integer
---@param from integer
---@param to integer
---@return neap.SoundBlocks
function resample.blocks(source, channels, from, to)
  if from == to then return source end
  local soxr, problem = libraries.open(NAME, "libsoxr"), ffi.new "const char *[1]"
  local state = soxr.neap_soxr_create(from, to, channels, problem, nil, nil, nil)
  if state == nil then check.fail(NAME, "%s", ffi.string(problem[0])) end
  state = ffi.gc(state, soxr.neap_soxr_delete)
  local made = ffi.new "size_t[1]"
  return function()
    if not state then return nil end
    local block = source()
    local samples = block and #block or 0
    -- The output has space for all that is owed, so one call with no input drains the filter.
    local out = blocks.new(math.ceil(samples * to / from + soxr.neap_soxr_delay(state)) + 1, channels)
    local data = block and blocks.pointer(block)
    local cause = soxr.neap_soxr_process(state, data, samples, nil, blocks.pointer(out), #out, made)
    if cause ~= nil then check.fail(NAME, "%s", ffi.string(cause)) end
    if not block then
      soxr.neap_soxr_delete(ffi.gc(state, nil))
      state = nil
    end
    return out:narrow(1, 1, tonumber(made[0]))
  end
end

---@param x Tensor [..., samples]
---@param from integer
---@param to integer
---@return Tensor
function resample.tensor(x, from, to)
  blocks.check_float(NAME, x)
  if from == to then return x:to("float32"):clone() end
  if tracing.current then check.fail(NAME, "a function given to compile cannot resample") end
  if x.requires_grad then check.fail(NAME, "resampling has no gradient; pass x:detach()") end
  local excess = resample.find_excess(x:numel(), from, to)
  if excess then check.fail(NAME, "%s", excess) end
  local shape = { unpack(x.shape) }
  shape[#shape] = math.floor(x:size(-1) * to / from + 0.5)
  if x:numel() == 0 then return core.ops.empty("float32", x.device, shape) end
  local rows, results = x:reshape(-1, x:size(-1)), {}
  for i = 1, #rows do
    results[i] = blocks.join(resample.blocks(blocks.of(rows:narrow(1, i, 1)), 1, from, to), 1)
  end
  shape[#shape] = results[1]:size(2)
  local joined = #results == 1 and results[1] or require("neap.ops").cat(results)
  return joined:view(shape):to(x.device)
end

return resample
