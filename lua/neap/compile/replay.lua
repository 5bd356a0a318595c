-- Runs a plan: fills its slots, and leaves the results, gradients and random state that the
-- function would have.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local generator = require "neap.base.generator"

---Scratch memory holds nothing between calls, so all the plans on a device share it.
---@type table<string, { tensor: Tensor?, bytes: integer }>
local shared_scratch = setmetatable({}, { __mode = "v" })

---@param device string
---@param bytes integer
---@return Tensor
local function new_arena(device, bytes) return core.pin(core.ops.empty("uint8", device, bytes)) end

---@class Replay
---@field trace Trace
---@field plan Plan
---@field scratch table<Arena, { tensor: Tensor?, bytes: integer }>
---@field versions integer[] of the weights, when their copies were last right
---@field seed integer? in the keys
local Replay = {}
Replay.__index = Replay

---@param arena Arena
function Replay:fill_arena(arena)
  local slots, scratch = self.plan.slots, self.scratch[arena]
  if not scratch.tensor or scratch.bytes < arena.scratch then
    if scratch.tensor then core.free(scratch.tensor) end
    scratch.tensor = nil
    scratch.tensor, scratch.bytes = new_arena(arena.device, arena.scratch), arena.scratch
  end
  slots[arena.scratch_slot] = scratch.tensor
  -- A gradient that the user has kept must not be overwritten.
  local lasting = slots[arena.lasting_slot]
  if lasting and core.is_shared(lasting) then collectgarbage() end
  if not lasting or core.is_shared(lasting) then
    slots[arena.lasting_slot] = new_arena(arena.device, arena.lasting)
    if lasting then core.free(lasting) end
  end
end

---@param v View
---@param is_outside boolean look where the buffer lies outside the call
---@return Tensor
function Replay:tensor(v, is_outside)
  local buffer = is_outside and self.plan.homes[v.buffer] or v.buffer
  local bytes = (buffer.place or 0) + v.offset * dtype.size[v.dtype]
  local x = core.view_of(self.plan.slots[buffer.slot], bytes, v)
  return v.is_complex and core.detach(core.ops.as_complex(x)) or x
end

function Replay:start_random()
  local random, state = self.trace.random, generator.save()
  for _, key in pairs(random.keys) do
    if self.seed ~= state.seed then core.in_place.copy(core.ops.select(key, 1, 1), state.seed) end
    core.in_place.copy(core.ops.select(key, 1, 2), state.draws)
  end
  self.seed, state.draws = state.seed, state.draws + random.after.draws
  generator.restore(random.after.keys == random.keys and state or random.after)
end

function Replay:run_programs()
  local plan, is_stale = self.plan, false
  for i, weight in ipairs(plan.weights) do
    is_stale = is_stale or core.version(weight) ~= self.versions[i]
  end
  if is_stale then core.run(plan.refresh, plan.slots) end
  for _, program in ipairs(plan.programs) do
    core.run(program, plan.slots)
  end
  for i, weight in ipairs(plan.weights) do
    self.versions[i] = core.version(weight)
  end
end

---@return Tensor[]
function Replay:results()
  local results = {}
  for i, result in ipairs(self.trace.results) do
    results[i] = self:tensor(result.view, true)
    if result.is_sealed then core.seal(results[i]) end
  end
  return results
end

---@param arguments Tensor[]
---@param inputs Tensor[] one for each of the trace's
---@return Tensor[] results one for each of the trace's
function Replay:run(arguments, inputs)
  local trace, plan = self.trace, self.plan
  for _, prepare in ipairs(trace.preparations) do
    prepare()
  end
  for i, input in ipairs(trace.inputs) do
    plan.slots[(plan.homes[input.buffer] or input.buffer).slot] = inputs[i]
  end
  for _, leaf in ipairs(trace.leaves) do
    if leaf.after ~= nil then core.set_grad(arguments[leaf.argument] or leaf.tensor, nil) end
  end
  for _, arena in ipairs(plan.arenas) do
    self:fill_arena(arena)
  end
  for _, buffer in ipairs(plan.outputs) do
    plan.slots[buffer.slot] = core.ops.empty(buffer.dtype, buffer.device, buffer.count)
  end
  self:start_random()
  self:run_programs()
  local factors = {}
  for _, leaf in ipairs(trace.leaves) do
    if leaf.after then
      local x, factor = arguments[leaf.argument] or leaf.tensor, plan.factors[leaf.after.buffer]
      if factor and not factors[factor] then factors[factor] = self:tensor(factor, false) end
      if leaf.argument then core.set_requires_grad(x, true) end
      core.set_grad(x, self:tensor(leaf.after, not leaf.after.buffer.is_gradient), factors[factor])
    end
  end
  for i, is_required in pairs(trace.requires_grad) do
    core.set_requires_grad(arguments[i], is_required)
  end
  local results = self:results()
  for _, input in ipairs(trace.inputs) do
    plan.slots[(plan.homes[input.buffer] or input.buffer).slot] = false
  end
  return results
end

---@param trace Trace
---@param plan Plan
---@return Replay
return function(trace, plan)
  local scratch = {}
  for _, arena in ipairs(plan.arenas) do
    local key = arena.device .. " " .. arena.number
    scratch[arena] = shared_scratch[key] or { bytes = 0 }
    shared_scratch[key] = scratch[arena]
  end
  trace.steps = {}
  return setmetatable({ trace = trace, plan = plan, scratch = scratch, versions = {} }, Replay)
end
