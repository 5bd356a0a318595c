-- Files that Pillow has decoded, and pieces of JPEG and PNG, for specs.
local core = require "neap.core"
local neap = require "neap"

local pictures = {}

-- By name: the bytes of files, Pillow's pixels, and torchvision's resizing of "RGB-37-2-True".
-- spec/interop/images.py writes them.
function pictures.fixture()
  local parts = { file = {}, pixels = {}, resized = {} }
  for key, x in pairs(neap.load "spec/fixtures/pictures.safetensors") do
    local part, name = key:match "(%a+) (.*)"
    parts[part][name] = part == "file" and x:to_bytes() or x
  end
  return parts
end

function pictures.noise(...) return neap.randint(0, 255, { ... }, { dtype = "uint8" }) end

function pictures.big_endian(number, bytes)
  local text = ""
  for i = bytes - 1, 0, -1 do
    text = text .. string.char(math.floor(number / 256 ^ i) % 256)
  end
  return text
end

function pictures.chunk(name, body)
  local crc = core.crc32(name .. body, 0)
  return pictures.big_endian(#body, 4) .. name .. body .. pictures.big_endian(crc, 4)
end

function pictures.tiff(orientation, mark)
  local text = mark
  for i, number in ipairs { 42, 8, 1, 0x112, 3, 1, orientation, 0, 0 } do
    local field = pictures.big_endian(number, (i == 2 or i == 6 or i == 9) and 4 or 2)
    text = text .. (mark == "II" and field:reverse() or field)
  end
  return text
end

function pictures.with_exif(jpeg, tiff)
  local segment = "\255\225" .. pictures.big_endian(#tiff + 8, 2) .. "Exif\0\0" .. tiff
  return jpeg:sub(1, 2) .. segment .. jpeg:sub(3)
end

function pictures.assert_same(wanted, got, what)
  local function layout(x) return ("%s [%s]"):format(x.dtype, table.concat(x.shape, ", ")) end
  if layout(wanted) ~= layout(got) or not wanted:eq(got):all():item() then
    error(("%s: %s differs from %s"):format(what or "the picture", layout(got), layout(wanted)), 2)
  end
end

return pictures
