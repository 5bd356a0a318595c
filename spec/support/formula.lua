-- Entries of spec/samples for ops that are formulas of others. Their primitives are tried in every
-- dtype and layout, so fewer do here.
local Array = require "spec.support.array"
local neap = require "neap"

local formula = {}

-- An entry from a reference and its samples. Other fields may stand among the samples.
function formula.entry(reference, samples)
  local entry = { reference = reference, samples = { unpack(samples) } }
  entry.dtypes, entry.layouts = "float64 float32 bfloat16", { "transposed" }
  for key, value in pairs(samples) do
    if type(key) == "string" then entry[key] = value end
  end
  return entry
end

-- An entry whose results are written out. `results[n]` lists those of the sample with n arguments.
-- It has no gradient, unless `derivatives` says so.
function formula.known(samples)
  local results = samples.results
  samples.results, samples.derivatives = nil, samples.derivatives or 0
  return formula.entry(function(...)
    local arrays = {}
    for i, nested in ipairs(results[select("#", ...)]) do
      arrays[i] = Array.from_tensor(neap.tensor(nested, { dtype = "float64" }))
    end
    return unpack(arrays)
  end, samples)
end

-- The same for one sample, with gradients.
function formula.gives(sample, ...)
  return formula.known { sample, results = { [table.maxn(sample)] = { ... } }, derivatives = 2 }
end

function formula.sum(list)
  local sum = 0
  for _, value in ipairs(list) do
    sum = sum + value
  end
  return sum
end

function formula.mean(list) return formula.sum(list) / #list end

return formula
