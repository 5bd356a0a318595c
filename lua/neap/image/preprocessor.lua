-- preprocessor_config.json, as Transformers' image processors honour it.
local check = require "neap.base.check"
local color = require "neap.image.color"
local core = require "neap.core"
local files = require "neap.image.files"
local geometry = require "neap.image.geometry"
local json = require "neap.io.json"
local neap = require "neap.ops"
local processor = require "neap.io.processor"

local field = processor.field

local FILTERS = { [0] = "nearest", "lanczos", "bilinear", "bicubic" } -- by Pillow's numbers
local BILINEAR, BICUBIC = 2, 3

local DEFAULTS = {
  do_resize = true,
  size = { shortest_edge = 224 },
  default_to_square = true,
  resample = BICUBIC,
  do_center_crop = false,
  do_rescale = true,
  rescale_factor = 1 / 255,
  do_normalize = true,
  image_mean = 0.5,
  image_std = 0.5,
  do_convert_rgb = false,
}

local CLIP = {
  default_to_square = false,
  do_center_crop = true,
  crop_size = 224,
  image_mean = { 0.48145466, 0.4578275, 0.40821073 },
  image_std = { 0.26862954, 0.26130258, 0.27577711 },
  do_convert_rgb = true,
}

---Where each processor differs from the defaults.
local PROCESSORS = {
  ViT = { resample = BILINEAR, size = { height = 224, width = 224 } },
  DeiT = { size = { height = 256, width = 256 }, do_center_crop = true, crop_size = 224 },
  ConvNext = { size = { shortest_edge = 384 }, default_to_square = false, crop_pct = 0.875 },
  Bit = CLIP,
  CLIP = CLIP,
}

---For a file that names no processor: the types of model that each one serves.
local MODELS = {
  ViT = "vit vit_mae vit_msn swin swinv2 dinat ijepa swiftformer",
  DeiT = "deit",
  ConvNext = "convnext convnextv2 resnet regnet cvt",
  Bit = "bit dinov2 focalnet hiera",
  CLIP = "clip altclip git groupvit xclip",
}

local UNSUPPORTED = { "do_pad", "use_square_size", "auto_map" }
local WARPED_FROM = 384 -- ConvNext crops only for a smaller size

---@param path string
---@param format string
---@param ... any
---@return any ... never
local function refuse(path, format, ...)
  check.fail("preprocessor", "%s: %s", path, format:format(...))
end

---@param path string
---@param config table
---@param find fun(name: string): string?
---@return table defaults
local function processor_of(path, config, find)
  local name = field(config, "image_processor_type") or field(config, "feature_extractor_type")
  local model_path = not name and find "config.json"
  local model = model_path and processor.read_object("preprocessor", model_path) or {}
  name = name or field(model, "image_processor_type")
  for stem, types in pairs(MODELS) do
    local serves = not name
      and (" " .. types .. " "):find((" %s "):format(model.model_type), 1, true)
    local plain = tostring(name):gsub("Fast$", ""):gsub("FeatureExtractor$", "ImageProcessor")
    if serves or plain == stem .. "ImageProcessor" then return PROCESSORS[stem] end
  end
  local what = name and "the processor " .. check.describe(name)
    or model.model_type and "the processor of the model type " .. check.describe(model.model_type)
    or "a file with no image_processor_type"
  return refuse(path, "%s is not supported; these are: %s", what, check.key_list(PROCESSORS))
end

