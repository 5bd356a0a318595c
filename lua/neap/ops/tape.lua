-- Backward passes that add to the leaves' gradients, and the observer that may follow them.
local core = require "neap.core"
local levels = require "neap.base.levels"
local tracing = require "neap.base.tracing"

local tape = {}

---Follows one backward pass.
---@class PassObserver
---@field leaf fun(self: PassObserver, number: integer, is_final: boolean) told of each leaf before any rule runs, and again when its gradient is final
---@field finish fun(self: PassObserver) follows a pass that succeeded

---@type (fun(is_partial: boolean): PassObserver)?
local new_observer

---Has every later pass followed by the observer that `make` gives for it.
---@param make fun(is_partial: boolean): PassObserver
function tape.observe(make) new_observer = make end

---@param observer PassObserver
---@param y Tensor
---@param upstream Tensor?
---@param retain_graph boolean
local function observed(observer, y, upstream, retain_graph)
  local function tell(number, is_final) observer:leaf(number, is_final) end
  core.backward(y, upstream, retain_graph, false, nil, tell)
  observer:finish()
end

---@param y Tensor
---@param upstream Tensor?
---@param retain_graph boolean
---@param is_partial boolean? a later pass adds to the same gradients before they are used
function tape.backward(y, upstream, retain_graph, is_partial)
  if levels.are_open() then
    return levels.backward(tape.backward, y, upstream, retain_graph, is_partial)
  end
  if retain_graph and tracing.current then tracing.current.keeps_graph = true end
  if new_observer then
    core.keep(core.mark(), observed(new_observer(is_partial or false), y, upstream, retain_graph))
  else
    core.backward(y, upstream, retain_graph)
  end
end

return tape
