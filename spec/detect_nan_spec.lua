local neap = require "neap"

local function raises(pattern, fn)
  local ok, message = pcall(neap.detect_nan, fn)
  assert.is_false(ok)
  assert.matches(pattern, message)
end

describe("detect_nan", function()
  it("names the op that makes a NaN, at the caller's line", function()
    for _, dtype in ipairs { "float64", "float32", "bfloat16", "float16" } do
      raises(
        "detect_nan_spec.lua:%d+: log: a NaN first appears in log",
        function() neap.tensor({ 3, 1 }, { dtype = dtype }):sub(2):log():exp() end
      )
    end
  end)

  it("tells a NaN that came from outside", function()
    local x = neap.tensor { 1, 0 / 0 }
    raises("exp was given a NaN", function() x:exp() end)
  end)

  it("sees a cast that overflows float8", function()
    raises("first appears in cast", function() neap.tensor({ 1e6 }):to "float8_e4m3" end)
  end)

  it("names the op whose gradient has one", function()
    local x = neap.tensor({ 0, 1 }, { requires_grad = true })
    raises(
      "backward: a NaN first appears in the gradient of sqrt",
      function() (x:sqrt() * 0):sum():backward() end
    )
    assert.is_nil(x.grad)
  end)

  it("watches work in place", function()
    raises("first appears in sqrt", function() neap.tensor({ -1 }):sqrt_() end)
    raises(
      "first appears in scatter_add_",
      function() neap.tensor({ math.huge }):index_add_(1, { 1 }, -math.huge) end
    )
  end)

  it("refuses to copy a NaN over a value", function()
    local x, bad = neap.ones(1), neap.tensor { 0 / 0 }
    raises("copy was given a NaN", function() x:copy_(bad) end)
    assert.equal(1, x:item())
  end)

  it("lets infinities, views and masked NaNs pass", function()
    local x = neap.tensor { 0 / 0, -math.huge }
    local y = neap.detect_nan(function(v) return neap.where(v:isnan(), 7, v:view(1, 2)) end, x)
    assert.same({ { 7, -math.huge } }, y:totable())
  end)

  it("is off afterward, and in other coroutines", function()
    local function make() return neap.tensor(-1):sqrt():isnan():item() end
    raises("sqrt", make)
    assert.is_true(make())
    assert.is_true(neap.detect_nan(coroutine.wrap(make)))
    raises("sqrt", function()
      coroutine.wrap(make)()
      make()
    end)
  end)
end)
