-- Turns a trace's steps into programs, with a slot for each piece of memory that they use.
local compile_kernels = require "neap.compile.kernels"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local fuse = require "neap.compile.fuse"
local head = require "neap.compile.head"
local memory = require "neap.compile.memory"
local patterns = require "neap.compile.patterns"
local remake = require "neap.compile.remake"
local simplify = require "neap.compile.simplify"
local step = require "neap.compile.ir.step"
local tiles = require "neap.compile.tiles"
local view = require "neap.compile.ir.view"

---@class Plan
---@field programs userdata[] to run in turn
---@field refresh userdata? makes the half-precision copies of `weights`
---@field weights Tensor[]
---@field slots (Tensor|false)[] false where each call fills it
---@field rooms Room[]
---@field outputs Buffer[] each call makes these anew
---@field homes table<Buffer, Buffer> where an input or a result lies outside the call, if not in itself
---@field owed table<Buffer, View> see `patterns.clip_in_adam`

---A device's memory: one slot that holds the gradients, and one for everything that does not last.
---@class Room
---@field device string
---@field lasting_slot integer
---@field lasting integer bytes
---@field scratch_slot integer
---@field scratch integer bytes

---@param steps Step[]
---@param owed table<Buffer, View>
---@return Step[] steps
---@return Step[] casts
local function optimise(steps, owed)
  local casts
  simplify.rename(steps)
  steps = simplify.share_casts(simplify.prune(steps))
  steps = head(patterns.accumulate(patterns.join_loss(simplify.skip_copies(steps))))
  steps, casts = patterns.cast_in_adam(patterns.clip_in_adam(steps, owed))
  return tiles(simplify.skip_copies(compile_kernels(fuse(remake(steps))))), casts
end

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

---A graph is tied to its addresses. So on a GPU, results are copied out of fixed places, and the
---inputs that `is_copied` are copied in.
---@param plan Plan
---@param trace Trace
---@param uses table<Buffer, Use[]>
---@return Step[] before
---@return Step[] after
local function stage(plan, trace, uses)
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
      if input.is_written then after[#after + 1] = copy(plan.homes[buffer], buffer) end
    end
  end
  for _, buffer in ipairs(trace.made_results) do
    if uses[buffer] and buffer.device ~= "cpu" or buffer.is_gradient then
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
---@param buffers Buffer[]
---@param steps Step[]
---@param graph Step[]
local function place_buffers(plan, buffers, steps, graph)
  local uses, used = step.uses(steps)
  local lives_on, seen = {}, {}
  for _, list in ipairs { used, buffers } do
    for _, buffer in ipairs(list) do
      if view.is_outer(buffer) then
        buffer.slot = buffer.slot or add_slot(plan, buffer.tensor)
      elseif not seen[buffer] then
        if not lives_on[buffer.device] then
          lives_on[buffer.device] = {}
          table.insert(plan.rooms, { device = buffer.device })
        end
        table.insert(lives_on[buffer.device], memory.life(buffer, uses[buffer] or {}))
      end
      seen[buffer] = true
    end
  end
  local graph_lives = graph[1] and lives_on[graph[1].device] or {}
  memory.lengthen(graph_lives, #steps)
  for _, room in ipairs(plan.rooms) do
    room.lasting, room.scratch = memory.place(lives_on[room.device])
    room.lasting_slot, room.scratch_slot = add_slot(plan), add_slot(plan)
    for _, life in ipairs(lives_on[room.device]) do
      local is_low = life.place < room.lasting
      life.buffer.slot = is_low and room.lasting_slot or room.scratch_slot
      life.buffer.place = life.place - (is_low and 0 or room.lasting)
    end
  end
  memory.link(graph, graph_lives)
end

---@param ... Step[]
---@return Step[]
local function joined(...)
  local all = {}
  for _, steps in ipairs { ... } do
    for _, s in ipairs(steps) do
      all[#all + 1] = s
    end
  end
  return all
end

---@param s Step
---@return string
local function product_name(s)
  local out, a = s.outputs[1], s.inputs[1] --[[@as View]]
  local n, k = out.shape[#out.shape] or 1, a.shape[#a.shape]
  return ("%s %d x %d x %d"):format(s.op, view.count(out) / n, k, n)
end

---@param trace Trace
---@param matmul integer flags to give every product
---@return Plan
return function(trace, matmul)
  local plan =
    { programs = {}, weights = {}, slots = {}, rooms = {}, outputs = {}, homes = {}, owed = {} }
  local steps, casts = optimise(trace.steps, plan.owed)
  for i, cast in ipairs(casts) do
    local half = cast.outputs[1].buffer
    half.tensor = core.pin(core.ops.empty(half.dtype, half.device, half.count))
    plan.weights[i] = cast.inputs[1].buffer.tensor
  end
  for _, s in ipairs(steps) do
    s.matmul = bit.bor(s.matmul or 0, matmul)
    if s.kernel == "matmul" then s.name = product_name(s) end
    local bytes = core.workspace(s)
    s.workspace = bytes > 0 and view.new(s.device, "uint8", { bytes }) or nil
  end
  local before, after = stage(plan, trace, (step.uses(steps)))
  local first, graph = split(steps)
  before = joined(before, first)
  place_buffers(plan, trace.buffers, joined(casts, before, graph, after), graph)
  for _, part in ipairs { before, graph, after } do
    local device = part == graph and graph[1] and graph[1].device or nil
    if #part > 0 then table.insert(plan.programs, core.program(part, #plan.slots, device)) end
  end
  plan.refresh = #casts > 0 and core.program(casts, #plan.slots) or nil
  return plan
end
