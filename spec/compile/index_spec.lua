-- Index arithmetic against the numbers that it stands for.
local each_seed = require "spec.support.seeds"
local index = require "neap.compile.ir.index"

local function evaluate(at, point)
  local sum = at.constant
  for _, term in ipairs(at.terms) do
    local atom = term.atom
    local value = point[atom.axis] or math.floor(evaluate(atom.of, point) / atom.divisor)
    sum = sum + term.factor * (atom.modulus and value % atom.modulus or value)
  end
  return sum
end

local SIZES = { 1, 2, 3, 4, 6, 8, 12, 16 }

-- An index, and a function of a point that gives the same.
local function random_index(axes, depth)
  local n, kind = SIZES[math.random(#SIZES)], depth == 0 and 0 or math.random(5)
  if kind == 0 then
    local name = math.random(2) == 1 and "row" or "column"
    return axes[name], function(point) return point[name] end
  end
  local a, of_a = random_index(axes, depth - 1)
  if kind == 1 then
    return index.div(a, n), function(p) return math.floor(of_a(p) / n) end
  end
  if kind == 2 then
    return index.mod(a, n), function(p) return of_a(p) % n end
  end
  if kind == 3 then
    return index.shift(a, n), function(p) return of_a(p) + n end
  end
  local b, of_b = random_index(axes, depth - 1)
  return index.add(index.scale(a, n), b), function(p) return n * of_a(p) + of_b(p) end
end

describe("an index", function()
  it("has the value, the range and the even runs that it claims", function()
    each_seed(400, function(seed)
      math.randomseed(seed)
      local rows, columns = SIZES[math.random(#SIZES)], SIZES[math.random(#SIZES)]
      local axes = { row = index.axis("row", rows, 1), column = index.axis("column", columns, 2) }
      local at, wanted = random_index(axes, 4)
      local run, stride = index.even_run(at, "column"), index.stride_in_run(at, "column")
      for flat = 0, rows * columns - 1 do
        local point = { row = math.floor(flat / columns), column = flat % columns }
        local value = evaluate(at, point)
        assert(value == wanted(point) and value >= at.constant and value <= at.high, at.key)
        if point.column > 0 and (run == 0 or point.column % run > 0) then
          assert(value - wanted { row = point.row, column = point.column - 1 } == stride, at.key)
        end
      end
    end)
  end)

  it("joins digits that were split", function()
    local flat = index.axis("row", 120, 1)
    local walk = { { size = 4, stride = 30 }, { size = 5, stride = 6 }, { size = 6, stride = 1 } }
    assert.equal(flat.key, index.along(walk, 0, flat).key)
  end)
end)
