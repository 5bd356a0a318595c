-- Iterative solvers. A method's own residual drifts from the true one, so each runs in cycles, and
-- only b - A·x decides whether it has converged.
local Matrix = require "neap.sparse.matrix"
local autograd = require "neap.ops.autograd"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local krylov = require "neap.sparse.krylov"
local primitives = require "neap.sparse.primitives"

require "neap.sparse.algebra"

local ops = core.ops

---@alias LinearOperator SparseMatrix|Tensor|fun(v: Tensor): Tensor

---@class KrylovOptions
---@field x0 Tensor?
---@field M LinearOperator?
---@field rtol number?
---@field atol number?
---@field maxiter integer?
---@field check_every integer?
---@field strict boolean?
---@field restart integer? of GMRES

---@class KrylovReport
---@field converged boolean
---@field iterations integer
---@field residual number the largest ‖b - A·x‖ / ‖b‖ of the systems
---@field reason "converged"|"maxiter"|"stalled"|"not finite"

---@alias KrylovSolver fun(a: LinearOperator, b: Tensor, options: KrylovOptions?): Tensor, KrylovReport

local KEEP = { keepdim = true }
local PATIENCE = 3 -- cycles in a row that may bring no system closer

---Right sides, which are a vector or columns, as rows.
---@param x Tensor
---@return Tensor
local function as_rows(x) return x.ndim == 1 and x:unsqueeze(1) or x:t() end

---@param rows Tensor
---@param b Tensor
---@return Tensor
local function shaped_as(rows, b) return b.ndim == 1 and rows:squeeze(1) or rows:t() end

