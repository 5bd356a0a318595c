-- Holds every op to its plain reference, in each dtype and layout.
local Array = require "spec.support.array"
local Case = require "spec.support.case"
local catalogue = require "spec.support.catalogue"
local compare = require "spec.support.compare"
local dtypes = require "spec.support.dtypes"
local layout = require "spec.support.layout"
local neap = require "neap"
local trials = require "spec.support.trials"

local function result_dtype(case, i)
  local rule = case.sample.result or case.op.result or "same"
  if type(rule) == "table" then rule = rule[i] end
  if type(rule) == "function" then return rule(case.dtype) end
  if rule == "float" and not dtypes.is_float(case.dtype) then return "float32" end
  return (rule == "same" or rule == "float") and case.dtype or rule
end

local function reference_results(case)
  local wanted = { case.op.reference(case:plain_arguments()) }
  return Array.is_array(wanted[1]) and wanted or wanted[1]
end

local function check_results(case, results, wanted)
  assert.equal(#wanted, #results, "the number of results")
  for i, y in ipairs(results) do
    compare.to_array("result " .. i, y, wanted[i], dtypes.tolerance(y.dtype) * case.slack)
  end
end

local function check_forward(case, layout_name)
  local tensors = case:tensors("cpu", layout_name)
  local results, arrays = case:apply(tensors, "cpu"), {}
  for i, y in ipairs(results) do
    assert.equal(result_dtype(case, i), y.dtype, "the dtype of result " .. i)
    arrays[i] = case.op.verify and Array.from_tensor(y)
  end
  if case.op.verify then case.op.verify(arrays, case:plain_arguments()) end
  if case.op.reference then
    case.wanted = case.wanted or reference_results(case)
    check_results(case, results, case.wanted)
  end
  if case.op.name:find "_$" then return end
  for i, x in ipairs(tensors) do
    compare.to_array("the input " .. i, x, Array.from_tensor(case.drawn[i]), 0)
  end
end

local function check_in_place(case, layout_name, wanted)
  local tensors = case:tensors("cpu", layout_name)
  local results = case:apply(tensors, "cpu")
  assert.is_true(rawequal(results[1], tensors[1]), "it must return its first argument")
  compare.tensors("the tensor", tensors[1], wanted)
end

for _, family in ipairs(catalogue.families) do
  describe(family.name, function()
    for _, op in ipairs(family) do
      it(op.name .. " matches its reference", function()
        trials(function(try)
          for case in Case.each(op, op.samples) do
            for _, name in ipairs(case:layouts(layout.names)) do
              try(case, name, function() check_forward(case, name) end)
            end
          end
        end)
      end)

      if neap[op.name .. "_"] and not catalogue.ops[op.name .. "_"] then
        it(op.name .. "_ gives the same in place", function()
          trials(function(try)
            for case in Case.each(op, op.samples) do
              local call, wanted = case:in_place()
              for _, name in ipairs(call and case:layouts { "contiguous", "strided" } or {}) do
                try(
                  case,
                  name,
                  function() check_in_place(case:with { call = call }, name, wanted) end
                )
              end
            end
          end)
        end)
      end
    end
  end)
end
