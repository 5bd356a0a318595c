-- One cycle of each Krylov method. Vectors are the rows of a [systems, n] tensor, and each system's
-- scalars a [systems, 1] tensor on the device. A system that has reached its goal, or that would
-- divide by zero, stands still, so the host need look only now and then.
local core = require "neap.core"
local linalg = require "neap.linalg"

local ops = core.ops

---@class KrylovCycle
---@field apply fun(v: Tensor): Tensor the matrix
---@field precondition fun(v: Tensor): Tensor
---@field goal Tensor the norm of residual at which each system stops
---@field most integer steps
---@field every integer steps between looks
---@field restart integer

---Each solves for a right side `r` of norm 1 or 0, from zeros, and gives the steps taken too.
---@type table<string, fun(r: Tensor, cycle: KrylovCycle): Tensor, integer>
local krylov = {}

local KEEP = { keepdim = true }

---@param a Tensor
---@param b Tensor
---@return Tensor
local function dot(a, b) return (a:conj() * b):sum(2, KEEP) end

---@param a Tensor|number
---@param b Tensor
---@param is_on Tensor
---@return Tensor a / b, or 0 if the system is off or b is 0
---@return Tensor is_on
local function ratio(a, b, is_on)
  is_on = is_on:logical_and(b:ne(0))
  return ops.where(is_on, a / b, 0), is_on
end

---@param r Tensor
---@param cycle KrylovCycle
---@param is_on Tensor|boolean
---@return Tensor
local function goes_on(r, cycle, is_on) return r:norm(2, KEEP):gt(cycle.goal):logical_and(is_on) end

---Runs `step` on a state until no system is on, and frees each state that it leaves behind.
---@param cycle KrylovCycle
---@param most integer
---@param state table<string, Tensor>
---@param step fun(state: table<string, Tensor>, count: integer): table<string, Tensor>
---@return table<string, Tensor> state
---@return integer steps
local function iterate(cycle, most, state, step)
  local mark = core.mark()
  for count = 1, most do
    state = core.keep(mark, step(state, count))
    if count % cycle.every == 0 and not state.is_on:any():item() then return state, count end
  end
  return state, most
end

function krylov.cg(first, cycle)
  local zeros, is_any = first:zeros_like(), goes_on(first, cycle, true)
  local start = { x = zeros, r = first, p = zeros, rho = dot(zeros, zeros) + 1, is_on = is_any }
  local last, steps = iterate(cycle, cycle.most, start, function(s)
    local z = cycle.precondition(s.r)
    local rho = dot(s.r, z)
    local beta, has_beta = ratio(rho, s.rho, s.is_on)
    local p = z + beta * s.p
    local q = cycle.apply(p)
    local alpha, is_on = ratio(rho, dot(p, q), has_beta)
    local r = s.r - alpha * q
    return { x = s.x + alpha * p, r = r, p = p, rho = rho, is_on = goes_on(r, cycle, is_on) }
  end)
  return last.x, steps
end

function krylov.bicgstab(first, cycle)
  local zeros, is_any = first:zeros_like(), goes_on(first, cycle, true)
  local start = { x = zeros, r = first, p = zeros, scale = dot(zeros, zeros) + 1, is_on = is_any }
  local last, steps = iterate(cycle, cycle.most, start, function(s)
    local rho = dot(first, s.r)
    local beta, has_beta = ratio(rho, s.scale, s.is_on:logical_and(rho:ne(0)))
    local p = s.r + beta * s.p
    local p_hat = cycle.precondition(p)
    local v = cycle.apply(p_hat)
    local along = dot(first, v)
    local alpha, has_alpha = ratio(rho, along, has_beta)
    local half = s.r - alpha * v
    local half_hat = cycle.precondition(half)
    local t = cycle.apply(half_hat)
    local omega, is_on = ratio(dot(t, half), dot(t, t), has_alpha)
    local r = half - omega * t
    return {
      x = s.x + alpha * p_hat + omega * half_hat,
      r = r,
      p = p - omega * v,
      scale = along * omega, -- the textbook's rho·omega / alpha
      is_on = goes_on(r, cycle, is_on),
    }
  end)
  return last.x, steps
end

---Takes from `w` its parts along an orthonormal basis. The second pass removes the first's rounding.
---@param w Tensor
---@param basis Tensor [systems, count, n]
---@return Tensor rest
---@return Tensor parts [systems, count]
local function orthogonalise(w, basis)
  local sum = 0 ---@type Tensor|number
  for _ = 1, 2 do
    local parts = basis:matmul(w:conj():unsqueeze(3)):conj():squeeze(3)
    w, sum = w - parts:unsqueeze(2):matmul(basis):squeeze(2), sum + parts
  end
  return w, sum --[[@as Tensor]]
end

-- Arnoldi's process, preconditioned on the right so that the residual is the true one. If `null`
-- begins with 1 and is orthogonal to the Hessenberg matrix's columns, the least residual is 1 / ‖null‖.
function krylov.gmres(first, cycle)
  local systems, most = #first, math.min(cycle.restart, cycle.most, first:size(2))
  local wide = first:is_complex() and "complex128" or "float64"
  local basis = ops.full(0, first.dtype, first.device, systems, most, first:size(2))
  local hessenberg = ops.full(0, wide, first.device, systems, most + 1, most)
  local start = { v = first, is_on = goes_on(first, cycle, true) }
  start.null = ops.full(1, wide, first.device, systems, 1)
  local _, steps = iterate(cycle, most, start, function(s, count)
    basis:select(2, count):copy_(s.v)
    local w, parts = orthogonalise(cycle.apply(cycle.precondition(s.v)), basis:narrow(2, 1, count))
    local length = w:norm(2, KEEP)
    local column = ops.where(s.is_on, ops.cat({ parts, length }, 2), 0)
    hessenberg:select(3, count):narrow(2, 1, count + 1):copy_(column)
    local scale, is_on = ratio(1, length, s.is_on)
    local null = ops.cat({ s.null, -scale * (s.null * parts):sum(2, KEEP) }, 2)
    is_on = is_on:logical_and((null:norm(2, KEEP) * cycle.goal):lt(1))
    return { v = w * scale, null = null, is_on = is_on }
  end)
  hessenberg = hessenberg[{ {}, { 1, steps + 1 }, { 1, steps } }]
  local is_sound = hessenberg:abs():isfinite():all { 2, 3 }:view(systems, 1, 1)
  local weights = linalg.pinv(ops.where(is_sound, hessenberg, 0)):narrow(3, 1, 1):transpose(2, 3)
  weights = ops.where(is_sound, weights, 0 / 0):to(first.dtype)
  return cycle.precondition(weights:matmul(basis:narrow(2, 1, steps)):squeeze(2)), steps
end

return krylov
