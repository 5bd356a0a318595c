-- Runs a function's Lua with traced tensors for its inputs, and records its launches without running them.
local Effects = require "neap.compile.trace.effects"
local Guards = require "neap.compile.trace.guards"
local State = require "neap.compile.trace.state"
local absent = require "neap.base.absent"
local builtins = require "neap.compile.trace.builtins"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local follow = require "neap.compile.trace.follow"
local generator = require "neap.base.generator"
local inputs = require "neap.compile.trace.inputs"
local regions = require "neap.compile.trace.regions"
local scalars_of = require "neap.compile.trace.scalars"
local step = require "neap.compile.ir.step"
local tracing = require "neap.base.tracing"
local view = require "neap.compile.ir.view"

---A leaf whose gradient the function reads or sets.
---@class Leaf
---@field tensor Tensor shares its gradient while tracing
---@field argument integer? if it is one, which differs from call to call
---@field reads boolean the gradient that it had before matters
---@field layout string|false|nil of that gradient
---@field held Tensor[] what it had before: the gradient, and its deferred factor
---@field before View? the traced tensor for that gradient
---@field after View|false|nil the gradient that it is left with; nil if it keeps the same

---A tensor that each call brings: an argument or a leaf's gradient. A tensor from a place that
---changes counts as an argument.
---@class Input
---@field name string
---@field argument integer?
---@field leaf Leaf?
---@field buffer Buffer
---@field is_written boolean?
---@field is_aligned boolean
---@field moves boolean it is likely to lie elsewhere in each call
---@field is_copied boolean to a fixed place, at the start of a call

---@class Trace: Hooks
---@field steps Step[]
---@field inputs Input[]
---@field pinned { name: string, argument: integer?, leaf: Leaf?, identity: string }[] inputs with no traced tensor
---@field leaves Leaf[]
---@field touched table<integer, boolean> by `core.leaf_number`
---@field by_storage table<integer, Buffer>
---@field is_written table<Buffer, boolean>
---@field buffers Buffer[] that are named outside the steps
---@field first_storage integer the number of the first that was made during the trace
---@field made_results Buffer[]
---@field line_of table<integer, string> by the number of a node on the tape
---@field results { view: View, is_sealed: boolean }[] the tensors that it made, and returned or assigned
---@field arguments Symbol[]
---@field requires_grad table<integer, boolean> what the function sets it to, by argument
---@field guards Guards
---@field effects Effects
---@field refusal string? why the function must run for real, in calls that fit the guards
---@field random { keys: table<string, Tensor>, after: GeneratorState }
local Trace = {}
Trace.__index = Trace

local LARGEST_COPIED = 64 * 2 ^ 20 -- bytes
local MOST_TRIES = 4

---The compiler knows no complex numbers: it sees their real views.
---@param x Tensor
---@return View
function Trace:view(x)
  if dtype.is_complex(core.dtype(x)) then
    local mark = core.mark()
    local v = core.keep(mark, self:view(core.ops.view_as_real(core.detach(x))))
    v.is_complex = true
    return v
  end
  local storage, offset, _, count, has_memory, excess = core.memory_of(x)
  local kind = core.dtype(x)
  if not self.by_storage[storage] then
    local buffer = { device = core.device(x), dtype = kind, count = count }
    buffer.is_misaligned = buffer.device ~= "cpu" and excess % 16 ~= 0
    local start = { dtype = kind, shape = {}, stride = {} }
    buffer.tensor = has_memory and core.pin(core.view_of(x, -offset * dtype.size[kind], start))
      or nil
    self.by_storage[storage] = buffer
  end
  local buffer = self.by_storage[storage]
  return {
    buffer = buffer,
    offset = offset,
    dtype = kind,
    shape = core.shape(x),
    stride = core.strides(x),
  }
end

local LIBRARY = follow.LIBRARY

