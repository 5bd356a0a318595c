-- Turns launches into programs, with a slot for each piece of memory that they use.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local lines_text = require "neap.compile.ir.lines"
local memory = require "neap.compile.passes.memory"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---@class Plan
---@field programs userdata[] to run in turn
---@field refresh userdata? makes the half-precision copies of `weights`
---@field weights Tensor[]
---@field slots (Tensor|false)[] false where each call fills it
---@field arenas Arena[]
---@field outputs Buffer[] each call makes these anew
---@field homes table<Buffer, Buffer> where an input or a result lies outside the call, if not in itself
---@field factors table<Buffer, View> see `defer.scales`

---A device's memory: one slot that holds the gradients, and one for everything that does not last.
---A device has several where one allocation cannot be so large.
---@class Arena
---@field device string
---@field number integer among the device's
---@field lasting_slot integer
---@field lasting integer bytes
---@field scratch_slot integer
---@field scratch integer bytes

---Splits off the steps that can be one graph: those on the only GPU, if nothing comes back from it.
---@param steps Step[]
---@return Step[] first
---@return Step[] graph
local function split(steps)
  local first, graph = {}, {}
  for _, s in ipairs(steps) do
    local is_early = s.device == "cpu" or s.op == "transfer"
    if s.op == "transfer" and s.device == "cpu" then return steps, {} end
    if not is_early and s.device ~= (graph[1] or s).device then return steps, {} end
    table.insert(is_early and first or graph, s)
  end
  return first, graph
end

---@param to Buffer
---@param from Buffer
---@return Step
local function copy(to, from)
  local compute = dtype.is_float(to.dtype) and dtype.compute(to.dtype) or "int64"
  return step.elementwise("copy", compute, view.of(to), view.of(from))
end

local LAUNCH_BYTES = 4 * 2 ^ 20 -- whose copy takes as long as a launch outside a graph adds
-- Every rank must keep these in its graph.
local IS_COLLECTIVE = { all_reduce = true, broadcast = true, average_to = true }
IS_COLLECTIVE.all_gather, IS_COLLECTIVE.reduce_scatter, IS_COLLECTIVE.all_to_all = true, true, true

