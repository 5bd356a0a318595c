local capabilities = require "neap.base.capabilities"
local gpu = require "spec.support.gpu"

describe("capabilities", function()
  it("of the CPU are host memory, and attention on any head", function()
    local cpu = capabilities "cpu"
    assert.same(
      { true, false, false, nil, false },
      { cpu.has_host_memory, cpu.has_streams, cpu.has_graphs, cpu.dialect, cpu.has_fast_half }
    )
    for _, limits in ipairs { cpu.attention, cpu.attention_step } do
      assert.is_true(limits.dtypes.float64 and limits.dtypes.bfloat16)
      assert.is_nil(limits.multiple or limits.widest)
    end
  end)
end)

describe("capabilities #cuda", function()
  if not gpu.device then return pending(gpu.absent) end

  it("of a GPU are streams, graphs and a compiler, and attention on some heads", function()
    local can = capabilities(gpu.device)
    assert.same(
      { false, true, true, "cuda", true },
      { can.has_host_memory, can.has_streams, can.has_graphs, can.dialect, can.has_fast_half }
    )
    assert.equal(8, can.attention.multiple)
    assert.is_true(can.attention.widest == 128 or can.attention.widest == 256)
    assert.same(
      { false, true },
      { can.attention.dtypes.float32, can.attention_step.dtypes.float32 }
    )
  end)
end)
