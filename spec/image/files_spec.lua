local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local pictures = require "spec.support.pictures"

local image, same, big_endian = neap.image, pictures.assert_same, pictures.big_endian

describe("picture files", function()
  local fixture, folder = pictures.fixture(), nil
  local jpeg, png = fixture.file["RGB-37-2-True"], fixture.file["6-8-False-False"]
  before_each(function()
    neap.seed(1)
    folder = files.make_folder()
  end)
  after_each(function() files.remove_folder(folder) end)

  it("give Pillow's pixels, whatever they are named", function()
    for name, bytes in pairs(fixture.file) do
      same(fixture.pixels[name], image.decode(bytes), name)
      same(fixture.pixels[name], image.load(files.write(folder .. "é.gif", bytes)), name)
    end
  end)

  it("are converted to a mode", function()
    local x = neap.tensor({ 255, 10, 100, 7 }, { dtype = "uint8" }):reshape(4, 1, 1)
    local function converted(channels, mode)
      image.save(folder .. "x.png", x:narrow(1, 1, channels))
      return image.load(folder .. "x.png", { mode = mode }):flatten():totable()
    end
    assert.same({ 94 }, converted(4, "gray"))
    assert.same({ 94, 7 }, converted(4, "gray_alpha"))
    assert.same({ 255, 10, 100 }, converted(4, "rgb"))
    assert.same({ 255, 10, 100, 255 }, converted(3, "rgba"))
    assert.same({ 255, 255, 255, 10 }, converted(2, "rgba"))
    assert.same({ 255, 255, 255 }, converted(2, "rgb"))
    expect.error(function() converted(3, "L") end, "load: mode is 'L'", "gray_alpha")
  end)

  it("are turned upright by EXIF data of either byte order", function()
    local function turns(x)
      local t = x:transpose(2, 3)
      return {
        x,
        x:flip(3),
        x:flip { 2, 3 },
        x:flip(2),
        t,
        t:flip(3),
        t:flip { 2, 3 },
        t:flip(2),
        x,
      }
    end
    local of_jpeg, of_png = turns(image.decode(jpeg)), turns(image.decode(png))
    for orientation = 1, 9 do
      for mark, at in pairs { II = 33, MM = #png - 12 } do
        local tiff = pictures.tiff(orientation, mark)
        same(of_jpeg[orientation], image.decode(pictures.with_exif(jpeg, tiff)))
        local bytes = png:sub(1, at) .. pictures.chunk("eXIf", tiff) .. png:sub(at + 1)
        same(of_png[orientation], image.decode(bytes))
      end
    end
    same(of_jpeg[1], image.decode(pictures.with_exif(jpeg, "MM\0*\255\255\255\255")))
  end)

  it("are refused when cut anywhere", function()
    for _, bytes in ipairs { jpeg, png, fixture.file.extraneous:sub(1, -5) } do
      for size = 4, #bytes - 1 do
        expect.error(function() image.decode(bytes:sub(1, size)) end, "decode: it is cut short")
      end
    end
  end)

  it("are refused when damaged inside", function()
    local plain = fixture.file["CMYK-37--1-False"]
    for _, bytes in ipairs {
      plain:sub(1, -500) .. "\255\217",
      png:sub(1, 199) .. string.char(255 - png:byte(200)) .. png:sub(201),
    } do
      expect.error(function() image.decode(bytes) end, "it cannot be decoded")
    end
  end)

  it("are refused when a header asks for too much, or for more than the file can hold", function()
    for side, cause in pairs { [60000] = "over the limit of 2^28 pixels", [16000] = "cut short" } do
      local header = pictures.chunk("IHDR", big_endian(side, 4):rep(2) .. png:sub(25, 29))
      local at = jpeg:find "\255\194" + 4
      expect.error(function() image.decode(png:sub(1, 8) .. header .. png:sub(34)) end, cause)
      local bytes = jpeg:sub(1, at) .. big_endian(side, 2):rep(2) .. jpeg:sub(at + 5)
      expect.error(function() image.decode(bytes) end, cause)
    end
  end)

  it("are named in errors, at the caller's line", function()
    for bytes, cause in pairs {
      [""] = "it is empty",
      ["<html>"] = "neither a JPEG nor a PNG",
      RIFF1234WEBP = "looks like WebP",
    } do
      local path = files.write(folder .. "x.jpg", bytes)
      expect.error(function() image.load(path) end, "files_spec.lua", "load: " .. path, cause)
    end
    expect.error(function() image.load(folder) end, "is a folder")
    expect.error(function() image.load(folder .. "none") end, folder .. "none: No such file")
    local compiled = neap.compile(function() return image.decode(png) end)
    expect.error(compiled, "compile cannot read a file")
  end)

  it("are written as PNG without loss, from any layout", function()
    for channels = 1, 4 do
      local x = pictures.noise(300, 5, channels):permute(3, 2, 1)
      image.save(folder .. "x.PNG", x)
      same(x, image.load(folder .. "x.PNG"))
    end
  end)

  it("are written as JPEG, more closely at a higher quality", function()
    local x = image.resize(pictures.noise(3, 3, 3), 96)
    local function loss(y, quality)
      image.save(folder .. "x.jpg", y, { quality = quality })
      return (image.load(folder .. "x.jpg"):to "float32" - y):abs():mean():item()
    end
    for _, y in ipairs { x, x:narrow(1, 1, 1) } do
      assert.is_true(loss(y, 98) < 1.5 and loss(y, 10) > 2)
    end
  end)

  it("stay as they were when a save is refused", function()
    local path, x = files.write(folder .. "x.jpg", "old"), pictures.noise(3, 2, 2)
    expect.error(function() image.save(path, pictures.noise(4, 2, 2)) end, path, "no alpha")
    expect.error(function() image.save(path, pictures.noise(1, 1, 70000)) end, path, "65500")
    expect.error(function() image.save(path, pictures.noise(3, 0, 2)) end, "no pixels")
    expect.error(function() image.save(path, x:to "float32") end, "must be uint8")
    expect.error(function() image.save(path, x, { quality = 101 }) end, "1 to 100")
    expect.error(function() image.save(folder .. "x.bmp", x) end, "must end in")
    assert.same({ "x.jpg" }, files.list(folder))
    assert.equal("old", files.read(path))
  end)
end)
