-- JPEG and PNG files. See src/io/image.h.
local arguments = require "neap.image.arguments"
local check = require "neap.base.check"
local core = require "neap.core"
local file = require "neap.io.file"

local files = {}

local FORMATS = { jpg = "jpeg", jpeg = "jpeg", jpe = "jpeg", jfif = "jpeg", png = "png" }

---@param path string
---@return ("jpeg"|"png")? format by its ending
function files.format_of(path) return FORMATS[path:lower():match "%.(%a+)$"] end

---@param path string
---@param options { mode: string? }
---@return Tensor
function files.load(path, options)
  if path:find "%z" then check.fail("load", "the path holds a zero byte; for bytes, use decode") end
  local x, cause = core.decode_image(path, true, arguments.channels(options.mode))
  return x or check.fail("load", "%s: %s", path, cause)
end

---@param bytes string
---@param options { mode: string? }
---@return Tensor
function files.decode(bytes, options)
  local x, cause = core.decode_image(bytes, false, arguments.channels(options.mode))
  return x or check.fail("decode", "%s", cause)
end

---@param path string
---@param x Tensor
---@param options { quality: integer? }
function files.save(path, x, options)
  local format, quality = files.format_of(path), options.quality
  if not format then
    check.fail("save", "%s: the name must end in .jpg, .jpeg or .png", path)
  elseif x.dtype ~= "uint8" or x.ndim ~= 3 or #x < 1 or #x > 4 then
    local text = "x is %s %s; it must be uint8 [C, H, W], with 1 to 4 channels"
    check.fail("save", text, x.dtype, check.shape_text(x.shape))
  elseif quality and (format == "png" or quality > 100) then
    check.fail("save", "quality is for a JPEG, and goes from 1 to 100")
  end
  local bytes, cause = core.encode_image(x:to "cpu", format == "jpeg" and (quality or 75) or nil)
  if not bytes then check.fail("save", "%s: %s", path, cause) end
  file.write("save", path, function(writer) writer:string(bytes) end)
end

return files
