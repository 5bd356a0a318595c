-- What libsndfile does not tell of a file: whether it is all there. It shortens a WAV file's sound
-- to what the file holds, without a word.
local binary = require "neap.io.binary"

local MOST_CHUNKS = 4096

local OTHERS = {
  ["^OggS"] = "Ogg",
  ["^\255[\224-\255]"] = "MP3 or AAC",
  ["^....ftyp"] = "MP4",
  ["^\26\69\223\163"] = "WebM",
  ["^FORM....AIF"] = "AIFF",
}

---Whether this is a size that a program writes to a pipe, where it cannot go back and put the real
---one: ffmpeg's, arecord's, GStreamer's, or sox's, which is rounded down to whole frames.
---@param size integer
---@param frame integer bytes in one sample of every channel
---@return boolean
local function is_placeholder(size, frame)
  local sox = 0x7FFFF000
  return size == 2 ^ 32 - 1
    or size == 2 ^ 31
    or size == 2 ^ 31 - 1
    or size == 0x7FFF0000
    or size == sox
    or size == sox - sox % frame
end

---@class neap.SoundStream the samples of a WAV file whose header gives no length
---@field offset integer
---@field bytes integer
---@field is_big_endian boolean

---@param reader neap.Reader
---@param kind string RIFF, RIFX or RF64
---@return neap.SoundStream?
local function measure_wav(reader, kind)
  local function number(offset, size)
    local bytes = reader:range(offset, size):string(size)
    return binary.number(kind == "RIFX" and bytes:reverse() or bytes, 0, size)
  end
  local at, frame, long_size = 12, 1, nil
  for _ = 1, MOST_CHUNKS do
    local name, size = reader:range(at, 4):string(4), number(at + 4, 4)
    at = at + 8
    if name == "fmt " then frame = math.max(number(at + 12, 2), 1) end
    if name == "ds64" and kind == "RF64" then long_size = number(at + 8, 8) end
    if name == "data" then
      local left, stated = reader.size - at, number(4, 4) + 8
      size = long_size or size
      -- A size of 0 is true only if the header knows of what follows.
      local is_unknown = size == 0 and left > 0 and stated ~= reader.size
        or not long_size and is_placeholder(size, frame) and stated ~= reader.size
      if is_unknown then return { offset = at, bytes = left, is_big_endian = kind == "RIFX" } end
      if size > left then reader:expect_size(size, left) end
      return nil
    end
    at = at + size + size % 2
  end
  reader:fail("it is over the limit of %d chunks before the sound", MOST_CHUNKS)
end

---Raises unless the file is FLAC, or a whole WAV.
---@param reader neap.Reader
---@return neap.SoundStream?
return function(reader)
  if reader.size == 0 then reader:fail "it is empty" end
  local start = reader:string(math.min(reader.size, 12))
  local kind = start:match "^(RIF[FX])....WAVE" or start:match "^(RF64)....WAVE"
  if kind then return measure_wav(reader, kind) end
  if start:find "^ID3......." then -- a tag, whose size has 7 bits to a byte
    local a, b, c, d = start:byte(7, 10)
    start = reader:range(10 + ((a * 128 + b) * 128 + c) * 128 + d, 4):string(4)
  end
  if start:find "^fLaC" then return nil end
  for pattern, name in pairs(OTHERS) do
    if start:find(pattern) then reader:fail("it is %s; convert it to WAV or FLAC", name) end
  end
  reader:fail "it is not WAV or FLAC"
end
