local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local pictures = require "spec.support.pictures"

local image = neap.image
local BICUBIC = { interpolation = "bicubic" }

describe("image.preprocessor", function()
  local folder, x
  before_each(function()
    neap.seed(1)
    folder, x = files.make_folder(), pictures.noise(3, 30, 41)
  end)
  after_each(function() files.remove_folder(folder) end)

  local function open(kind, fields)
    local named = kind and ('"image_processor_type": "%sImageProcessor", '):format(kind) or ""
    files.write(folder .. "preprocessor_config.json", "{" .. named .. fields .. "}")
    return image.preprocessor(folder)
  end

  it("takes paths, tensors, lists and batches", function()
    local prepare = open("ViT", '"size": 8')
    local wanted = image.normalize(image.resize(x, { 8, 8 }), 0.5, 0.5):unsqueeze(1)
    image.save(folder .. "x.png", neap.cat({ x, pictures.noise(1, 30, 41) }, 1))
    expect.close(wanted, prepare(x))
    expect.close(wanted:tile(2, 1, 1, 1), prepare { folder .. "x.png", x })
    expect.close(wanted:tile(2, 1, 1, 1), prepare(neap.stack({ x, x }, 1)))
    expect.close(wanted[{ 1, 1 }], prepare(x:narrow(1, 1, 1))[{ 1, 3 }])
    assert.same({ image_processor_type = "ViTImageProcessor", size = 8 }, prepare.config)
  end)

  it("follows ConvNext's crop_pct below 384, in an old file", function()
    local old = '"feature_extractor_type": "ConvNextFeatureExtractor", "crop_pct": 0.7, "size": '
    local wanted = image.crop(image.resize(x, 11, BICUBIC), 2, 4, 8, 8)
    expect.close(image.normalize(wanted, 0.5, 0.5), open(nil, old .. 8)(x)[1])
    wanted = image.resize(x, { 384, 384 }, BICUBIC)
    expect.close(image.normalize(wanted, 0.5, 0.5), open(nil, old .. 384)(x)[1])
  end)

  it("finds an unnamed processor by the model's type", function()
    local fields = '"size": 10, "crop_size": [4, 6], "do_normalize": false'
    expect.error(function() open(nil, fields) end, "no image_processor_type")
    files.write(folder .. "config.json", '{"model_type": "dinov2"}')
    local prepare = open(nil, fields)
    expect.close(image.crop(image.resize(x, 10, BICUBIC), 4, 4, 4, 6) / 255, prepare(x)[1])
    expect.close(neap.ones(1, 3, 4, 6), prepare(neap.zeros(4, 9, 9, { dtype = "uint8" })))
  end)

  it("prefers the section that a joint processor saves", function()
    local inner = '{"image_processor_type": "CLIPImageProcessor", "size": 6, "crop_size": 5}'
    files.write(folder .. "processor_config.json", '{"image_processor": ' .. inner .. "}")
    assert.same({ 1, 3, 5, 5 }, image.preprocessor(folder)(x).shape)
    assert.same({ 1, 3, 5, 5 }, open("ViT", '"size": 8')(x).shape)
  end)

  it("refuses what it does not support, by name", function()
    expect.error(function() open("Detr", '"size": 8') end, "'DetrImageProcessor' is not supported")
    for fields, cause in pairs {
      ['"do_pad": true'] = "do_pad is not supported",
      ['"resample": 5'] = "a resample of 5",
      ['"size": {"shortest_edge": 8, "longest_edge": 9}'] = "longest_edge and shortest_edge",
      ['"size": 1e9'] = "size must be",
      ['"do_resize": "no"'] = "do_resize must be true or false",
      ['"image_std": [1, 0, 1]'] = "image_std must be",
      ['"do_center_crop": true'] = "crop_size must be",
    } do
      expect.error(function() open("ViT", fields) end, "preprocessor_config.json", cause)
    end
    local prepare = open("ViT", '"do_resize": false')
    expect.error(function() prepare { x, x:transpose(2, 3) } end, "picture 2 as [3, 41, 30]")
    expect.error(function() prepare(x / 255) end, "preprocessor_spec.lua", "must be uint8")
    expect.error(function() prepare {} end, "needs a picture")
    expect.error(function() prepare(folder .. "none.png") end, "none.png: No such file")
  end)
end)
