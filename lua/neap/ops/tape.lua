-- Backward passes that add to the leaves' gradients, and the observer that may follow them.
local core = require "neap.core"
local levels = require "neap.base.levels"
local tracing = require "neap.base.tracing"

local tape = {}

---Follows one backward pass.
---@class PassObserver
---@field leaf fun(self: PassObserver, number: integer, is_final: boolean) told of each leaf before any rule runs, and again when its gradient is final
---@field finish fun(self: PassObserver) follows a pass that succeeded

---@type (fun(is_partial: boolean): PassObserver)[]
local makers = {}

---Has every later pass followed by the observer that `make` gives for it.
---@param make fun(is_partial: boolean): PassObserver
function tape.observe(make)
  for _, other in ipairs(makers) do
    if other == make then return end
  end
  table.insert(makers, make)
end

---@param y Tensor
---@param upstream Tensor?
---@param retain_graph boolean
---@param is_partial boolean
local function observed(y, upstream, retain_graph, is_partial)
  local observers = {}
  for i, make in ipairs(makers) do
    observers[i] = make(is_partial)
  end
  core.backward(y, upstream, retain_graph, false, nil, function(number, is_final)
    for _, observer in ipairs(observers) do
      observer:leaf(number, is_final)
    end
  end)
  for _, observer in ipairs(observers) do
    observer:finish()
  end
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
  if makers[1] then
    core.keep(core.mark(), observed(y, upstream, retain_graph, is_partial or false))
  else
    core.backward(y, upstream, retain_graph)
  end
end

return tape
