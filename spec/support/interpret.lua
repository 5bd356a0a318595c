-- Compiles a function for a GPU, and runs that plan on the CPU: a template as the steps that it means,
-- and the launches in the most contrary order that the graph's links allow.
local cache = require "neap.compile.cache"
local core = require "neap.core"
local plan_of = require "neap.compile.plan"
local print_for_cpu = require "neap.compile.codegen.cpu"
local stages = require "neap.compile.stages"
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

local function add_meaning(steps, s, plan)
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
