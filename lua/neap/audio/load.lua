-- Reads WAV and FLAC. Each block is mixed and resampled as it is decoded, so memory follows the
-- result, and never the header.
local blocks = require "neap.audio.blocks"
local check = require "neap.base.check"
local ffi = require "ffi"
local file = require "neap.io.file"
local measure = require "neap.audio.container"
local resample = require "neap.audio.resample"
local sndfile = require "neap.audio.sndfile"
local tracing = require "neap.base.tracing"

local NAME = "audio.load"
local READ, SET_RAW_START = 0x10, 0x1090
local RAW, LITTLE, BIG, ENCODINGS, FIRST_MPEG = 0x40000, 0x10000000, 0x20000000, 0x10000, 0x80
local UNKNOWN, MOST_DECODED = 2 ^ 62, 2 ^ 32

---Bytes in a sample, by libsndfile's code: integers, floats, µ-law and A-law.
local WIDTHS = { 1, 2, 3, 4, 1, 4, 8, [0x10] = 1, [0x11] = 1 }

---@class neap.SoundDecoder
---@field reader neap.Reader
---@field library any
---@field info any
---@field sound ffi.cdata*?
---@field samples number? in each channel, if the file says
local Decoder = {}
Decoder.__index = Decoder

function Decoder:close()
  if self.sound then self.library.neap_sf_close(self.sound) end
  self.sound = nil
end

function Decoder:open()
  local path = self.reader.path
  self:close()
  -- To the library, "-" is the standard input.
  local sound = self.library.neap_sf_open(path == "-" and "./-" or path, READ, self.info)
  if sound == nil then self.reader:fail("it is damaged: %s", sndfile.cause(self.library)) end
  local samples = tonumber(self.info.frames)
  self.sound, self.samples = sound, samples < UNKNOWN and samples or nil
  if self.info.format % ENCODINGS >= FIRST_MPEG then
    self.reader:fail "it holds MP3; convert it to plain WAV or FLAC"
  end
end

---Opens the file again as bare samples, which go on to its end whatever the header says.
---@param stream neap.SoundStream
function Decoder:open_stream(stream)
  local encoding = self.info.format % ENCODINGS
  if not WIDTHS[encoding] then self.reader:fail "it is compressed, and its header gives no length" end
  local frame = WIDTHS[encoding] * self.info.channels
  local spare = stream.bytes % frame
  local is_padded = spare == 1 and stream.bytes % 2 == 0
  if spare > 0 and not is_padded then self.reader:fail "it is cut short, in the middle of a sample" end
  self.info.format = RAW + encoding + (stream.is_big_endian and BIG or LITTLE)
  self:open()
  self.library.neap_sf_command(self.sound, SET_RAW_START, ffi.new("int64_t[1]", stream.offset), 8)
  self.library.neap_sf_seek(self.sound, 0, 0)
  self.samples = (stream.bytes - spare) / frame
end

---@param rate integer
---@param is_mono boolean
---@return neap.SoundBlocks
function Decoder:blocks(rate, is_mono)
  local reader, library, channels, done = self.reader, self.library, self.info.channels, 0
  local function check_limits(samples)
    local excess = resample.find_excess(samples * (is_mono and 1 or channels), self.info.rate, rate)
    if excess then reader:fail("%s", excess) end
    if samples * channels > MOST_DECODED then reader:fail "it is over the limit of 2^32 samples" end
  end
  check_limits(self.samples or 0)
  return function()
    local wanted = math.min(math.ceil(blocks.VALUES / channels), (self.samples or UNKNOWN) - done)
    if wanted == 0 then return nil end
    local block = blocks.new(wanted, channels)
    local count = tonumber(library.neap_sf_read(self.sound, blocks.pointer(block), wanted))
    if library.neap_sf_error(self.sound) ~= 0 then
      reader:fail("it is damaged or cut short: %s", sndfile.cause(library, self.sound))
    end
    done = done + count
    if count < wanted and self.samples then
      reader:fail("it is cut short: its header describes %.0f samples, not %.0f", self.samples, done)
    end
    if count == 0 then return nil end
    check_limits(done)
    block = block:narrow(1, 1, count)
    return is_mono and channels > 1 and block:mean(2, { keepdim = true }) or block
  end
end

---@param stream neap.SoundStream?
---@param options { rate: integer?, mono: boolean }
---@return Tensor, integer
function Decoder:decode(stream, options)
  self:open()
  if stream then self:open_stream(stream) end
  local rate, channels = options.rate or self.info.rate, options.mono and 1 or self.info.channels
  local source = resample.blocks(self:blocks(rate, options.mono), channels, self.info.rate, rate)
  return blocks.join(source, channels), rate
end

---@param path string
---@param options { rate: integer?, mono: boolean }
---@return Tensor, integer
return function(path, options)
  if tracing.current then check.fail(NAME, "a function given to compile cannot read a file") end
  return file.read(NAME, path, function(reader)
    local stream, info = measure(reader), ffi.new "neap_sf_info_t"
    local decoder = setmetatable({ reader = reader, library = sndfile.open(NAME), info = info }, Decoder)
    local ok, x, rate = pcall(decoder.decode, decoder, stream, options)
    decoder:close()
    return check.conclude(ok, x, rate)
  end)
end
