-- Holds vmap of random programs, with their views and writes in place, to a loop: eager, compiled,
-- and planned for a GPU.
local Draft = require "spec.support.program.draft"
local compare = require "spec.support.compare"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local over_examples = require "spec.transforms.looped"
local program = require "spec.support.program"
local seeds = require "spec.support.seeds"

local EXAMPLES = 3

local function slice(x, key) return x[key] end

local function ignore() end

local function gradients_of(results, leaves)
  local loss
  for _, y in ipairs(results) do
    if y.requires_grad then loss = (y:to "float64" / 4):sin():sum() + (loss or 0) end
  end
  return loss and neap.gradients(loss, leaves, { retain_graph = true }) or {}
end

-- The program as a function of its inputs, which gives its results, those inputs, and their gradients.
local function function_of(written)
  local source = written.source:gsub("[^\n]*opt[^\n]*", ""):gsub("neap%.no_grad.-\nend%)", "")
  local names = {}
  for i, input in ipairs(written.inputs) do
    names[i] = input.name
  end
  local chunk =
    assert(loadstring(("local %s = select(1, ...)\n%s"):format(table.concat(names, ", "), source)))
  setfenv(chunk, { neap = neap, select = select, slice = slice, backward = ignore })
  return function(...)
    local leaves, inputs = {}, { ... }
    for i, input in ipairs(written.inputs) do
      leaves[#leaves + 1] = input.is_leaf and inputs[i] or nil
    end
    local fn, arguments = chunk(...)
    local results = { fn(unpack(arguments)) }
    for _, list in ipairs { gradients_of(results, leaves), inputs } do
      table.move(list, 1, #list, #results + 1, results)
    end
    return results
  end
end

-- Leaves are shared in every other program. The other inputs are mapped, as they may be written to.
local function inputs_of(written, seed)
  local inputs, dims, leaves = {}, {}, {}
  for i, input in ipairs(written.inputs) do
    local examples = {}
    for e = 1, EXAMPLES do
      examples[e] = Draft.contents(input, e, "cpu")
    end
    dims[i] = not (i > 1 and input.is_leaf and seed % 2 == 0) and 1
    inputs[i] = dims[i] and neap.stack(examples) or examples[1]
    if input.is_leaf then
      inputs[i].requires_grad, leaves[#leaves + 1] = true, inputs[i]
    end
  end
  return inputs, dims, leaves
end

local function looped(fn, inputs, dims)
  return over_examples(EXAMPLES, function(e)
    local own = {}
    for i, x in ipairs(inputs) do
      own[i] = dims[i] and (x.requires_grad and x[e] or x[e]:clone()) or x
    end
    neap.seed(1)
    return fn(unpack(own))
  end)
end

local function check_same(written, what, got, wanted)
  assert.equal(#wanted, #got)
  local one = neap.ones(1) -- gives a scale to values that cancel
  for k, y in ipairs(got) do
    local a, b = neap.cat { y:flatten(), one }, neap.cat { wanted[k]:flatten(), one }
    compare.tensors(what .. k, a, b, 8 * math.max(written.tolerance, 1e-6))
  end
end

local function check(written, seed)
  local fn, inputs, dims, leaves = function_of(written), inputs_of(written, seed)
  local ok, wanted = pcall(looped, fn, inputs, dims)
  if not ok and wanted:find "changed in place" then return end
  assert(ok, wanted)
  local mapped = neap.vmap(fn, { in_dims = dims, randomness = "same" })
  neap.seed(1)
  local got
  ok, got = pcall(mapped, unpack(inputs))
  if not ok and seed % 2 == 0 and got:find "tensor that they share" then return end
  check_same(written, "result ", assert(ok and got, got), wanted)
  check_same(written, "outer gradient ", gradients_of(got, leaves), gradients_of(wanted, leaves))
  inputs = inputs_of(written, seed)
  neap.seed(1)
  local compiled = seed % 4 < 2 and neap.compile(mapped) or interpret(mapped, 2)
  check_same(written, "compiled result ", compiled(unpack(inputs)), wanted)
end

describe("vmap of random programs", function()
  for size, count in pairs { small = 24, wide = 4 } do
    it("matches a loop for " .. size .. " ones", function()
      seeds(count, function(seed)
        local written = program.write(program[size], seed)
        if written then neap.scope(check, written, seed) end
      end)
    end)
  end
end)
