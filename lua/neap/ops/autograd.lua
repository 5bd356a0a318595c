-- Gradients, and the modes that change how ops are recorded.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local fields = require "neap.base.fields"
local generator = require "neap.base.generator"
local levels = require "neap.base.levels"
local rule = require "neap.ops.rule"
local tape = require "neap.ops.tape"

---@class neap.autograd
local M = {}

local read_backward = check.signature("backward", "y upstream?", { retain_graph = false })

---Adds the gradient of `y` to the `grad` of every leaf behind it. `upstream` is needed unless `y`
---holds one element.
---@param y Tensor
---@param ... Tensor|{ retain_graph: boolean? }
function M.backward(y, ...)
  local _, upstream, options = read_backward(y, ...)
  tape.backward(y, upstream, options.retain_graph)
end

local read_hook = check.signature("register_hook", "x hook:callable", {})

---Has backward call `hook(g)` with the gradient of `x`, which it may replace by returning another.
---@param ... Tensor|fun(g: Tensor): Tensor? `x` and the hook
---@return HookHandle
function M.register_hook(...)
  local x, hook = read_hook(...)
  return require "neap.ops.hooks"(x, hook)
end

local read_gradients = check.signature(
  "gradients",
  "y inputs:tensors",
  { upstream = { "tensor" }, create_graph = { "boolean" }, retain_graph = { "boolean" } }
)

---The gradients of `y` with respect to `inputs`; zeros for an input that `y` does not depend on.
---With `create_graph`, the default under a transform that differentiates, they can be differentiated
---in turn.
---@param y Tensor
---@param inputs Tensor[]
---@param ... { upstream: Tensor?, create_graph: boolean?, retain_graph: boolean? }
---@return Tensor[]
function M.gradients(y, inputs, ...)
  local _, _, options = read_gradients(y, inputs, ...)
  if absent.any_split(inputs) then
    check.fail("gradients", "a weight is split across ranks; call backward, and read its grad")
  end
  local retain, create = options.retain_graph, options.create_graph
  if create == nil then create = levels.are_open "derivative" and core.modes() end
  if retain == nil then retain = create or levels.are_open "derivative" end
  local grads = core.backward(y, options.upstream, retain, create, inputs)
  for i, x in ipairs(inputs) do
    grads[i] = grads[i] or x:zeros_like()
  end
  return grads
end

---@param recording boolean
---@param autocast string?
---@param is_float8 boolean
---@param ... any
---@return any ...
local function restore_modes(recording, autocast, is_float8, ...)
  core.set_modes(recording, autocast, is_float8)
  return check.conclude(...)
end

---Calls `fn(...)` without recording gradients.
---@param fn function
---@param ... any
---@return any ...
function M.no_grad(fn, ...)
  check.argument("no_grad", "fn", "callable", fn)
  local recording, autocast, is_float8 = core.modes()
  core.set_modes(false, autocast, is_float8)
  return restore_modes(recording, autocast, is_float8, pcall(fn, ...))
end

---Calls `fn(...)` with matrix products and attention done in a half-precision dtype, whatever
---their float32 inputs. "float32" turns that off. "float8" is "bfloat16", with the products of
---large linear layers in float8.
---@param wanted "bfloat16"|"float16"|"float8"|"float32"
---@param fn function
---@param ... any
---@return any ...
function M.autocast(wanted, fn, ...)
  if not dtype.is_half[wanted] and wanted ~= "float32" and wanted ~= "float8" then
    check.fail(
      "autocast",
      "the dtype must be bfloat16, float16, float8 or float32, not %s",
      check.describe(wanted)
    )
  end
  check.argument("autocast", "fn", "callable", fn)
  local recording, autocast, is_float8 = core.modes()
  core.set_modes(recording, dtype.is_half[wanted] and wanted or nil, wanted == "float8")
  return restore_modes(recording, autocast, is_float8, pcall(fn, ...))
end

---@param detected boolean
---@param ... any
---@return any ...
local function restore_detection(detected, ...)
  core.detect_nan(detected)
  return check.conclude(...)
