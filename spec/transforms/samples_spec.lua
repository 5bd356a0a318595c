-- Holds the transforms of every op's samples to loops over the examples, and to finite differences.
-- A run tries one sample of each op, which NEAP_SPEC_SEED picks; NEAP_SPEC_COUNT tries more.
local Case = require "spec.support.case"
local catalogue = require "spec.support.catalogue"
local compare = require "spec.support.compare"
local core = require "neap.core"
local dtypes = require "spec.support.dtypes"
local library = require "spec.transforms.library"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local over_examples = require "spec.transforms.looped"
local trials = require "spec.support.trials"

local SEED = tonumber(os.getenv "NEAP_SPEC_SEED") or 0
local COUNT = tonumber(os.getenv "NEAP_SPEC_COUNT") or 1
local EXAMPLES, STEP = 3, 1e-6

local function set_of(names)
  local set = {}
  for name in names:gmatch "%S+" do
    set[name] = true
  end
  return set
end

local READS =
  set_of "item totable allclose equal nonzero masked_select unique unique_consecutive x[mask]"

-- These take as many random numbers as their parameters need, so examples cannot share a draw.
local REJECTS = set_of "binomial poisson"

-- Whether an op was right to raise this: it reads values on the host, or writes to a shared tensor.
local function is_excused(name, mapped, problem)
  if problem:find "the host cannot read" or problem:find "true_places" then
    return READS[name:match "^%S+"]
  end
  local writes = name:find "_$" or name:find " = "
  return writes and not mapped[1] and problem:find "tensor that they share"
end