---@param what string
---@param a LinearOperator
---@param b Tensor
---@return fun(rows: Tensor): Tensor
local function on_rows(what, a, b)
  if type(a) ~= "function" then
    if a.ndim ~= 2 or a.shape[1] ~= #b or a.shape[2] ~= #b then
      check.fail("sparse", "%s is %s; it must be [%d, %d]", what, check.shape_text(a.shape), #b, #b)
    end
    local matrix = a:detach() ---@type any
    matrix = check.is_sparse(a) and matrix:to_sparse_csr() or matrix:to(b.dtype)
    return function(rows) return as_rows(matrix:matmul(shaped_as(rows, b)):to(b.dtype)) end
  end
  local wanted = check.shape_text(b.shape)
  return function(rows)
    local mark = core.mark()
    local y = core.spare(mark, a(shaped_as(rows, b):clone())) -- it may change or keep anything
    if not check.is_tensor(y) or check.shape_text(y.shape) ~= wanted then
      local found = check.is_tensor(y) and check.shape_text(y.shape) or check.describe(y)
      check.fail("sparse", "%s must give a tensor of shape %s, not %s", what, wanted, found)
    elseif what == "A" and y.requires_grad and core.modes() then
      local advice = "give a matrix, or solve under no_grad"
      check.fail(
        "sparse",
        "no gradient flows through a function for A, whose result needs one; %s",
        advice
      )
    end
    return as_rows(y:detach():to(b.dtype))
  end
end

---Norms of rows, whose squares may be too large or too small for the dtype.
---@param rows Tensor
---@return Tensor
local function norms(rows)
  local largest = rows:abs():pad(2, 0, 1):max(2, KEEP)
  return (rows / ops.where(largest:eq(0), 1, largest)):norm(2, KEEP) * largest
end

---@param method string
---@param a LinearOperator
---@param b Tensor detached
---@param options KrylovOptions
---@return KrylovCycle
local function plan(method, a, b, options)
  local on_host = capabilities(b.device).has_host_memory
  return {
    apply = on_rows("A", a, b),
    precondition = options.M and on_rows("M", options.M, b) or function(v) return v end,
    goal = b,
    most = options.maxiter or (10 * #b),
    every = options.check_every or on_host and 1 or 10,
    restart = method == "gmres" and options.restart or math.huge,
  }
end

---@param method string
---@param a LinearOperator
---@param b Tensor detached
---@param options KrylovOptions
---@return Tensor x
---@return KrylovReport
local function run(method, a, b, options)
  local cycle, rows = plan(method, a, b, options), as_rows(b)
  local scale, rtol = norms(rows), options.rtol or dtype.real(b.dtype) == "float64" and 1e-8 or 1e-5
  local goal = (scale * rtol):clamp(options.atol)
  local x = options.x0 and ops.where(scale:eq(0), 0, as_rows(options.x0:detach():to(b.dtype)))
    or rows:zeros_like()
  local best, idle, iterations, mark = scale:full_like(math.huge), 0, 0, core.mark()
  while true do
    local r = rows - cycle.apply(x)
    local norm = norms(r)
    local is_open = norm:le(goal):logical_not()
    local worst = ops.where(norm:eq(0), 0, norm / scale):pad(1, 0, 1):max()
    local gains = norm:lt(best):logical_and(is_open):any()
    local facts = ops.cat({ worst:view(1), is_open:any():view(1), gains:view(1) }, 1):totable()
    idle = facts[3] == 1 and 0 or idle + 1
    local reason = facts[1] - facts[1] ~= 0 and "not finite"
      or facts[2] == 0 and "converged"
      or cycle.most == 0 and "maxiter"
      or idle == PATIENCE and "stalled"
    if reason then
      local report = { converged = reason == "converged", reason = reason }
      report.iterations, report.residual = iterations, facts[1]
      return shaped_as(x, b):contiguous(), report
    end
    cycle.goal = ops.where(is_open, goal / norm, 1)
    local change, steps = krylov[method](ops.where(is_open, r / norm, 0), cycle)
    x, best = core.keep(mark, x + change * norm, best:minimum(norm))
    iterations, cycle.most = iterations + steps, cycle.most - steps
  end
end

local FAILURES = {
  maxiter = "raise maxiter, or give a preconditioner as M",
  stalled = "it has stopped falling, so try float64, a larger rtol or another method",
  ["not finite"] = "an operand holds NaN or an infinity, or the method diverged",
}

---@param method string
---@param report KrylovReport
local function refuse(method, report)
  local format = "no convergence after %d iterations, with a relative residual of %.3g; %s"
  check.fail(method, format, report.iterations, report.residual, FAILURES[report.reason])
end

---The gradients are those of the exact solution: one more solve, with the adjoint.
---@param method string
---@param a LinearOperator
---@param b Tensor
---@param options KrylovOptions
---@return Tensor
---@return KrylovReport
local function solve(method, a, b, options)
  if core.level(b) > 0 then
    check.fail(method, "it cannot run under vmap, jacobian or hessian; b may have many columns")
  end
  local x, report = autograd.autocast("float32", run, method, a, b:detach(), options)
  if options.strict and not report.converged then refuse(method, report) end
  if type(a) == "function" or not (core.modes() and (a.requires_grad or b.requires_grad)) then
    return x, report
  end
  local pattern, numbers = nil, a
  if check.is_sparse(a) then
    pattern, numbers = Matrix.ordered(a --[[@as SparseMatrix]], false)
  end
  local again = { rtol = options.rtol, maxiter = options.maxiter, restart = options.restart }
  again.check_every, again.atol, again.strict = options.check_every, 0, options.strict
  local given, is_learned = options.M, a.requires_grad
  if type(given) == "function" then
    again.M = method == "cg" and given or nil
  elseif given then
    again.M = given:detach():adjoint()
    core.pin(check.is_sparse(given) and again.M.stored or again.M)
  end
  local function backward(g, out, _, entries)
    local matrix = pattern and Matrix.new("csr", pattern, entries, false) or entries
    local pull = solve(method, matrix:adjoint(), g, again)
    if not is_learned then return pull end
    local left, right = -as_rows(pull):t(), as_rows(out):t():conj()
    return pull, pattern and primitives.sampled(pattern, left, right) or left:matmul(right:t())
  end
  local attach = autograd.custom { forward = function() return x end, backward = backward }
  return attach(b, numbers), report
end

---@param method string
---@return KrylovSolver
local function solver(method)
  local spec = {
    x0 = { "tensor" },
    M = { "operator" },
    rtol = { "amount" },
    atol = { "amount", 0 },
    maxiter = { "count" },
    check_every = { "size" },
    strict = true,
    restart = method == "gmres" and { "size", 30 } or nil,
  }
  return define(method, "A:operator b", spec, function(a, b, options)
    local shape = check.shape_text(b.shape)
    if b.ndim ~= 1 and b.ndim ~= 2 then
      check.fail(method, "b has shape %s; it must be a vector, or a column for each system", shape)
    elseif options.x0 and check.shape_text(options.x0.shape) ~= shape then
      check.fail(method, "x0 has shape %s, and b %s", check.shape_text(options.x0.shape), shape)
    elseif type(a) == "function" and b.requires_grad and core.modes() then
      check.fail(method, "no gradient flows through a solve with a function; detach b")
    end
    if type(a) ~= "function" then
      b = b:to((ops.empty(a.dtype, "cpu", 0) + ops.empty(b.dtype, "cpu", 0)).dtype)
    end
    if dtype.real(b.dtype) ~= "float32" and dtype.real(b.dtype) ~= "float64" then
      check.fail(method, "the system is %s; it must be float32, float64 or complex", b.dtype)
    end
    return solve(method, a, b, options)
  end)
end

---@class neap.sparse.solvers
local M = { cg = solver "cg", bicgstab = solver "bicgstab", gmres = solver "gmres" }

return M
