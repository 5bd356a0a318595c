-- Long loops hold memory steady, with no call of the collector. Each runs in a process of its own.
local process = require "spec.support.process"

local PRELUDE = [[
  local neap = require "neap"
  local function mebibytes(field)
    return io.open("/proc/self/status"):read("*a"):match(field .. ":%s*(%d+)") / 1024
  end
]]

local function measure(script)
  local output, status = process.run({ "-e", PRELUDE .. script }, { NEAP_THREADS = "1" })
  assert.equal(0, status, output)
  return assert(tonumber(output))
end

describe("memory", function()
  it("stays flat over 10,000 eager training steps", function()
    local growth = measure [[
      local nn = neap.nn
      local model = nn.Sequential { nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 10) }
      local opt, early = neap.optim.AdamW(model:parameters()), nil
      for step = 1, 10000 do
        opt:zero_grad()
        neap.cross_entropy(model(neap.randn(16, 32)), neap.randint(1, 10, { 16 })):backward()
        opt:step()
        if step == 2000 then early = mebibytes "VmHWM" end
      end
      print(mebibytes "VmHWM" - early)
    ]]
    assert.is_true(growth < 4, growth .. " MiB more")
  end)

  it("stays under 1 GB for dropped tensors, beside a million live tables", function()
    local peak = measure [[
      local live = {}
      for i = 1, 1e6 do
        live[i] = { i }
      end
      for _ = 1, 1000 do
        neap.ones(2 ^ 20)
      end
      print(#live == 1e6 and mebibytes "VmHWM")
    ]]
    assert.is_true(peak < 1e9 / 2 ^ 20, peak .. " MiB")
  end)
end)
