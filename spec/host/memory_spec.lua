local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local MIB = 2 ^ 20

on_devices("memory", function(device)
  local function mebibytes(count) return neap.ones(count * MIB / 4, { device = device }) end

  local function allow(more)
    neap.empty_cache(device)
    local now = neap.memory(device)
    neap.set_memory_limit(now.live + now.cached + more * MIB, device)
  end

  after_each(function() neap.set_memory_limit(math.huge, device) end)

  it("runs out with an error that gives the sizes, and loses nothing", function()
    local kept = mebibytes(4)
    local function too_much() neap.ones(2 ^ 44, { device = device }) end
    expect.error(too_much, "ones: out of memory on " .. device, "67108864.0 MiB wanted", "in all")
    allow(16)
    expect.error(function() mebibytes(500) end, "500.0 MiB wanted", "allowed by set_memory_limit")
    assert.equal(2 * MIB, (kept + kept):sum():item())
  end)

  it("collects and trims before it gives up", function()
    allow(64)
    for size = 4, 30, 2 do
      assert.equal(1, mebibytes(size):item(1))
      local now = neap.memory(device)
      assert.is_true(now.live + now.cached <= now.limit)
    end
    neap.set_memory_limit(math.huge, device)
    assert.is_nil(neap.memory(device).limit)
  end)

  it("lets a compiled step that ran out go on later", function()
    local weight = neap.nn.parameter(mebibytes(1))
    -- The flip keeps the step from fusing into a kernel that needs no memory.
    local step = neap.compile(
      function() weight:expand(200, -1):exp():flip({ 1 }):sin():sum():backward() end
    )
    allow(8)
    expect.error(step, "out of memory")
    neap.set_memory_limit(math.huge, device)
    step()
    expect.close(200 * math.cos(math.exp(1)) * math.exp(1), weight.grad[1])
  end)

  it("goes back to the system with empty_cache", function()
    mebibytes(64):free()
    local before = neap.memory(device).cached
    neap.empty_cache(device)
    assert.is_true(before >= 64 * MIB and neap.memory(device).cached < before)
  end)

  it("is freed by free, once no view or graph needs it", function()
    neap.empty_cache(device)
    local before, x = neap.memory(device).live, mebibytes(4)
    local view = x[1]
    x:free()
    x:free()
    expect.error(function() return x + 1 end, "add:", "by free()")
    assert.equal(1, view:item())
    view:free()
    assert.equal(before, neap.memory(device).live)

    local leaf = neap.tensor({ 3 }, { device = device, requires_grad = true })
    local saved = leaf * 2
    local loss = saved:square():sum()
    saved:free()
    loss:backward()
    assert.equal(24, leaf.grad:item())
  end)

  it("refuses a size that overflows", function()
    expect.error(function() neap.zeros(2 ^ 32, 2 ^ 32, { device = device }) end, "too large")
  end)
end)
