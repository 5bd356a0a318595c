-- ONNX's own tests, from Debian's libonnx-testdata.
local cases = require "spec.onnx.cases"
local lfs = require "lfs"
local neap = require "neap"

local DATA = "/usr/share/libonnx-testdata/data/"
local test = lfs.attributes(DATA) and it or pending

describe("ONNX's tests", function()
  for name, least in pairs {
    node = 0.9,
    ["pytorch-converted"] = 0.9,
    ["pytorch-operator"] = 0.85,
    simple = 0.6,
  } do
    test(("pass or are refused by name, in %s"):format(name), function()
      local lines = cases.judge_all(DATA .. name)
      assert.same({}, lines.wrong)
      assert.is_true(#lines.passed >= least * (#lines.passed + #lines.near + #lines.refused))
    end)
  end

  test("pass when compiled", function()
    for name in
      ("gather_0 lstm_with_peepholes maxpool_2d_ceil scan9_sum shape_start_1 convtranspose_pads"):gmatch "%S+"
    do
      assert.same({ "passed" }, { cases.judge(DATA .. "node/test_" .. name, neap.compile) })
    end
  end)

  test("notice a wrong value", function()
    local function spoilt(model)
      return function(inputs) return { y = model(inputs).y * 1.01 } end
    end
    assert.equal("wrong", (cases.judge(DATA .. "node/test_abs", spoilt)))
    assert.equal("random", (cases.judge(DATA .. "node/test_bernoulli")))
    local function raised(model)
      return function(inputs) return { y = model(inputs).y + 1.5 } end
    end
    assert.equal("wrong", (cases.judge(DATA .. "node/test_bernoulli", raised)))
  end)
end)
