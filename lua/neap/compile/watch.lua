-- Tells whether a function would still give what it gave, without calling it. A trace's guards cover
-- the Lua that it reads, and each storage counts the writes to it.
local check = require "neap.base.check"
local core = require "neap.core"
local symbols = require "neap.compile.trace.symbols"
local trace_of = require "neap.compile.trace"
local tracing = require "neap.base.tracing"

local NO_ARGUMENTS = { n = 0 }

---@class neap.Watch
---@field fn function which the guards hold only weakly
---@field guards Guards
---@field modes string
---@field tensors Tensor[] one in each storage that it reads
---@field noted any[]?
local Watch = {}
Watch.__index = Watch

---@param fn function of no arguments
---@return neap.Watch? watch nil if the function cannot be compiled
function Watch.new(fn)
  local mark, tensors = core.mark(), {}
  local ok, trace = pcall(trace_of, fn, NO_ARGUMENTS, {})
  core.keep(mark)
  if not ok or trace.refusal then return nil end
  for _, buffer in pairs(trace.by_storage) do
    tensors[#tensors + 1] = buffer.tensor
  end
  local self = { fn = fn, guards = trace.guards, modes = tracing.modes(), tensors = tensors }
  return setmetatable(self, Watch)
end

---@return any[]? state all that the guards leave free to change, or nil if they fail
function Watch:state()
  local values = self.modes == tracing.modes() and self.guards:check(NO_ARGUMENTS)
  if not values then return nil end
  local state = {}
  for i, x in ipairs(self.tensors) do
    state[i] = core.version(x)
  end
  for at = 2, self.guards.size do
    local value = values[at]
    if check.is_tensor(value) then
      value = core.layout(value) and ("%d %d"):format(core.identity(value), core.version(value))
    end
    state[#state + 1] = type(value) ~= "table" and value or false
  end
  return state
end

---Takes things as they are now for unchanged.
---@return boolean can_follow false if the function no longer reads what it did
function Watch:note()
  self.noted = self:state()
  return self.noted ~= nil
end

---@return boolean is_unchanged since `note`
function Watch:holds()
  local state, noted = self:state(), self.noted
  if not (state and noted) then return false end
  for i = 1, #state do
    if not symbols.are_same(state[i], noted[i]) then return false end
  end
  return true
end

return Watch
