local process = require "spec.support.process"

describe("the progress bar, off a terminal,", function()
  it("prints twenty plain lines, and describes only those", function()
    local output = process.run {
      "-e",
      [[
        local bar, calls = require("neap").progress(1000), 0
        for step = 1, 1000 do
          bar:update(step, function() calls = calls + 1 return "call " .. calls end)
        end
        bar:print "done"
      ]],
    }
    assert.matches("^%[#%.+%] 50/1000  %d+:%d%d left  call 1\n", output)
    assert.matches("\n%[#+%] 1000/1000  0:00 left  call 20\ndone\n$", output)
    assert.is_nil(output:find "[\r\27]")
  end)
end)
