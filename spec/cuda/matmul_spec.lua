local Case = require "spec.support.case"
local catalogue = require "spec.support.catalogue"
local compare = require "spec.support.compare"
local expect = require "spec.support.expect"
local gpu = require "spec.support.gpu"
local neap = require "neap"
local trials = require "spec.support.trials"

local set_matmul = neap.cuda.set_matmul

local DEFAULTS = { kernel = "cublas", tf32 = false }

describe("set_matmul", function()
  after_each(function() set_matmul(DEFAULTS) end)

  it("changes only what it is given, and returns the settings as they were", function()
    assert.same(DEFAULTS, set_matmul { tf32 = true })
    assert.same({ kernel = "cublas", tf32 = true }, set_matmul { kernel = "neap" })
    assert.same({ kernel = "neap", tf32 = true }, set_matmul())
  end)

  it("refuses an unknown kernel", function()
    expect.error(function() set_matmul { kernel = "fast" } end, "set_matmul", "'fast'")
  end)

  describe("#cuda", function()
    if not gpu.device then return pending(gpu.absent) end

    for _, name in ipairs { "matmul", "matmul_bias", "matmul_bt", "linear" } do
      it("gives the CPU's " .. name .. " with neap's own kernel", function()
        local op = catalogue.ops[name]
        set_matmul { kernel = "neap" }
        trials(function(try)
          for case in Case.each(op, op.large, "float") do
            local wanted = case:run("cpu", "contiguous")
            for _, layout in ipairs(case:layouts { "contiguous", "unaligned" }) do
              try(
                case,
                layout,
                function() compare.runs(case, case:run(gpu.device, layout), wanted) end
              )
            end
          end
        end)
      end)
    end
  end)
end)
