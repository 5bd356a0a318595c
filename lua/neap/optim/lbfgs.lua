-- L-BFGS: all the parameters as one vector, which moves along the gradient times an estimate of the
-- inverse Hessian that is built from the latest moves.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local line_search = require "neap.optim.line_search"
local neap = require "neap.ops"
local optimizer = require "neap.optim.optimizer"
local replicas = require "neap.optim.replicas"

---A move, the change of the gradient over it, and their dot product.
---@alias CurvaturePair { move: Tensor, change: Tensor, product: number }

---@class LbfgsMemory
---@field pairs CurvaturePair[] oldest first
---@field move Tensor? the latest
---@field gradient Tensor? before that move

local OPTIONS = {
  lr = { "amount", 1 },
  max_iter = { "size", 20 },
  max_eval = { "size" },
  tolerance_grad = { "amount", 1e-7 },
  tolerance_change = { "amount", 1e-9 },
  history_size = { "size", 100 },
  line_search_fn = { "string" },
}
local LEAST_PRODUCT = 1e-10

---@type table<Optimizer, LbfgsMemory>
local memories = setmetatable({}, { __mode = "k" })

---@param fn function
---@return function that records nothing, and frees all that it makes but its results
local function tidy(fn)
  return function(...) return core.keep(core.mark(), neap.no_grad(fn, ...)) end
end

---@type fun(a: Tensor, b: Tensor): number
local dot = tidy(function(a, b) return (a * b):sum():item() end)

---@type fun(x: Tensor, p: number): number
local norm = tidy(function(x, p) return x:numel() > 0 and x:norm({ p = p }):item() or 0 end)

---The two parts of a complex parameter move as two real ones.
---@param x Tensor
---@return Tensor
local function as_real(x) return x:is_complex() and x:view_as_real() or x end

---@type fun(params: Tensor[], of_gradients: boolean?): Tensor
local gathered = tidy(function(params, of_gradients)
  local parts = {}
  for i, weight in ipairs(params) do
    local x = of_gradients and (weight.grad or neap.zeros_like(weight)) or weight
    parts[i] = as_real(x):flatten()
  end
  return neap.cat(parts, 1)
end)

---Sets the parameters to x + t · direction.
---@type fun(params: Tensor[], x: Tensor, t: number, direction: Tensor)
local place = tidy(function(params, x, t, direction)
  local moved, first = t == 0 and x or x + t * direction, 1
  for _, param in ipairs(params) do
    local weight = as_real(param)
    if weight:numel() > 0 then
      weight:copy_(moved:narrow(1, first, weight:numel()):view(weight.shape))
    end
    first = first + weight:numel()
  end
end)

---One step of either loop of the recursion. It gives the share of `along` that it added.
---@type fun(q: Tensor, against: Tensor, along: Tensor, product: number, base: Tensor?): Tensor
local adjust = tidy(function(q, against, along, product, base)
  local share = (against * q):sum() / -product
  if base then share = share - base end
  q:add_(along * share)
  return share
end)