---The innermost line that is running outside neap.
---@return string?
local function user_line()
  for level = 3, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then return end
    if frame.currentline > 0 and frame.source:sub(1, #LIBRARY) ~= LIBRARY then
      return frame.short_src .. ":" .. frame.currentline
    end
  end
end

---@param s table a step whose operands are still tensors
function Trace:add_step(s)
  local line = s.is_backward and self.line_of[s.node] or user_line()
  s.lines, self.line_of[s.node] = { line }, line
  for k, operands in ipairs { s.inputs, s.outputs } do
    for i, x in ipairs(operands) do
      operands[i] = x and self:view(x)
      if x then core.free(x) end
      if x and operands[i].is_complex and s.op ~= "transfer" then
        s.complex = (s.complex or 0) + 2 ^ ((k - 1) * #s.inputs + i - 1)
      end
    end
  end
  for _, i in ipairs(s.written) do
    s.inputs[i].is_written = true
  end
  step.each_view(
    s,
    function(v, _, writes) self.is_written[v.buffer] = self.is_written[v.buffer] or writes end
  )
  table.insert(self.steps, s)
end

---@param x Tensor
---@param input table an Input with its name and source
---@param pinned table<string, boolean>
---@return Tensor
function Trace:traced(x, input, pinned)
  if pinned[input.name] or core.keeper(x) then -- an absent tensor has no memory to bring
    input.identity = inputs.identity(x)
    table.insert(self.pinned, input)
    return x
  end
  local _, _, span = core.memory_of(x)
  local layout = { dtype = core.dtype(x), shape = core.shape(x), stride = core.strides(x) }
  local memory = core.ops.empty(layout.dtype, core.device(x), span)
  local traced = core.pin(core.view_of(memory, 0, layout))
  input.buffer = self:view(memory).buffer
  core.free(memory)
  input.buffer.is_input, input.is_aligned = true, inputs.is_aligned(x)
  -- Parameters and gradients, like what is written to, tend to stay where they are.
  input.moves = not input.leaf
    and not x.requires_grad
    and span * dtype.size[layout.dtype] <= LARGEST_COPIED
  table.insert(self.inputs, input)
  table.insert(self.buffers, input.buffer)
  if not x.requires_grad then return traced end
  if x.is_leaf then core.set_requires_grad(traced, true) end
  return x.is_leaf and traced or core.seal(traced)
end

---@param x Tensor a leaf
---@param reads boolean
---@param call Call
function Trace:add_leaf(x, reads, call)
  local number = core.leaf_number(x)
  if self.touched[number] then return end
  self.touched[number] = true
  local leaf = { tensor = core.pin(x), reads = reads }
  for i, traced in ipairs(number > call.newest_leaf and call.traced or {}) do
    if core.leaf_number(traced) == number then leaf.argument = i end
  end
  if number > call.newest_leaf and not leaf.argument then return end
  local grad = reads and core.untraced(core.grad, call.tensors[leaf.argument] or x)
  leaf.held, leaf.layout = { core.held_grad(x) }, grad and core.layout(grad) or false
  for _, each in ipairs(leaf.held) do
    core.pin(each)
  end
  table.insert(self.leaves, leaf)
  if not grad then return end
  local name = "gradient " .. (leaf.argument and "of " .. leaf.argument or number)
  local traced = self:traced(grad, { name = name, leaf = leaf }, call.pinned)
  leaf.before = self:view(traced)
  core.set_grad(x, traced)
end

---Notes the gradient that each leaf is left with, and gives it back the one that it had.
function Trace:close_leaves()
  for _, leaf in ipairs(self.leaves) do
    local grad = core.held_grad(leaf.tensor)
    leaf.after = grad and self:view(grad) or false
    if leaf.after and leaf.before and view.are_same(leaf.after, leaf.before) then
      leaf.after = nil
    end
    if leaf.after then
      leaf.after.buffer.is_gradient = not view.is_outer(leaf.after.buffer)
      table.insert(self.buffers, leaf.after.buffer)
    end
    core.set_grad(leaf.tensor, leaf.held[1], leaf.held[2])
    for _, each in ipairs(leaf.held) do
      core.free(each)
    end
  end
end

---@param x Tensor
---@return integer its place among the results
function Trace:add_result(x)
  x = absent.present(x)
  local storage, _, _, _, has_memory = core.memory_of(x)
  if not has_memory and storage < self.first_storage then core.ops.clone(x) end -- raises
  local v = self:view(x)
  if not view.is_outer(v.buffer) and not v.buffer.is_result then
    v.buffer.is_result = true
    table.insert(self.made_results, v.buffer)
  end
  table.insert(self.buffers, v.buffer)
  table.insert(self.results, { view = v, is_sealed = x.requires_grad })
  return #self.results
end

---@class Call
---@field tensors Tensor[] the arguments
---@field traced Tensor[]
---@field pinned table<string, boolean> the names of inputs to use as they are
---@field newest_leaf integer
---@field pasts table see `State`
---@field lessons table see `Hooks`
---@field state State
---@field reads_history boolean? an argument from a place has a history

---@param self Trace
---@param fn function
---@param arguments table
---@param call Call
local function run(self, fn, arguments, call)
  self.first_storage = core.memory_of(core.ops.empty("bool", "cpu"))
  local state = State.new(arguments, call.pasts, function(x, symbol, is_argument)
    if x.is_leaf and core.hook(x) then self.refuse "an argument has a hook" end
    local i = #call.tensors + 1
    call.tensors[i], self.arguments[i] = x, symbol
    call.traced[i] = self:traced(x, { name = "argument " .. i, argument = i }, call.pinned)
    call.reads_history = call.reads_history or x.requires_grad and not is_argument
    return call.traced[i]
  end)
  call.state, self.followed = state, follow.callback
  function self.refuse(reason) state:refuse(reason) end
  local models = builtins(state)
  regions(state, models)
  local scalars = scalars_of(state, models)
  local results = follow.pack(core.spare(core.mark(), follow.run(state, models, fn, arguments)))
  if state.has_caught then state:refuse "it catches the error of what a replay cannot do" end
  for i, x in ipairs(call.traced) do
    if core.layout(x) and x.requires_grad ~= call.tensors[i].requires_grad then
      self.requires_grad[i] = x.requires_grad
    end
  end
  self.effects = Effects.new(state, results, scalars, function(x, is_assigned)
    if is_assigned and x.requires_grad and (x.is_leaf or self.keeps_graph) then
      state:refuse "it stores a tensor that requires a gradient"
    end
    return self:add_result(x)
  end)
end

---@param fn function
---@param arguments table as `pack` makes
---@param call Call
---@return Trace
local function record(fn, arguments, call)
  local self = setmetatable({ lessons = call.lessons }, Trace)
  for field in
    ("steps inputs pinned leaves touched by_storage is_written buffers made_results line_of results arguments requires_grad"):gmatch "%S+"
  do
    self[field] = {}
  end
  local tracer = {
    launch = function(s)
      self:add_step(s)
      if s.has_history and view.is_outer(s.outputs[1].buffer) then
        call.state:refuse "it writes in place to a tensor that lasts and has a gradient history"
      end
    end,
    leaf = function(x, reads) self:add_leaf(x, reads, call) end,
  }
  -- Draws count from 0, with keys that each call sets.
  local random, keys = generator.save(), {}
  generator.restore { seed = random.seed, draws = 0, keys = keys }
  local ok, problem = pcall(tracing.run, self, core.trace, tracer, run, self, fn, arguments, call)
  self.random = { keys = keys, after = generator.save() }
  generator.restore(random)
  self.refuse, self.lessons = nil, nil -- they hold all that the function read
  if not call.state then error(problem, 0) end
  self:close_leaves()
  call.state:undo()
  self.refusal = call.state.refusal
  if not ok and call.reads_history and tostring(problem):find "gradients cannot pass" then
    self.refusal = "its backward pass enters a tensor that was made outside"
  end
  if not ok and not self.refusal then error(problem, 0) end
  for _, input in ipairs(self.inputs) do
    input.is_written = self.is_written[input.buffer]
    local is_on_gpu = input.buffer.device ~= "cpu"
    input.is_copied = is_on_gpu and (not input.is_aligned or input.moves and not input.is_written)
  end
  return self
end

---Whether a recording is as good as another would be. One is not if an input shares memory with
---another that is written, or if the function's own assignments would end it.
---@param trace Trace
---@param call Call
---@param tries integer so far. What is new in each try would never be foreseen.
---@return boolean
local function is_settled(trace, call, tries)
  local gathered = inputs.gather(trace, call.tensors)
    or check.fail("compile", "the function changed its own inputs")
  local aliased = inputs.aliased(trace, gathered)
  for name in pairs(aliased) do
    call.pinned[name] = true
  end
  local was_behind = trace.effects:collect_debts(call.state)
  return not (
    call.state:foresee() and tries < MOST_TRIES
    or was_behind
    or trace.learns
    or next(aliased)
  )
end

---Records `fn(unpack(arguments))`, and leaves Lua's state and every tensor as they were.
---@param fn function
---@param arguments table as `pack` makes
---@param pasts table what earlier recordings of the function have seen, which this adds to
---@return Trace
---@return any[] values of its symbols in this call
return function(fn, arguments, pasts)
  local pinned, lessons, tries = {}, {}, 0
  local trace, call
  repeat
    call = {
      tensors = {},
      traced = {},
      pinned = pinned,
      newest_leaf = core.leaf_number(),
      pasts = pasts,
      lessons = lessons,
    }
    trace, tries = record(fn, arguments, call), tries + 1
  until trace.refusal or is_settled(trace, call, tries)
  local values
  trace.guards, values = Guards.new(call.state)
  return trace, values
end
