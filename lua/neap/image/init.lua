-- Pictures: uint8 or float tensors [C, H, W], or batches of them. The code is read on first use.
local define = require "neap.base.define"

---@class neap.image
---@field [string] fun(...): any
local image = {}

---@param part string the file that holds it
---@param name string
---@param signature string
---@param options table<string, any>?
local function declare(part, name, signature, options)
  local function body(...) return require("neap.image." .. part)[name](...) end
  image[name] = define(name, signature, options or {}, body)
end

declare("files", "load", "path:string", { mode = { "string" } })
declare("files", "decode", "bytes:string", { mode = { "string" } })
declare("files", "save", "path:string x", { quality = { "size" } })

declare("geometry", "resize", "x size:wholes", { interpolation = "bilinear" })
declare("geometry", "crop", "x top:whole left:whole height:size width:size")
declare("geometry", "center_crop", "x size:wholes")
declare("geometry", "pad", "x padding:wholes", { value = 0, mode = "constant" })
declare("geometry", "rotate", "x degrees:value", { interpolation = "nearest", value = 0 })

declare("color", "normalize", "x mean:numbers std:numbers")
declare("color", "adjust_color", "x", {
  brightness = { "value" },
  contrast = { "value" },
  saturation = { "value" },
  hue = { "value" },
})

declare("augment", "random_horizontal_flip", "x", { p = { "share", 0.5 } })
declare("augment", "random_vertical_flip", "x", { p = { "share", 0.5 } })
declare("augment", "random_crop", "x size:wholes", {
  padding = { "wholes", 0 },
  value = 0,
  mode = "constant",
})
declare("augment", "random_resized_crop", "x size:wholes", {
  scale = { "numbers" },
  ratio = { "numbers" },
  interpolation = "bilinear",
})
declare("augment", "random_rotation", "x degrees:numbers", { interpolation = "nearest", value = 0 })
declare("augment", "color_jitter", "x", {
  brightness = { "numbers" },
  contrast = { "numbers" },
  saturation = { "numbers" },
  hue = { "numbers" },
})
declare("augment", "random_erasing", "x", {
  p = { "share", 0.5 },
  scale = { "numbers" },
  ratio = { "numbers" },
  value = 0,
})

declare("folder", "folder", "path:string")
declare("preprocessor", "preprocessor", "source:string", { revision = { "string" } })

return image
