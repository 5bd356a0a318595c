-- A pen that writes SVG.
local ESCAPES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;" }
local ANCHORS = { [0] = "start", [0.5] = "middle", [1] = "end" }

local HEAD = '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %d %d"'
  .. ' font-family="sans-serif" font-size="13" stroke-linejoin="round">'
local BOX = '<rect x="%g" y="%g" width="%g" height="%g" fill="#%06x" shape-rendering="crispEdges"/>'

---@param page_width integer
---@param page_height integer
---@return neap.Pen
return function(page_width, page_height)
  local parts = {}
  local function add(format, ...) parts[#parts + 1] = format:format(...) end
  add(HEAD, page_width, page_height, page_width, page_height)
  return {
    box = function(...) add(BOX, ...) end,
    dot = function(...) add('<circle cx="%.1f" cy="%.1f" r="2.5" fill="#%06x"/>', ...) end,
    line = function(points, colour, width)
      local text = ("%.1f "):rep(#points):format(unpack(points)):sub(1, -2)
      add(
        '<polyline points="%s" fill="none" stroke="#%06x" stroke-width="%g"/>',
        text,
        colour,
        width
      )
    end,
    text = function(x, y, text, align, is_turned)
      add(
        '<text transform="translate(%.1f %.1f)%s" text-anchor="%s" fill="#333">%s</text>',
        x,
        y,
        is_turned and " rotate(-90)" or "",
        ANCHORS[align],
        (text:gsub('[&<>"]', ESCAPES))
      )
    end,
    finish = function() return table.concat(parts, "\n") .. "\n</svg>\n" end,
  }
end
