-- Damages good sound files and configs at random. Each must then load, or be refused by name, and
-- quickly.
-- usage: luajit spec/fuzz/audio.lua [rounds] [seed]
local files = require "spec.support.files"
local fuzz = require "spec.support.fuzz"
local neap = require "neap"

local binary = require "neap.io.binary"

local PIECES =
  { "\0", "\255", "\255\255\255\255", "\0\0\0\0", "\0\240\255\127", "\254\255", "\17\0" }
for piece in ("RIFX RF64 ds64 data fact LIST fLaC ID3 0 9 -1 1e300 .5 null true [] {}"):gmatch "%S+" do
  table.insert(PIECES, piece)
end

local CONFIG = [[{"feature_extractor_type":"WhisperFeatureExtractor","chunk_length":1,"n_fft":64,
"feature_size":8,"hop_length":160,"sampling_rate":8000,"padding_value":0.0,"dither":0.0}]]

local function damage(bytes)
  local reach = math.min(#bytes, ({ 48, 128, #bytes })[math.random(3)]) -- headers come first
  local at, kind = math.random(math.max(reach, 1)), math.random(12)
  if kind == 1 then return bytes:sub(1, at) end
  local piece = kind < 8 and string.char(math.random(0, 255)) or PIECES[math.random(#PIECES)]
  local removed = math.random(8) == 1 and math.random(0, 8) or #piece
  return bytes:sub(1, at - 1) .. piece .. bytes:sub(at + removed)
end

local function load(path)
  local rate = math.random(3) == 1 and 16000 or nil
  neap.audio.load(path, { rate = rate, mono = math.random(2) == 1 }):clone()
end

local function prepare(path) neap.audio.preprocessor(path:match ".*/")(neap.zeros(0)) end

-- Each is a file's name, its bytes, and the function that reads it.
local function samples(folder)
  local function saved(name, encoding)
    neap.audio.save(folder .. name, neap.rand(2, 5000) - 0.5, 8000, { encoding = encoding })
    return files.read(folder .. name)
  end
  local wav, flac = saved("x.wav", "int16"), saved("x.flac", "int24")
  local ds64 = "ds64" .. binary.pack("48884", 28, #wav + 28, #wav - 44, 5000, 0)
  return {
    { "x.wav", wav, load },
    { "float.wav", saved("x.wav", "float32"), load },
    {
      "piped.wav",
      wav:sub(1, 4) .. "\255\255\255\255" .. wav:sub(9, 40) .. "\255\255\255\255" .. wav:sub(45),
      load,
    },
    { "long.wav", "RF64\255\255\255\255WAVE" .. ds64 .. wav:sub(13), load },
    { "x.flac", flac, load },
    { "piped.flac", flac:sub(1, 22) .. "\0\0\0\0" .. flac:sub(27), load },
    { "preprocessor_config.json", CONFIG, prepare },
  }
end

math.randomseed(fuzz.SEED)
neap.seed(fuzz.SEED)
local folder = files.make_folder()
local all = samples(folder)
for _, sample in ipairs(all) do
  sample[3](files.write(folder .. sample[1], sample[2]))
end
fuzz.run("audio", folder, function(round)
  local name, bytes, read = unpack(all[round % #all + 1])
  for _ = 1, math.random(3) do
    bytes = damage(bytes)
  end
  return read, files.write(folder .. name, bytes)
end)