local function results_of(case, tensors, device)
  local list = {}
  for _, y in ipairs(case:apply(tensors, device)) do
    list[#list + 1] = neap.is_tensor(y) and y or nil
  end
  return list
end

local function is_tracked(case, i)
  return case.derivatives > 0
    and dtypes.is_float(case.drawn[i].dtype)
    and not case.inputs[i].constant
end

-- The inputs: those that are `mapped` have other values in each example, along that dimension.
local function inputs_of(case, mapped, device)
  local inputs, leaves = {}, {}
  for i, stand_in in ipairs(case.inputs) do
    local examples = {}
    for e = 1, mapped[i] and EXAMPLES or 0 do
      examples[e] = stand_in.draw(case.dtype)
    end
    inputs[i] = (mapped[i] and neap.stack(examples, mapped[i]) or case.drawn[i]:clone()):to(device)
    if is_tracked(case, i) then
      inputs[i].requires_grad, leaves[#leaves + 1] = true, inputs[i]
    end
  end
  return inputs, leaves
end

local function looped(fn, mapped, inputs)
  return over_examples(EXAMPLES, function(e)
    local own = {}
    for i, x in ipairs(inputs) do
      own[i] = mapped[i] and x:select(mapped[i], e) or x
    end
    return fn(unpack(own))
  end)
end

local function check_same(case, what, got, wanted)
  assert.equal(#wanted, #got)
  for k, y in ipairs(got) do
    assert.equal(wanted[k].dtype, y.dtype)
    local tolerance = math.max(dtypes.tolerance(y.dtype), dtypes.tolerance(case.dtype))
    compare.tensors(("%s %d"):format(what, k), y, wanted[k], 4 * case.slack * tolerance)
  end
end

-- A number that depends on each float among the results, by fixed weights.
local function loss_of(results)
  local loss
  for _, y in ipairs(results) do
    if y.requires_grad then
      local weights = neap.arange(1, y:numel(), { device = y.device }):view(y.shape) % 5 - 1.5
      local term = (y:to "float64" * weights):sum()
      loss = loss and loss + term:to(loss.device) or term
    end
  end
  return loss
end

local function gradients_of(results, leaves)
  local loss = loss_of(results)
  return loss and neap.gradients(loss, leaves, { retain_graph = true }) or {}
end

-- The op's results, and then its gradients.
local function with_gradients(case, device)
  return function(...)
    local inputs, leaves = { ... }, {}
    for _, x in ipairs(inputs) do
      leaves[#leaves + 1] = x.requires_grad and x or nil
    end
    local results = results_of(case, inputs, device)
    for _, grad in ipairs(gradients_of(results, leaves)) do
      results[#results + 1] = grad
    end
    return results
  end
end

local function check_vmap(case, mapped, device)
  local fn, inputs, leaves = with_gradients(case, device), inputs_of(case, mapped, device)
  local ok, got = pcall(neap.vmap(fn, { in_dims = mapped, randomness = "same" }), unpack(inputs))
  if not ok and is_excused(case.op.name, mapped, got) then return end
  assert(ok, got)
  local wanted = looped(fn, mapped, inputs)
  check_same(case, "result", got, wanted)
  check_same(case, "outer gradient", gradients_of(got, leaves), gradients_of(wanted, leaves))
end

-- The outer vmap maps the first input, and the inner one all the others, or the same one again.
local function check_nested(case, device)
  local outer, inner = {}, {}
  for i = 1, #case.inputs do
    outer[i], inner[i] = i == 1 and 1, (i > 1 or #case.inputs == 1) and 1
  end
  local inputs = inputs_of(case, inner, device)
  local first = inputs[1]:detach()
  inputs[1] = inner[1] and neap.stack { first, first:flip(1), first:roll(1, 1) }
    or inputs_of(case, outer, device)[1]
  inputs[1].requires_grad = is_tracked(case, 1)
  local fn = with_gradients(case, device)
  local once = neap.vmap(fn, { in_dims = inner, randomness = "same" })
  local got = neap.vmap(once, { in_dims = outer, randomness = "same" })(unpack(inputs))
  local function loop(...) return looped(fn, inner, { ... }) end
  check_same(case, "result", got, looped(loop, outer, inputs))
end

-- The floats among the results as one vector, as a function of the inputs that have gradients.
local function as_function(case, device)
  local inputs, places, chosen = case:tensors(device, "contiguous"), {}, {}
  for i, x in ipairs(inputs) do
    if is_tracked(case, i) then
      places[#places + 1], chosen[#chosen + 1] = i, x
    end
  end
  return function(given)
    local own, parts = { unpack(inputs) }, {}
    for j, i in ipairs(places) do
      own[i] = given[j]
    end
    for _, y in ipairs(results_of(case, own, device)) do
      parts[#parts + 1] = dtypes.is_float(y.dtype) and y:to("float64", device):flatten() or nil
    end
    return neap.cat(parts)
  end,
    chosen
end

local function check_derivatives(case, device)
  local fn, inputs = as_function(case, device)
  if not inputs[1] then return end
  local tangents, ahead, behind = {}, {}, {}
  for j, x in ipairs(inputs) do
    tangents[j] = x.dtype == "float64" and x:randn_like() or x:zeros_like()
    ahead[j], behind[j] = x + STEP * tangents[j], x - STEP * tangents[j]
  end
  local function near(what, got, wanted) -- the 1 gives a derivative of 0 a scale
    local one = neap.ones(1, { dtype = "float64", device = device })
    compare.tensors(what, neap.cat { got, one }, neap.cat { wanted, one }, 1e-6)
  end
  local wanted = (fn(ahead) - fn(behind)) / (2 * STEP)
  for _, mode in ipairs { "reverse", case.derivatives > 1 and "forward" or nil } do
    local product = wanted:zeros_like()
    for j, block in ipairs(neap.jacobian(fn, { mode = mode })(inputs)) do
      product = product + (block:reshape(#wanted, inputs[j]:numel()) * tangents[j]:flatten()):sum(2)
    end
    near("the Jacobian's product, " .. mode, product, wanted)
  end
  if case.derivatives < 2 then return end
  local value, tangent = neap.jvp(fn, { inputs }, { tangents })
  near("the value", value, fn(inputs))
  near("the tangent", tangent, wanted)
end

local function try_case(try, case, device, turn)
  local count, all, name = #case.inputs, {}, case.op.name
  for i = 1, count do
    all[i] = turn % 2 == 0 and 1 or -1
  end
  try(case, "all mapped", function() check_vmap(case, all, device) end)
  for i = 1, count > 1 and math.min(count, 6) or 0 do
    local one = {}
    for j = 1, count do
      one[j] = j == i and 1
    end
    try(case, "only " .. i .. " mapped", function() check_vmap(case, one, device) end)
  end
  if not (READS[name] or name:find "_$" or name:find " = ") then
    try(case, "nested", function() check_nested(case, device) end)
  end
  if case.dtype == "float64" then
    try(case, "derivatives", function() check_derivatives(case, device) end)
  end
  local call = case:in_place()
  if not call then return end
  local in_place = case:with { call = function(x, ...) return call(x:clone(), ...) end }
  try(case, "in place", function() check_vmap(in_place, all, device) end)
end

-- Each sample goes in its widest dtype, and some in one other.
local function try_op(try, op, device)
  for turn = SEED + #op.name, SEED + #op.name + math.min(COUNT, #op.samples) - 1 do
    local sample = op.samples[turn % #op.samples + 1]
    local kinds = dtypes.list(sample.dtypes or op.dtypes or "float")
    local other = kinds[2] and (COUNT > 1 or turn % 3 == 0) and kinds[turn % (#kinds - 1) + 2]
    for _, kind in ipairs { kinds[1], other or nil } do
      local case = Case.new(op, sample, kind)
      local has_room = case.inputs[1] and case.drawn[1].ndim <= 6
      if has_room and not REJECTS[op.name] then neap.scope(try_case, try, case, device, turn) end
    end
  end
end

on_devices("transforms of samples", function(device)
  for _, family in ipairs { library, unpack(catalogue.families) } do
    it("match loops and differences for " .. family.name, function()
      trials(function(try)
        for _, op in ipairs(family) do
          try_op(try, op, device)
        end
      end)
    end)
  end
end)

describe("vmap", function()
  it("has a rule for every primitive that can be batched", function()
    local rules, missing = require "neap.transforms.rules", {}
    local without = set_of [[
      empty full ramp link rebase overwrite true_places float8_linear attention_step attention_append draw_tokens
      all_reduce broadcast all_gather reduce_scatter launch generated adam sum_squares clip is_sound
      float8_round float8_transpose scaled_linear average_to all_to_all
      product_counts product_pattern
    ]]
    for name in pairs(core.ops) do
      if not (rules[name] or core.in_place[name] or without[name]) then
        table.insert(missing, name)
      end
    end
    assert.same({}, missing)
  end)
end)