---Takes the last steps out of a graph, as far as that saves more in copies of results than it costs.
---@param graph Step[]
---@param results Buffer[]
---@return Step[] tail
local function take_tail(graph, results)
  local uses, begun, gain, best, cut = step.uses(graph), {}, 0, 0, #graph + 1
  for _, buffer in ipairs(results) do
    local at = uses[buffer] and not buffer.is_gradient and uses[buffer][1].at
    if at then begun[at] = (begun[at] or 0) + buffer.count * dtype.size[buffer.dtype] end
  end
  for at = #graph, 1, -1 do
    if IS_COLLECTIVE[graph[at].op] then break end
    gain = gain + (begun[at] or 0) - LAUNCH_BYTES
    if gain > best then
      best, cut = gain, at
    end
  end
  local tail = {}
  for at = cut, #graph do
    tail[#tail + 1], graph[at] = graph[at], nil
  end
  return tail
end

---A graph is tied to its addresses. So the results that it uses are copied out of fixed places, and
---the inputs that `is_copied` are copied in.
---@param plan Plan
---@param trace Trace
---@param uses table<Buffer, Use[]>
---@param in_graph table<Buffer, Use[]>
---@return Step[] before
---@return Step[] after
local function stage(plan, trace, uses, in_graph)
  local before, after = {}, {}
  local function home_for(buffer)
    plan.homes[buffer] =
      { device = buffer.device, dtype = buffer.dtype, count = buffer.count, is_input = true }
    return plan.homes[buffer]
  end
  for _, input in ipairs(trace.inputs) do
    local buffer = input.buffer
    if input.is_copied and uses[buffer] then
      buffer.is_input, before[#before + 1] = nil, copy(buffer, home_for(buffer))
      plan.homes[buffer].is_misaligned = true -- in some calls
      if input.is_written then after[#after + 1] = copy(plan.homes[buffer], buffer) end
    end
  end
  for _, buffer in ipairs(trace.made_results) do
    if in_graph[buffer] and buffer.device ~= "cpu" or buffer.is_gradient then
      after[#after + 1] = copy(home_for(buffer), buffer)
    else
      buffer.is_input = true
    end
    table.insert(plan.outputs, plan.homes[buffer] or buffer)
  end
  return before, after
end

---@param plan Plan
---@param tensor Tensor?
---@return integer
local function add_slot(plan, tensor)
  table.insert(plan.slots, tensor or false)
  return #plan.slots
end

---@param plan Plan
---@param device string
---@param lives Life[]
local function add_arenas(plan, device, lives)
  local piece = capabilities(device).largest_allocation
  local lasting, before = memory.place(lives, piece), #plan.arenas
  for _, life in ipairs(lives) do
    local part = life.place < lasting and "lasting" or "scratch"
    local place = life.place - (part == "scratch" and lasting or 0)
    local number = math.floor(place / piece) + 1
    for new = #plan.arenas - before + 1, number do
      local arena = { device = device, number = new, lasting = 0, scratch = 0 }
      arena.lasting_slot, arena.scratch_slot = add_slot(plan), add_slot(plan)
      table.insert(plan.arenas, arena)
    end
    local arena, buffer = plan.arenas[before + number], life.buffer
    buffer.slot, buffer.place = arena[part .. "_slot"], place % piece
    arena[part] = math.max(arena[part], buffer.place + life.bytes)
  end
end

---@param plan Plan
---@param buffers Buffer[]
---@param steps Step[]
---@param graph Step[]
local function place_buffers(plan, buffers, steps, graph)
  local uses, used = step.uses(steps)
  local devices, lives_on, life_of, guests, seen = {}, {}, {}, {}, {}
  for _, list in ipairs { used, buffers } do
    for _, buffer in ipairs(list) do
      if view.is_outer(buffer) then
        buffer.slot = buffer.slot or add_slot(plan, buffer.tensor)
      elseif buffer.host and not seen[buffer] then
        guests[#guests + 1] = buffer
      elseif not seen[buffer] then
        if not lives_on[buffer.device] then
          lives_on[buffer.device], devices[#devices + 1] = {}, buffer.device
        end
        life_of[buffer] = memory.life(buffer, uses[buffer] or {})
        table.insert(lives_on[buffer.device], life_of[buffer])
      end
      seen[buffer] = true
    end
  end
  for _, guest in ipairs(guests) do
    memory.extend(life_of[guest.host], uses[guest])
  end
  local graph_lives = graph[1] and lives_on[graph[1].device] or {}
  memory.lengthen(graph_lives, #steps)
  for _, device in ipairs(devices) do
    add_arenas(plan, device, lives_on[device])
  end
  for _, guest in ipairs(guests) do
    guest.slot, guest.place = guest.host.slot, guest.host.place
  end
  memory.link(graph, graph_lives)
end

---@param steps Step[]
---@param launches Launches
local function load_kernels(steps, launches)
  for _, s in ipairs(steps) do
    if s.source then
      return require("neap.compile.codegen.launches").load(steps, launches.target_of)
    end
  end
end

---The launches of copies and casts that no stage has printed, where they have no kernels of their own.
---@param steps Step[]
---@param launches Launches
---@return Step[]
local function runnable(steps, launches)
  local all = {}
  for _, s in ipairs(steps) do
    local target = launches.target_of(s.device)
    for _, each in
      ipairs(target.has_own_kernels and { s } or require "neap.compile.lone"(s, target))
    do
      all[#all + 1] = each
    end
  end
  load_kernels(all, launches)
  return all
end

---@param trace Trace
---@param launches Launches
---@param matmul integer flags to give every GEMM
---@param arrange (fun(graph: Step[], plan: Plan): Step[])? for tests: treats the steps as a graph, and runs these for it
---@return Plan
return function(trace, launches, matmul, arrange)
  local plan = { programs = {}, weights = {}, slots = {}, arenas = {}, outputs = {}, homes = {} }
  local steps, casts = launches.steps, launches.casts
  plan.factors = launches.factors
  for i, cast in ipairs(casts) do
    local half = cast.outputs[1].buffer
    half.tensor = half.tensor or core.pin(core.ops.empty(half.dtype, half.device, half.count))
    plan.weights[i] = cast.inputs[1].buffer.tensor
  end
  for _, s in ipairs(steps) do
    s.matmul, s.where = bit.bor(s.matmul or 0, matmul), lines_text(s.lines)
    local bytes = not (s.source and s.op == "generated") and core.workspace(s) or 0
    s.workspace = bytes > 0 and view.new(s.device, "uint8", { bytes }) or nil
  end
  local first, graph, tail = {}, steps, {}
  if not arrange then
    first, graph = split(steps)
    tail = take_tail(graph, trace.made_results)
    load_kernels(steps, launches)
  end
  local before, after = stage(plan, trace, step.uses(steps), (step.uses(graph)))
  before, after =
    step.joined(runnable(before, launches), first), step.joined(tail, runnable(after, launches))
  casts = runnable(casts, launches)
  place_buffers(plan, trace.buffers, step.joined(casts, before, graph, after), graph)
  for _, part in ipairs { before, arrange and arrange(graph, plan) or graph, after } do
    local device = part == graph and graph[1] and graph[1].device or nil
    if #part > 0 then table.insert(plan.programs, core.program(part, #plan.slots, device)) end
  end
  plan.refresh = #casts > 0 and core.program(casts, #plan.slots) or nil
  return plan
end
