local expect = require "spec.support.expect"
local gpu = require "spec.support.gpu"
local neap = require "neap"

local cuda = neap.cuda

describe("streams and events", function()
  it("are refused on the CPU", function()
    expect.error(function() cuda.Stream "cpu" end, "Stream", "GPUs")
    expect.error(function() cuda.record "cpu" end, "record", "GPUs")
  end)
end)

describe("streams and events #cuda", function()
  if not cuda.available() then return pending(gpu.absent) end

  local function ones() return neap.ones(2 ^ 22, { device = "cuda" }) end

  -- x + 50, in enough launches that the host gets ahead of the GPU.
  local function slowly(x)
    for _ = 1, 50 do
      x = x + 1
    end
    return x
  end

  local function range_of(x) return { x:min():item(), x:max():item() } end

  it("make a stream current only inside run, also if that raises", function()
    local stream, default = cuda.Stream(), cuda.current_stream()
    assert.is_false(stream == default)
    assert.is_true(stream == stream:run(cuda.current_stream))
    expect.error(function() stream:run(error, "stop") end, "stop")
    assert.is_true(default == cuda.current_stream())
  end)

  it("order work by waiting", function()
    local stream, x = cuda.Stream(), slowly(ones())
    stream:wait(cuda.current_stream())
    local y = stream:run(slowly, x)
    cuda.current_stream():wait(stream:record())
    assert.same({ 101, 101 }, range_of(y))
  end)

  it("order the uses of one tensor with no wait", function()
    local x = slowly(ones())
    local y = cuda.Stream():run(function() return slowly(ones()) + x end)
    x:zero_()
    assert.same({ 102, 102 }, range_of(y))
  end)

  it("keep a collected tensor's memory until every stream is done with it", function()
    local stream, inputs = cuda.Stream(), { ones() }
    stream:wait(cuda.current_stream())
    local y = stream:run(function() return slowly(ones()) + inputs[1] end)
    inputs[1] = nil
    collectgarbage()
    for _ = 1, 4 do
      ones():fill_(-7)
    end
    stream:synchronize()
    assert.same({ 52, 52 }, range_of(y))
  end)

  it("time the GPU", function()
    local started, first = neap.clock(), cuda.record()
    slowly(ones())
    local last = cuda.record()
    local seconds = last:since(first)
    assert.is_true(last:done())
    assert.is_true(seconds > 0 and seconds <= neap.clock() - started, "it took " .. seconds)
  end)
end)
