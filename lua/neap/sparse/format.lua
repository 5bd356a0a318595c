-- The text of a sparse matrix: a line for each of its first and last entries.
local Matrix = require "neap.sparse.matrix"
local check = require "neap.base.check"
local complex = require "neap.base.complex"
local core = require "neap.core"

local EDGE = 10

---@param value any
---@param is_whole boolean
---@return string
local function text_of(value, is_whole)
  if complex.is(value) then return ("%.5g%+.5gi"):format(complex.parts(value)) end
  if type(value) ~= "number" then return tostring(value) end
  return (is_whole and "%.0f" or "%.5g"):format(value)
end

---@param a SparseMatrix
---@return string
return function(a)
  local mark, lines, count = core.mark(), { "" }, #a.stored
  local rows, columns = Matrix.coordinates(a)
  local function add(first, length)
    local i, j = rows:narrow(1, first, length):totable(), columns:narrow(1, first, length):totable()
    for k, value in ipairs(a.stored:narrow(1, first, length):totable()) do
      lines[#lines + 1] = ("(%d, %d)  %s"):format(
        i[k],
        j[k],
        text_of(value, a.dtype:find "int" ~= nil)
      )
    end
  end
  if count > 2 * EDGE then
    add(1, EDGE)
    lines[#lines + 1] = "..."
    add(count - EDGE + 1, EDGE)
  elseif count > 0 then
    add(1, count)
  end
  lines[1] = ("%s %s on %s, %s with %d %s"):format(
    a.dtype,
    check.shape_text(a.shape),
    a.device,
    a.layout:upper(),
    count,
    count == 1 and "entry" or "entries"
  )
  return core.keep(mark, table.concat(lines, "\n"))
end
