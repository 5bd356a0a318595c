local expect = require "spec.support.expect"
local neap = require "neap"
local pictures = require "spec.support.pictures"

local image, same, noise = neap.image, pictures.assert_same, pictures.noise

local function counted(height, width)
  return neap.arange(1, height * width):reshape(1, height, width)
end

local function copies(x, count) return x:unsqueeze(1):expand(count, -1, -1, -1) end

describe("transforms of pictures", function()
  before_each(function() neap.seed(1) end)

  it("resize to torchvision's bytes, alone, in a batch and compiled", function()
    local fixture = pictures.fixture()
    local x = fixture.pixels["RGB-37-2-True"]
    for name, wanted in pairs(fixture.resized) do
      local function resize(y) return image.resize(y, { 7, 60 }, { interpolation = name }) end
      same(wanted, resize(x), name)
      same(wanted, resize(copies(x, 2))[2], name)
      same(wanted, resize(x:permute(3, 2, 1):contiguous():permute(3, 2, 1)), name)
      same(wanted, neap.compile(resize)(x), name)
    end
    assert.same({ 3, 10, 14 }, image.resize(x, 10).shape)
  end)

  it("resize floats with antialiasing and gradients", function()
    expect.close(
      { { { 3 / 7, 4 / 7 } } },
      image.resize(neap.tensor { { { 0, 1, 0, 1 } } }, { 1, 2 })
    )
    local x = neap.rand(2, 1, 5, 3, { dtype = "float64", requires_grad = true })
    expect.close(x:interpolate { size = { 9, 7 }, mode = "bilinear" }, image.resize(x, { 9, 7 }))
    local function resize(y) return image.resize(y, { 2, 4 }, { interpolation = "bicubic" }) end
    assert.is_true(neap.gradcheck(resize, { x }))
  end)

  it("crop, pad and rotate", function()
    local x = counted(2, 4)
    assert.same({ { { 6, 7 } } }, image.crop(x, 2, 2, 1, 2):totable())
    assert.same({ { { 3 }, { 7 }, { 0 } } }, image.center_crop(x, { 3, 1 }):totable())
    assert.same(
      { 9, 5, 6, 7, 8, 9, 9 },
      image.pad(x, { 1, 0, 2, 0 }, { value = 9 })[1][2]:totable()
    )
    assert.same({ 1, 8, 6 }, image.pad(x, { 1, 3 }).shape)
    local y = noise(3, 5, 5)
    for _, name in ipairs { "nearest", "bilinear" } do
      local turned = image.rotate(copies(y, 2), neap.tensor { 90, 0 }, { interpolation = name })
      same(neap.stack({ y:transpose(2, 3):flip(2), y }, 1), turned)
    end
    assert.equal(77, image.rotate(y, 45, { value = 77 }):item(1, 1, 1))
    local large = noise(1, 801, 700) -- of two bands
    same(large:flip(2):flip(3), image.rotate(large, 180))
  end)

  it("normalise and adjust colours", function()
    local x = neap.tensor({ 255, 51, 0 }, { dtype = "uint8" }):reshape(3, 1, 1)
    expect.close({ 2, 0, -1 }, image.normalize(x, { 0, 0.2, 0.5 }, 0.5):flatten())
    local function adjusted(amounts) return image.adjust_color(x, amounts):flatten():totable() end
    assert.same({ 255, 102, 0 }, adjusted { brightness = 2 })
    assert.same({ 106, 106, 106 }, adjusted { saturation = 0 })
    assert.same({ 181, 79, 53 }, adjusted { contrast = 0.5 })
    assert.same({ 51, 0, 255 }, adjusted { hue = -1 / 3 })
  end)

  it("refuse what they cannot do, by name", function()
    local x = noise(3, 4, 4)
    expect.error(
      function() image.resize(x[1], 2) end,
      "transforms_spec.lua",
      "resize: x has shape [4, 4]"
    )
    expect.error(function() image.resize(x, { 2, 0 }) end, "above 0")
    expect.error(function() image.resize(x, 2 ^ 15) end, "over the limit")
    expect.error(function() image.resize(x:to "int32", 2) end, "uint8 or a float")
    expect.error(function() image.crop(x, 0, 1, 1, 1) end, "crop:", "counts from 1")
    expect.error(function() image.normalize(x, { 1, 2 }, 1) end, "2 values for 3 channels")
    expect.error(function() image.random_crop(x, 7, { padding = 1 }) end, "does not fit")
    expect.error(function() image.color_jitter(x, { hue = 0.6 }) end, "color_jitter: hue must be")
  end)
end)

describe("augmentations", function()
  before_each(function() neap.seed(1) end)

  local CALLS = {
    random_horizontal_flip = {},
    random_vertical_flip = {},
    random_crop = { 6, { padding = 2, mode = "reflect" } },
    random_resized_crop = { 4 },
    random_rotation = { 40 },
    color_jitter = { { brightness = 0.4, contrast = 0.4, saturation = { 0, 2 }, hue = 0.1 } },
    random_erasing = {},
  }
  for name, rest in pairs(CALLS) do
    it(name .. " follows the seed, and draws for each picture", function()
      local x = copies(noise(3, 6, 8), 16)
      local function augment(y) return image[name](y, unpack(rest)) end
      neap.seed(2)
      local first, second = augment(x), augment(x)
      assert.is_true(first:ne(second):any():item() and first:ne(first[1]):any():item())
      neap.seed(2)
      same(first, (name == "random_resized_crop" and augment or neap.compile(augment))(x))
      assert.equal(3, augment(x[1]).ndim)
      assert.equal(0, #augment(x:narrow(1, 1, 0)))
    end)
  end

  it("flip as often as asked", function()
    local x = copies(counted(2, 2), 2000)
    local function corners(y) return neap.bincount(y[{ {}, 1, 1, 1 }], 4):totable() end
    assert.near(500, corners(image.random_horizontal_flip(x, { p = 0.25 }))[2], 70)
    assert.same({ 0, 0, 2000, 0 }, corners(image.random_vertical_flip(x, { p = 1 })))
  end)

  it("crop at every place alike", function()
    local y = image.random_crop(copies(counted(3, 4), 3000), 2)
    local corners = y[{ {}, 1, 1, 1 }]
    assert.is_true((y[{ {}, 1, 2, 2 }] - corners):eq(5):all():item())
    for at, count in ipairs(neap.bincount(corners, 7):totable()) do
      assert.near(at == 4 and 0 or 500, count, 80)
    end
  end)

  it("cut and erase boxes of the area and the shape asked for", function()
    local x, box = copies(counted(20, 30), 50), { scale = { 0.12, 0.12 }, ratio = { 2, 2 } }
    box.interpolation = "nearest"
    local cut = image.random_resized_crop(x, { 6, 12 }, box)
    assert.is_true(
      (cut - cut[{ {}, {}, { 1, 1 }, { 1, 1 } }] + 1)
        :eq(x[{ 1, {}, { 1, 6 }, { 1, 12 } }])
        :all()
        :item()
    )
    box.interpolation, box.p = nil, 1
    local erased = image.random_erasing(x, box):eq(0)
    assert.is_true(erased:sum({ 2, 3, 4 }):eq(72):all():item())
    assert.is_true(erased:any(4):sum(3):eq(12):all():item())
    box.ratio = { 100, 100 }
    same(x, image.random_erasing(x, box))
  end)
end)
