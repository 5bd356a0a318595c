-- Holds float32 to float64 on the large samples, where the CPU uses its threads and vectors.
local Case = require "spec.support.case"
local catalogue = require "spec.support.catalogue"
local compare = require "spec.support.compare"
local trials = require "spec.support.trials"

for _, family in ipairs(catalogue.families) do
  describe(family.name, function()
    for _, op in ipairs(family) do
      if op.reference and Case.each(op, op.large, "float32")() then
        it(op.name .. " is accurate on large inputs", function()
          trials(function(try)
            for case in Case.each(op, op.large, "float32") do
              try(case, "against float64", function()
                local wanted = case:widened():run("cpu", "contiguous")
                compare.runs(case, case:run("cpu", "contiguous"), wanted)
              end)
            end
          end)
        end)
      end
    end
  end)
end