---The two-loop recursion. It reads nothing on the host.
---@type fun(history: CurvaturePair[], gradient: Tensor): Tensor
local direction_of = tidy(function(history, gradient)
  local q, shares, last = gradient:neg(), {}, history[#history]
  for i = #history, 1, -1 do
    shares[i] = adjust(q, history[i].move, history[i].change, history[i].product)
  end
  if last then q:mul_(last.product / last.change:square():sum()) end
  for i, pair in ipairs(history) do
    adjust(q, pair.change, pair.move, pair.product, shares[i])
  end
  return q
end)

---@param memory LbfgsMemory
---@param gradient Tensor
---@param size integer
local function remember(memory, gradient, size)
  if not memory.move then return end
  local change = gradient - memory.gradient
  local product = dot(change, memory.move)
  if product > LEAST_PRODUCT then
    table.insert(memory.pairs, { move = memory.move, change = core.pin(change), product = product })
  end
  memory.move = nil
  while #memory.pairs > size do
    table.remove(memory.pairs, 1)
  end
end

---@param group ParameterGroup
local function check_group(group)
  if (group.line_search_fn or "strong_wolfe") ~= "strong_wolfe" then
    check.fail(
      "LBFGS",
      "line_search_fn is '%s'; it must be 'strong_wolfe' or nil",
      group.line_search_fn
    )
  elseif #group.groups ~= 1 then
    check.fail("LBFGS", "it takes one group of parameters, not %d", #group.groups)
  end
  for i, weight in ipairs(group.params) do
    local first, kind = group.params[1], dtype.real(weight.dtype)
    if kind ~= "float32" and kind ~= "float64" then
      local format = "parameter %d is %s; it must be float32, float64 or complex"
      check.fail("LBFGS", format, i, weight.dtype)
    elseif kind ~= dtype.real(first.dtype) or weight.device ~= first.device then
      check.fail("LBFGS", "parameters 1 and %d differ in precision or device", i)
    end
  end
end

---@param opt Optimizer
---@return Tensor a stand-in with the shape, dtype and device of the vector
local function vector_like(opt)
  local params, count = opt.groups[1].params, 0
  for _, weight in ipairs(params) do
    count = count + as_real(weight):numel()
  end
  return core.ops.full(0, dtype.real(params[1].dtype), params[1].device):expand(count)
end

---A copy of a memory, which suits the parameters as they now are.
---@param memory LbfgsMemory
---@param like Tensor
---@return LbfgsMemory
local function fitted(memory, like)
  local function fit(x) return x and core.pin(x:to(like.dtype, like.device)) end
  if memory.gradient and #memory.gradient ~= #like then return { pairs = {} } end
  local copy = { pairs = {}, move = fit(memory.move), gradient = fit(memory.gradient) }
  for i, pair in ipairs(memory.pairs) do
    copy.pairs[i] = { move = fit(pair.move), change = fit(pair.change), product = pair.product }
  end
  return copy
end

---Takes one step from a point, and returns the point that it reaches.
---@param group ParameterGroup
---@param memory LbfgsMemory
---@param point LinePoint
---@param evaluate fun(): LinePoint
---@param tries integer for the line search
---@param is_last boolean
---@return LinePoint? unless nothing more is to be gained or known
local function iterate(group, memory, point, evaluate, tries, is_last)
  local params, gradient, is_first = group.params, point.gradient, not memory.gradient
  remember(memory, gradient, group.history_size)
  local direction = direction_of(memory.pairs, gradient)
  local t = group.lr * group.lr_scale * (is_first and math.min(1, 1 / norm(gradient, 1)) or 1)
  local start = { t = 0, loss = point.loss, gradient = gradient, slope = dot(gradient, direction) }
  memory.gradient = core.pin(gradient)
  local descends = start.slope <= -group.tolerance_change -- false for NaN
  if not descends then return nil end
  local x, reach = gathered(params), norm(direction, math.huge)
  local function at(step)
    place(params, x, step, direction)
    local found = evaluate()
    found.t, found.slope = step, dot(found.gradient, direction)
    return found
  end
  local reached = group.line_search_fn and line_search(at, start, t, tries, reach)
  t = reached and reached.t or t
  place(params, x, t, direction)
  memory.move = core.pin(direction * t)
  if not reached and not is_last then reached = evaluate() end
  return t * reach > group.tolerance_change and reached or nil
end

local LBFGS = {}

---Takes up to `max_iter` steps, and returns the closure's first result.
---@param opt Optimizer
---@param closure fun(): Tensor|number clears the gradients, finds them again, and returns the loss
---@return Tensor|number
function LBFGS.step(opt, closure)
  check.argument("step", "closure", "callable", closure)
  if replicas.of(opt) ~= replicas.ALONE or absent.any(opt.groups[1].params) then
    check.fail("LBFGS", "it does not work across ranks")
  end
  local group, calls, first = opt.groups[1], 0, nil
  local memory = fitted(memories[opt] or { pairs = {} }, vector_like(opt))
  memories[opt] = memory
  ---@return LinePoint
  local function evaluate()
    local loss = check.argument("step", "the closure's result", "value", closure()) --[[@as any]]
    calls, first = calls + 1, first or loss
    local number = check.is_tensor(loss) and loss:item() or loss
    return { t = 0, slope = 0, loss = number, gradient = gathered(group.params, true) }
  end
  local point, most = evaluate(), group.max_eval or math.floor(group.max_iter * 5 / 4)
  for i = 1, group.max_iter do
    if norm(point.gradient, math.huge) <= group.tolerance_grad then break end
    local reached = iterate(group, memory, point, evaluate, most - calls, i == group.max_iter)
    if
      not reached
      or calls >= most
      or math.abs(reached.loss - point.loss) < group.tolerance_change
    then
      break
    end
    point = reached
  end
  return first --[[@as Tensor]]
end

---@param opt Optimizer
---@param rates_of fun(opt: Optimizer): table<string, Tensor>
---@return table<string, Tensor>
function LBFGS.state_dict(opt, _, rates_of)
  local saved, memory = rates_of(opt), memories[opt] or { pairs = {} }
  if memory.move then saved.move = memory.move:clone() end
  if memory.gradient then saved.gradient = memory.gradient:clone() end
  for i, pair in ipairs(memory.pairs) do
    saved["moves." .. i], saved["changes." .. i] = pair.move:clone(), pair.change:clone()
  end
  return saved
end

---@param opt Optimizer
---@param saved table<string, Tensor>
---@param load_rates fun(opt: Optimizer, saved: table<string, Tensor>)
function LBFGS.load_state_dict(opt, saved, load_rates)
  local name, like, rest = "load_state_dict", vector_like(opt), {}
  for key, x in pairs(check.argument(name, "the state", "table", saved)) do
    rest[key] = x
  end
  local function take(key)
    local x, wanted = check.argument(name, key, "tensor", rest[key]), check.shape_text(like.shape)
    if check.shape_text(x.shape) ~= wanted then
      check.fail(name, "%s has shape %s; it must be %s", key, check.shape_text(x.shape), wanted)
    end
    rest[key] = nil
    return core.pin(x:detach():to(like.dtype, like.device):clone())
  end
  local memory = { pairs = {}, move = rest.move and take "move" }
  while rest["moves." .. #memory.pairs + 1] do
    local i = #memory.pairs + 1
    local move, change = take("moves." .. i), take("changes." .. i)
    memory.pairs[i] = { move = move, change = change, product = dot(change, move) }
  end
  memory.gradient = (rest.gradient or memory.move or memory.pairs[1]) and take "gradient"
  load_rates(opt, rest)
  memories[opt] = memory
end

return {
  LBFGS = optimizer {
    name = "LBFGS",
    options = OPTIONS,
    slots = {},
    check = check_group,
    methods = LBFGS,
  },
}
