-- A pen that makes a PNG, through cairo.
local check = require "neap.base.check"
local ffi = require "ffi"
local style = require "neap.plot.style"

ffi.cdef [[
  void *cairo_image_surface_create(int format, int width, int height);
  int cairo_surface_write_to_png_stream(void *surface, void *write, void *closure);
  void cairo_surface_destroy(void *surface);
  const char *cairo_status_to_string(int status);
  void *cairo_create(void *surface);
  void cairo_destroy(void *context);
  void cairo_save(void *context);
  void cairo_restore(void *context);
  void cairo_rotate(void *context, double angle);
  void cairo_set_source_rgb(void *context, double red, double green, double blue);
  void cairo_set_line_width(void *context, double width);
  void cairo_set_line_join(void *context, int join);
  void cairo_set_font_size(void *context, double size);
  void cairo_new_path(void *context);
  void cairo_move_to(void *context, double x, double y);
  void cairo_rel_move_to(void *context, double x, double y);
  void cairo_line_to(void *context, double x, double y);
  void cairo_rectangle(void *context, double x, double y, double width, double height);
  void cairo_arc(void *context, double x, double y, double radius, double from, double to);
  void cairo_fill(void *context);
  void cairo_stroke(void *context);
  void cairo_text_extents(void *context, const char *text, void *extents);
  void cairo_show_text(void *context, const char *text);
]]

local RGB24, ROUND = 1, 1

local found, cairo = pcall(ffi.load, "libcairo.so.2")

---@param surface ffi.cdata*
---@return string
local function encode(surface)
  local parts = {}
  local write = ffi.cast("int (*)(void *, const char *, unsigned)", function(_, bytes, count)
    parts[#parts + 1] = ffi.string(bytes, count)
    return 0
  end) --[[@as ffi.cb*]]
  local status = cairo.cairo_surface_write_to_png_stream(surface, write, nil)
  write:free()
  if status ~= 0 then
    check.fail("figure:save", "%s", ffi.string(cairo.cairo_status_to_string(status)))
  end
  return table.concat(parts)
end
jit.off(encode) -- compiled code may not call back into Lua

---@param page_width integer
---@param page_height integer
---@return neap.Pen
return function(page_width, page_height)
  if not found then
    check.fail("figure:save", "PNG needs cairo (Debian: libcairo2); SVG needs nothing")
  end
  local surface = cairo.cairo_image_surface_create(RGB24, page_width, page_height)
  ffi.gc(surface, cairo.cairo_surface_destroy)
  local context = ffi.gc(cairo.cairo_create(surface), cairo.cairo_destroy)
  cairo.cairo_set_font_size(context, 12)
  cairo.cairo_set_line_join(context, ROUND)
  local function start(colour)
    local red, green, blue = style.channels(colour)
    cairo.cairo_set_source_rgb(context, red / 255, green / 255, blue / 255)
    cairo.cairo_new_path(context)
  end
  return {
    box = function(x, y, width, height, colour)
      start(colour)
      cairo.cairo_rectangle(context, x, y, width, height)
      cairo.cairo_fill(context)
    end,
    dot = function(x, y, colour)
      start(colour)
      cairo.cairo_arc(context, x, y, 2.5, 0, 2 * math.pi)
      cairo.cairo_fill(context)
    end,
    line = function(points, colour, width)
      start(colour)
      for i = 1, #points, 2 do
        cairo.cairo_line_to(context, points[i], points[i + 1])
      end
      cairo.cairo_set_line_width(context, width)
      cairo.cairo_stroke(context)
    end,
    text = function(x, y, text, align, is_turned)
      local extents = ffi.new "double[6]" -- the fifth is how far the text advances
      cairo.cairo_text_extents(context, text, extents)
      start(0x333333)
      cairo.cairo_save(context)
      cairo.cairo_move_to(context, x, y)
      cairo.cairo_rotate(context, is_turned and -math.pi / 2 or 0)
      cairo.cairo_rel_move_to(context, -align * extents[4], 0)
      cairo.cairo_show_text(context, text)
      cairo.cairo_restore(context)
    end,
    finish = function()
      local bytes = encode(surface)
      cairo.cairo_surface_destroy(ffi.gc(surface, nil))
      cairo.cairo_destroy(ffi.gc(context, nil))
      return bytes
    end,
  }
end
