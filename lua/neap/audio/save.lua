-- Writes WAV and FLAC. libsndfile writes through callbacks into io/file, which makes it atomic.
local blocks = require "neap.audio.blocks"
local check = require "neap.base.check"
local core = require "neap.core"
local ffi = require "ffi"
local file = require "neap.io.file"
local sndfile = require "neap.audio.sndfile"
local tracing = require "neap.base.tracing"

local NAME = "audio.save"
local WRITE, SET_PEAK_CHUNK, SET_CLIPPING = 0x20, 0x1050, 0x10C0
local MOST_WAV_BYTES, MOST_RATE, MOST_FLAC_CHANNELS = 2 ^ 32 - 2 ^ 16, 2 ^ 20 - 1, 8

local BYTES = { int16 = 2, int24 = 3, int32 = 4, float32 = 4 }
---libsndfile's codes.
local FORMATS = {
  [".wav"] = { int16 = 0x10002, int24 = 0x10003, int32 = 0x10004, float32 = 0x10006 },
  [".flac"] = { int16 = 0x170002, int24 = 0x170003 },
}

---The file being written. Callbacks are never freed, so one set serves every call.
---@type { writer: neap.Writer, at: number, size: number, problem: any }
local target

local callbacks = ffi.new("neap_sf_io_t", {
  size = function() return target.size end,
  tell = function() return target.at end,
  read = function() return 0 end,
  seek = function(offset, whence)
    target.at = tonumber(offset) + select(whence + 1, 0, target.at, target.size)
    return target.at
  end,
  write = function(data, bytes) -- an error must not pass through the library
    local ok, problem = pcall(target.writer.string, target.writer, ffi.string(data, bytes), target.at)
    if not ok then
      target.problem = problem
      return 0
    end
    target.at = target.at + tonumber(bytes)
    target.size = math.max(target.size, target.at)
    return bytes
  end,
})

---@param library any
---@param sound ffi.cdata*
---@param x Tensor
---@param is_float boolean
local function write_blocks(library, sound, x, is_float)
  library.neap_sf_command(sound, SET_CLIPPING, nil, 1)
  library.neap_sf_command(sound, SET_PEAK_CHUNK, nil, 0) -- it holds the time of day
  local mark = core.mark()
  for block in blocks.of(x) do
    if not is_float and block:isnan():any():item() then target.writer:fail "the sound holds NaN" end
    if library.neap_sf_write(sound, blocks.pointer(block), #block) ~= #block then
      target.writer:fail("%s", sndfile.cause(library, sound))
    end
    core.keep(mark)
  end
end

---@param writer neap.Writer
---@param x Tensor
---@param info ffi.cdata*
---@param is_float boolean
local function write(writer, x, info, is_float)
  local library = sndfile.open(NAME)
  target = { writer = writer, at = 0, size = 0 }
  local sound = library.neap_sf_open_virtual(callbacks, WRITE, info, nil)
  if sound == nil then writer:fail("%s", sndfile.cause(library)) end
  local ok, problem = pcall(write_blocks, library, sound, x, is_float)
  library.neap_sf_close(sound)
  check.conclude(ok and not target.problem, target.problem or problem)
end

-- Compiled code cannot be called back from C.
jit.off(write_blocks)
jit.off(write)

---@param path string
---@param x Tensor
---@param rate integer
---@param options { encoding: string }
return function(path, x, rate, options)
  local function fail(format, ...) check.fail(NAME, "%s: " .. format, path, ...) end
  local ending, encoding = (path:match "%.%a+$" or ""):lower(), options.encoding
  local formats = FORMATS[ending] or fail "the name must end in .wav or .flac"
  if tracing.current then fail "a function given to compile cannot write a file" end
  if not formats[encoding] then
    fail("encoding must be one of %s, not %s", check.key_list(formats), check.describe(encoding))
  end
  x = blocks.with_channels(NAME, x)
  if rate > MOST_RATE then fail("the rate is over the limit of %d", MOST_RATE) end
  if ending == ".wav" and x:numel() * BYTES[encoding] > MOST_WAV_BYTES then
    fail "WAV holds under 4 GiB; save it as FLAC"
  elseif ending == ".flac" and (#x > MOST_FLAC_CHANNELS or x:numel() == 0) then
    fail("FLAC holds 1 to 8 channels and at least one sample, not %s", check.shape_text(x.shape))
  end
  local info = ffi.new("neap_sf_info_t", { rate = rate, channels = #x, format = formats[encoding] })
  file.write(NAME, path, write, x, info, encoding == "float32")
end