end

---Calls `fn(...)`, and raises an error at the first op or gradient in it that gives a NaN.
---@param fn function
---@param ... any
---@return any ...
function M.detect_nan(fn, ...)
  check.argument("detect_nan", "fn", "callable", fn)
  return restore_detection(core.detect_nan(true), pcall(fn, ...))
end

---Calls `fn(...)`, saves none of its intermediate values, and calls it again during backward, with
---the same random numbers. What the second call changes in tensors and modules does not last.
---@param fn function
---@param ... any
---@return any ...
function M.recompute(fn, ...)
  check.argument("recompute", "fn", "callable", fn)
  if not core.modes() or levels.are_open() then return fn(...) end
  local arguments, count, random = { ... }, select("#", ...), generator.save()
  for i = 1, count do -- handles of our own, which no scope frees
    if check.is_tensor(arguments[i]) then arguments[i] = core.pin(core.share(arguments[i])) end
  end
  local found, around = {}, context.get()
  local function repeated()
    generator.restore(random)
    fields.restore(found)
    levels.run(nil, context.run, around, fn, unpack(arguments, 1, count))
  end
  local function finish(...)
    fields.cut_histories(found)
    return check.conclude(...)
  end
  return core.recompute(function()
    local now, present = generator.save(), {}
    local ok, problem = fields.watch(present, repeated)
    generator.restore(now)
    fields.restore(present)
    check.conclude(ok, problem)
  end, function(...) return finish(fields.watch(found, fn, ...)) end, ...)
end

local read_custom = check.options("custom", { forward = { "callable" }, backward = { "callable" } })

---Makes an op from two functions. `backward(upstream, output, ...)` gets the op's arguments, and
---returns one gradient for each.
---@param definition { forward: (fun(...): Tensor), backward: fun(...): ... }
---@return fun(...): Tensor
function M.custom(definition)
  local parts = read_custom(definition)
  local forward = check.argument("custom", "forward", "callable", parts.forward)
  local backward = check.argument("custom", "backward", "callable", parts.backward)
  return function(...)
    local output =
      check.argument("custom", "the result of forward", "tensor", M.no_grad(forward, ...))
    local others, tensors, count, flows = { ... }, {}, select("#", ...), false
    for i = 1, count do
      tensors[i] = check.is_tensor(others[i]) and others[i]
      if tensors[i] then
        others[i], flows = nil, flows or tensors[i].requires_grad
      end
    end
    if not (flows and core.modes() and dtype.has_gradient(output.dtype)) then return output end
    return core.ops.custom(
      output:detach(),
      tensors,
      core.closure(function(g, out, saved)
        for i = 1, count do
          saved[i] = saved[i] or others[i]
        end
        return backward(g, out, unpack(saved, 1, count))
      end)
    )
  end
end

---A jvp differentiates a rule by its upstream gradient, and would take a broken history for a zero.
---@param g Tensor
---@param wanted boolean[] for the result, and then for each argument
---@param formula fun(g: Tensor): ...
---@return Tensor? ...
local function traceable(g, wanted, formula)
  g = core.link(g, { g }, function(same) return same end)
  local first = core.leaf_number()
  local grads = { formula(g) }
  for i = 1, #wanted - 1 do
    if wanted[i + 1] and check.is_tensor(grads[i]) and not core.ancestry(grads[i], first) then
      local format =
        "forward mode needs a custom op's backward to make gradient %d from `upstream` %s"
      check.fail("jvp", format, i, "by ops that have gradients, or to give nil")
    end
  end
  return unpack(grads, 1, #wanted - 1)
end

rule.all("custom", function(g, out, arguments, closure, wanted)
  if not (levels.are_open "transpose" and rule.is_recorded()) then
    return nil, closure(g, out, arguments)
  end
  return nil, traceable(g, wanted, function(own) return closure(own, out, arguments) end)
end)

rule.all("link", function(g, closure) return closure(g) end)

return M
