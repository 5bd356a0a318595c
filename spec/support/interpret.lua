-- Compiles a function for a GPU, and runs that plan on the CPU: a template as the steps that it means,
-- and the launches in the most contrary order that the graph's links allow.
local cache = require "neap.compile.cache"
local core = require "neap.core"
local formula = require "neap.compile.ir.formula"
local plan_of = require "neap.compile.plan"
local print_for_cpu = require "neap.compile.codegen.cpu"
local stages = require "neap.compile.stages"
local step = require "neap.compile.ir.step"
local target = require "neap.compile.target"
local view = require "neap.compile.ir.view"

local function latest_first(graph)
  local ordered, is_done = {}, {}
  local function run(at)
    if is_done[at] then return end
    is_done[at] = true
    for _, earlier in ipairs(graph[at].follows) do
      run(earlier)
    end
    ordered[#ordered + 1] = graph[at]
  end
  for at = #graph, 1, -1 do
    run(at)
  end
  return ordered
end

local function give_memory(buffer, plan)
  table.insert(plan.slots, core.pin(core.ops.empty(buffer.dtype, "cpu", buffer.count)))
  buffer.slot, buffer.place = #plan.slots, 0
end

-- What kernels/device/odds.cuh does, in primitive steps. A row's whole sum goes to its first tile.
local function odds_as_steps(s, plan)
  local steps, is_known = {}, {}
  local f, x, weight, bias, references, targets, raised = formula(steps, s), unpack(s.inputs, 1, 6)
  local odds, sums = unpack(s.outputs)
  local product = f:add(step.elementwise("linear", "float32", odds, x, weight))
  steps[1].kernel, steps[1].attrs, steps[1].inputs[3] = "matmul", { 1 }, bias
  local is_target = f:as("int64"):op("eq", f:ramp { odds.shape[2] }, targets)
  local logits = f:op("where", is_target, -math.huge, product)
  local wide = f:op("exp", logits - references)
  local sum, top = f:reduce("sum", wide), f:op("maximum", f:reduce("max", logits), raised)
  f:set(odds, wide)
  f:set(sums, 0)
  f:set(view.narrow(sums, 2, 0, 1), sum)
  f:into(raised, "where", f:op("le", sum, 2 ^ 40), raised, top)
  step.each_view(s, function(v) is_known[v.buffer] = true end)
  for _, buffer in ipairs(select(2, step.uses(steps))) do
    if not is_known[buffer] then give_memory(buffer, plan) end
  end
  return steps
end

local function add_meaning(steps, s, plan)
  if s.kernel == "odds" then s.parts = odds_as_steps(s, plan) end
  if s.inside then give_memory(s.inside, plan) end
  for _, buffer in ipairs(s.passed or {}) do
    give_memory(buffer, plan)
  end
  for _, part in ipairs(s.parts or {}) do
    add_meaning(steps, part, plan)
  end
  if s.parts then return end
  if s.body then
    s.alone = nil
    print_for_cpu(s)
  end
  s.follows, steps[#steps + 1] = nil, s
  if not s.workspace and core.workspace(s) > 0 then
    s.workspace = view.new("cpu", "uint8", { core.workspace(s) })
    give_memory(s.workspace.buffer, plan)
  end
end

local function arrange(graph, plan)
  local steps = {}
  for _, s in ipairs(latest_first(graph)) do
    add_meaning(steps, s, plan)
  end
  return steps
end

-- With few processors, small tensors reach the templates and reuse memory. `seen` gets each plan's launches.
return function(fn, processors, seen)
  return cache(fn, function(trace)
    local gpu = setmetatable(
      { least_reused = processors and 0 },
      { __index = target.gpu(90, processors) }
    )
    local launches = stages(trace.steps, gpu)
    if seen then seen(launches.steps) end
    for _, s in ipairs(launches.steps) do
      if s.entries then s.attrs = { unpack(s.attrs, 1, s.handle_at - 1) } end
      if s.hole then print_for_cpu(s) end
    end
    return plan_of(trace, launches, 0, arrange)
  end)
end
