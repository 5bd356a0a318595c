-- Damages pictures and preprocessor_config.json at random. Each must then load, or be refused by
-- name, and quickly.
-- usage: luajit spec/fuzz/image.lua [rounds] [seed]
local files = require "spec.support.files"
local fuzz = require "spec.support.fuzz"
local lfs = require "lfs"
local neap = require "neap"
local pictures = require "spec.support.pictures"

local PIECES =
  { "\0", "\1", "\255", "\255\255\255\255", "\0\0\0\0", "\255\217", "\255\192", "\255\201" }
local VALUES =
  { "null", "true", "false", "0", "-1", "3", "0.5", "1e300", '"a"', "[]", "{}", "[2, 9]" }
local CONFIG = [[{"image_processor_type": "%sImageProcessor", "size": {"shortest_edge": 9},
  "crop_pct": 0.9, "do_center_crop": true, "crop_size": 8, "resample": 3, "do_resize": true,
  "rescale_factor": 0.1, "image_mean": 0, "image_std": [1, 2, 3], "default_to_square": false}]]

local function any(list) return list[math.random(#list)] end

local function damage(bytes)
  local at, kind =
    math.random(math.max(math.min(#bytes, any { 64, 256, #bytes }), 1)), math.random(20)
  if kind == 1 then return bytes:sub(1, at) end
  local piece = kind < 12 and string.char(math.random(0, 255)) or any(PIECES)
  local removed = math.random(8) == 1 and math.random(0, 8) or #piece
  return bytes:sub(1, at - 1) .. piece .. bytes:sub(at + removed)
end

-- Mends a PNG's checksums, so that the damage gets past them.
local function resealed(bytes)
  local parts, at = { bytes:sub(1, 8) }, 9
  while bytes:find "^\137PNG" and at + 11 <= #bytes do
    local length = bytes:byte(at + 2) * 256 + bytes:byte(at + 3)
    parts[#parts + 1] =
      pictures.chunk(bytes:sub(at + 4, at + 7), bytes:sub(at + 8, at + 7 + length))
    at = at + 12 + length
  end
  return table.concat(parts) .. bytes:sub(at)
end

math.randomseed(fuzz.SEED)
local folder, good = files.make_folder(), pictures.fixture().file
good.turned = pictures.with_exif(good["RGB-37-2-True"], pictures.tiff(7, "MM"))
local names, path = require("neap.base.check").sorted_keys(good), folder .. "class/x.png"
lfs.mkdir(folder .. "class")
files.write(path, "")
local set, x = neap.image.folder(folder), pictures.noise(4, 7, 12)

local function read_picture()
  local bytes = good[any(names)]
  for _ = 1, math.random(3) do
    bytes = damage(bytes)
  end
  files.write(path, math.random(4) == 1 and bytes or resealed(bytes))
  local mode = any { "gray", "gray_alpha", "rgb", "rgba" }
  if math.random(2) == 1 then return neap.image.load(path, { mode = mode }) end
  return set:batches(1, { math.random(40), math.random(40) }, {
    mode = mode,
    flip = true,
    crop = any { "center", "random", "none" },
    interpolation = any { "nearest", "bilinear", "bicubic", "lanczos" },
  })()
end

local function read_config()
  local text = CONFIG:format(any { "ViT", "DeiT", "ConvNext", "CLIP" })
  text = text:gsub(": [^,[{}]+", function() return math.random(8) == 1 and ": " .. any(VALUES) end)
  files.write(folder .. "preprocessor_config.json", math.random(8) == 1 and damage(text) or text)
  return neap.image.preprocessor(folder)(x)
end

fuzz.run(
  "image",
  folder,
  function(round) return round % 8 == 0 and read_config or read_picture, folder end
)
