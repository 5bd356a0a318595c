-- Holds every op's gradients to finite differences in float64, and those in other dtypes and
-- layouts to the float64 ones.
local Case = require "spec.support.case"
local catalogue = require "spec.support.catalogue"
local compare = require "spec.support.compare"
local dtypes = require "spec.support.dtypes"
local layout = require "spec.support.layout"
local neap = require "neap"
local trials = require "spec.support.trials"

local function joined(tensors)
  local parts = {}
  for _, x in ipairs(tensors) do
    if dtypes.is_float(x.dtype) then parts[#parts + 1] = x:flatten() end
  end
  return neap.cat(parts)
end

local function check_first(case)
  local tensors = case:tensors("cpu", "contiguous", true)
  neap.gradcheck(function(...) return joined(case:apply({ ... }, "cpu")) end, tensors)
end

-- The upstream gradient is one more input, so that each rule is differentiated in that too.
local function check_second(case)
  local tensors = case:tensors("cpu", "contiguous", true)
  local upstream = Case.weights(joined(case:apply(tensors, "cpu")))
  upstream.requires_grad = true
  neap.gradcheck(function(weights, ...)
    local inputs, leaves = { ... }, {}
    for _, x in ipairs(inputs) do
      if x.requires_grad then leaves[#leaves + 1] = x end
    end
    local y = joined(case:apply(inputs, "cpu"))
    return joined(neap.gradients(y, leaves, { upstream = weights, create_graph = true }))
      + 0 * weights:sum() -- keeps a graph where every gradient is a constant
  end, { upstream, unpack(tensors) })
end

local function check_none(case)
  local tensors = case:tensors("cpu", "contiguous", true)
  for i, y in ipairs(case:apply(tensors, "cpu")) do
    assert.is_false(y.requires_grad, ("result %d requires a gradient"):format(i))
  end
end

local function try_differences(try, case)
  try(case, "first derivatives", function() check_first(case) end)
  if case.derivatives > 1 then
    try(case, "second derivatives", function() check_second(case) end)
  end
  local call = case:in_place()
  if not call then return end
  local in_place = case:with { call = function(x, ...) return call(x:clone(), ...) end }
  try(case, "in place", function() check_first(in_place) end)
end

local function try_layouts(try, case)
  local wanted
  for _, name in ipairs(case:layouts(layout.names)) do
    try(case, name, function()
      wanted = wanted or case:widened():run("cpu", "contiguous")
      compare.runs(case, case:run("cpu", name), wanted)
    end)
  end
end

for _, family in ipairs(catalogue.families) do
  describe(family.name, function()
    for _, op in ipairs(family) do
      if op.derivatives == 0 then
        it(op.name .. " has no gradient", function()
          trials(function(try)
            for case in Case.each(op, op.samples) do
              try(case, "contiguous", function() check_none(case) end)
            end
          end)
        end)
      else
        it(op.name .. " has the gradients of finite differences", function()
          trials(function(try)
            for case in Case.each(op, op.samples, "float") do
              if case.derivatives > 0 then
                if case.dtype == "float64" then try_differences(try, case) end
                try_layouts(try, case)
              end
            end
          end)
        end)
      end
    end
  end)
end
