-- Holds every op on the GPU to the CPU, forward and backward.
local Case = require "spec.support.case"
local catalogue = require "spec.support.catalogue"
local compare = require "spec.support.compare"
local gpu = require "spec.support.gpu"
local layout = require "spec.support.layout"
local trials = require "spec.support.trials"

local LARGE_LAYOUTS = { "contiguous", "unaligned" }

local function check_run(case, layout_name)
  case.wanted = case.wanted or case:run("cpu", "contiguous")
  local got = case:run(gpu.device, layout_name)
  compare.runs(case, got, case.wanted)
  for i, entry in ipairs(got) do
    assert.equal(case.wanted[i][2].dtype, entry[2].dtype, "the dtype of " .. entry[1])
    assert.equal(gpu.device, entry[2].device, "the device of " .. entry[1])
  end
end

local function try_in_place(try, case)
  local call, wanted = case:in_place()
  if not call then return end
  try(case, "in place", function()
    local tensors = case:tensors(gpu.device, case:layouts({ "unaligned" })[1])
    case:with({ call = call }):apply(tensors, gpu.device)
    compare.tensors("the tensor", tensors[1], wanted)
  end)
end

local function try_samples(try, op, samples, layouts)
  for case in Case.each(op, samples) do
    for _, name in ipairs(case:layouts(layouts)) do
      try(case, name, function() check_run(case, name) end)
    end
    if case.dtype == "float32" then try_in_place(try, case) end
  end
end

for _, family in ipairs(catalogue.families) do
  describe(family.name .. " #cuda", function()
    if not gpu.device then return pending(gpu.absent) end
    for _, op in ipairs(family) do
      it(op.name .. " matches the CPU", function()
        trials(function(try)
          try_samples(try, op, op.samples, layout.names)
          try_samples(try, op, op.large, LARGE_LAYOUTS)
        end)
      end)
    end
  end)
end