---@param path string
---@param key string
---@param size any
---@param is_square boolean what one number means
---@return integer|integer[] size the shorter side, or a height and a width
local function read_size(path, key, size, is_square)
  local sides = json.is_list(size) and size or { size, size }
  if json.is_object(size) then
    local keys = {}
    for _, name in ipairs(json.keys(size)) do
      keys[#keys + 1] = field(size, name) ~= nil and name or nil
    end
    local text = table.concat(keys, " and ")
    is_square = text == "height and width"
    if not is_square and (text ~= "shortest_edge" or key ~= "size") then
      refuse(path, "a %s with %s is not supported", key, #keys > 0 and text or "no fields")
    end
    sides = is_square and { size.height, size.width } or { size.shortest_edge, size.shortest_edge }
  end
  for i = 1, math.max(#sides, 2) do
    local side = sides[i]
    if i > 2 or type(side) ~= "number" or side % 1 ~= 0 or side < 1 or side > 2 ^ 14 then
      refuse(path, "%s must be one or two whole numbers from 1 to 2^14", key)
    end
  end
  return (is_square or json.is_list(size)) and sides or sides[1]
end

---@param path string
---@param key string
---@param value any
---@return number|number[]
local function read_numbers(path, key, value)
  local list = json.is_list(value) and value or { value }
  for i = 1, #list == 1 and 1 or math.max(#list, 3) do
    if i > 3 or type(list[i]) ~= "number" or key == "image_std" and list[i] == 0 then
      refuse(path, "%s must be a number or three, and no deviation 0", key)
    end
  end
  return value
end

---@class neap.ImageSteps
---@field size (integer|integer[])? to resize to
---@field interpolation string
---@field crops integer[][]
---@field mean number|number[]
---@field std number|number[]
---@field white number
---@field blends_alpha boolean

---@param path string
---@param config table
---@param own table the processor's defaults
---@return neap.ImageSteps
local function read_steps(path, config, own)
  ---@param key string
  ---@return any
  local function get(key)
    local value, is_switch = config[key], type(DEFAULTS[key]) == "boolean"
    if value == json.null then return false end -- and not the default
    if value == nil then value = own[key] end
    if value == nil then return DEFAULTS[key] end
    if is_switch and type(value) ~= "boolean" then
      refuse(path, "%s must be true or false, not %s", key, check.describe(value))
    end
    return value
  end
  local function positive(key)
    local value = get(key)
    if type(value) == "number" and value > 0 then return value end
    return refuse(path, "%s must be a number above 0", key)
  end
  local steps = { crops = {}, mean = 0, std = 1, blends_alpha = get "do_convert_rgb" }
  if get "do_resize" then
    local size = read_size(path, "size", get "size", get "default_to_square")
    if own.crop_pct then
      if type(size) == "table" then refuse(path, "size must have a shortest_edge") end
      steps.crops[1] = size < WARPED_FROM and { size, size } or nil
      size = steps.crops[1]
          and read_size(path, "size / crop_pct", math.floor(size / positive "crop_pct"), false)
        or { size, size }
    end
    steps.size = size
    steps.interpolation = FILTERS[get "resample"]
      or refuse(path, "a resample of %s is not supported", check.describe(get "resample"))
  end
  if get "do_center_crop" then
    table.insert(steps.crops, read_size(path, "crop_size", get "crop_size", true))
  end
  steps.white = get "do_rescale" and 1 / positive "rescale_factor" or 1
  if get "do_normalize" then
    steps.mean = read_numbers(path, "image_mean", get "image_mean")
    steps.std = read_numbers(path, "image_std", get "image_std")
  end
  return steps
end

---@param given any
---@param steps neap.ImageSteps
---@return Tensor uint8 [3, H, W]
local function to_rgb(given, steps)
  if type(given) == "string" then return files.load(given, { mode = "rgb" }) end
  if not check.is_tensor(given) then
    check.fail(
      "preprocessor",
      "a picture must be a path or a tensor, not %s",
      check.describe(given)
    )
  elseif given.dtype ~= "uint8" or given.ndim ~= 3 or #given > 4 or given:numel() == 0 then
    local format = "a picture is %s %s; it must be uint8 [C, H, W], with 1 to 4 channels"
    check.fail("preprocessor", format, given.dtype, check.shape_text(given.shape))
  end
  local x = given:narrow(1, 1, #given < 3 and 1 or 3):expand(3, -1, -1)
  if #given % 2 == 1 or not steps.blends_alpha then return x end
  local alpha = given[-1]:to "float32" * (1 / 255)
  return ((x:to "float32" * (1 / 255) * alpha + (1 - alpha)) * 255.999):to "uint8"
end

---@param given any
---@param steps neap.ImageSteps
---@return Tensor
local function fit(given, steps)
  local x = to_rgb(given, steps)
  if steps.size then
    x = geometry.resize(x, steps.size, steps --[[@as any]])
  end
  for _, size in ipairs(steps.crops) do
    x = geometry.middle(x, size[1], size[2], math.floor)
  end
  return x
end

---@param steps neap.ImageSteps
---@param given any
---@return Tensor
local function run(steps, given)
  local list, pictures = type(given) == "table" and given or { given }, {}
  if check.is_tensor(given) and given.ndim == 4 then list = given end
  if #list == 0 then check.fail("preprocessor", "needs a picture, or a list of them") end
  for i = 1, #list do
    pictures[i] = core.keep(core.mark(), fit(list[i], steps))
    local first, shape = check.shape_text(pictures[1].shape), check.shape_text(pictures[i].shape)
    if shape ~= first then
      local format = "picture 1 comes out as %s and picture %d as %s; give them one at a time"
      check.fail("preprocessor", format, first, i, shape)
    end
  end
  return color.standardize(neap.stack(pictures, 1), steps.mean, steps.std, steps.white)
end

---@class neap.ImagePreprocessor
---@field config table
---@overload fun(pictures: string|Tensor|(string|Tensor)[]): Tensor

---@param path string
---@param config table
---@param find fun(name: string): string?
---@return neap.ImagePreprocessor
local function from_config(path, config, find)
  local own = processor_of(path, config, find)
  for _, key in ipairs(UNSUPPORTED) do
    if field(config, key) then refuse(path, "%s is not supported", key) end
  end
  local steps = read_steps(path, config, own)
  local function call(_, given, surplus)
    if surplus ~= nil then check.fail("preprocessor", "give several pictures as one list") end
    return core.keep(core.mark(), run(steps, given))
  end
  core.name_function(call, "preprocessor")
  return setmetatable({ config = config }, { __call = call }) --[[@as neap.ImagePreprocessor]]
end

---@param source string
---@param options { revision: string? }
---@return neap.ImagePreprocessor
local function preprocessor(source, options)
  return processor.load(
    "preprocessor",
    source,
    options.revision,
    { "image_processor" },
    from_config
  )
end

return { preprocessor = preprocessor }
