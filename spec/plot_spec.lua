local charts = require "neap.tools.plot.charts"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"

local plot = neap.plot
local with_cairo = pcall(require("ffi").load, "libcairo.so.2") and it or pending

local function saved(figure, name, options)
  local bytes
  files.with_folder(function(folder)
    figure:save(folder .. name, options)
    bytes = files.read(folder .. name)
  end)
  return bytes
end

local function printed(code) return (process.run { "bin/neap", "-e", "print(" .. code .. ")" }) end

describe("a plot", function()
  it("draws a falling line from the top left to the bottom right", function()
    local text = printed "neap.plot.line({ 10, 0 }, { title = 'fall' })"
    assert.matches("^fall\n10 ┤\226.*\n 0 ┤  +\226[^\n]*\n   └┬.*  2\n$", text)
    assert.is_nil(text:find "\27")
  end)

  it(
    "shades a grid from dark to bright",
    function()
      assert.matches("^    ████\n", printed "neap.plot.heatmap(neap.tensor { { -3, 5 } })")
    end
  )

  it("counts each finite value once in a histogram", function()
    local x, wanted = neap.randn(5000), { 0, 0, 0, 0, 0, 0, 0 }
    local low, high = x:min():item(), x:max():item()
    for _, value in ipairs(x:totable()) do
      local bin = math.min(math.floor((value - low) / (high - low) * 7) + 1, 7)
      wanted[bin] = wanted[bin] + 1
    end
    local chart = charts.histogram(neap.cat { x, neap.tensor { 0 / 0, 1 / 0 } }, { bins = 7 })
    assert.same(wanted, chart.series[1].y)
  end)

  it("averages a large grid down, with its partial blocks", function()
    local x = neap.zeros(257, 2)
    x[1], x[257] = 1, 1
    local rows = charts.heatmap(x).cells[1]
    assert.same({ 129, 0.5, 0, 1 }, { #rows, rows[1][1], rows[2][1], rows[129][2] })
  end)

  it("breaks a line at NaN, and keeps labels as text", function()
    local figure = plot.line({ ["<b>&"] = { 1, 2, 0 / 0, 4, 5 } }, { title = 'é"%s\27[2J\255' })
    local svg = saved(figure, "a.svg")
    assert.equal(2, select(2, svg:gsub('stroke="#0072b2"', "")))
    assert.matches(">&lt;b&gt;&amp;<", svg, 1, true)
    assert.matches(">é&quot;%s?[2J?<", svg, 1, true)
    assert.matches('é"%s?[2J?', tostring(figure), 1, true)
  end)

  it("draws flat, lone, extreme and absent values", function()
    for _, y in ipairs {
      { 0 },
      { 3, 3 },
      { 0 / 0 },
      { -1e300, 1e300 },
      { 0, 1e-320 },
      { 1, 1 + 1e-11 },
    } do
      for _, log in ipairs { false, true } do
        local figure = plot.line(y, { log = log })
        assert.matches("┤", tostring(figure))
        assert.is_nil(saved(figure, "a.svg"):find "nan")
      end
    end
  end)

  with_cairo("saves a PNG of the size asked for", function()
    local png = saved(plot.image(neap.rand(3, 4, 4)), "a.png", { width = 256, height = 512 })
    assert.equal("\137PNG\r\n\26\n\0\0\0\13IHDR\0\0\1\0\0\0\2\0", png:sub(1, 24))
  end)

  it("refuses what it cannot draw", function()
    expect.error(function() plot.line {} end, "plot.line: y has 0 values")
    expect.error(function() plot.line(neap.ones(1):expand(1e9)) end, "1 to 1000000")
    expect.error(function() plot.scatter({ 1 }, { 1, 2 }) end, "x has 1 values, and y has 2")
    expect.error(function() plot.image(neap.ones(4, 4, 3)) end, "[3, H, W]")
    expect.error(function() plot.histogram { 0 / 0 } end, "no finite values")
    expect.error(function() plot.line({ 1 }):save "a.jpg" end, ".svg or .png")
  end)
end)
