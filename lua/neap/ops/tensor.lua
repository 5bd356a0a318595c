-- The metatable of tensors: fields, methods and operators.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local index = require "neap.ops.index"
local levels = require "neap.base.levels"

---@class Tensor: neap.diagonals, neap.move, neap.shape, neap.elementwise, neap.reduce, neap.matmul, neap.network, neap.loss, neap.attention, neap.scan, neap.select, neap.sort, neap.sample, neap.rearrange, neap.einsum, neap.convolution, neap.pooling, neap.complex, neap.formulas, neap.composite
---@field shape integer[]
---@field ndim integer
---@field dtype string
---@field device string
---@field requires_grad boolean
---@field is_leaf boolean
---@field grad Tensor?
---@field backward fun(y: Tensor, upstream: Tensor?, options: { retain_graph: boolean? }?)
---@field register_hook fun(x: Tensor, hook: fun(g: Tensor): Tensor?): HookHandle
---@field free fun(x: Tensor)
---@field to_bytes fun(x: Tensor): string
---@field data_ptr fun(x: Tensor): ffi.cdata*
---@field to_dlpack fun(x: Tensor): ffi.cdata*
---@field to_sparse fun(x: Tensor): SparseMatrix
---@field to_sparse_csr fun(x: Tensor): SparseMatrix
---@field to_sparse_csc fun(x: Tensor): SparseMatrix
---@field [integer] Tensor
---@field [table] Tensor
---@field [Tensor] Tensor
---@operator add(Tensor|number): Tensor
---@operator sub(Tensor|number): Tensor
---@operator mul(Tensor|number): Tensor
---@operator div(Tensor|number): Tensor
---@operator mod(Tensor|number): Tensor
---@operator pow(Tensor|number): Tensor
---@operator unm: Tensor
---@operator len: integer

local metatable, ops = core.metatable, core.ops

---Filled by `neap.ops`.
---@type table<string, function>
local methods = {}

local shares = absent.shares

---@param x Tensor
---@return Tensor?
local function grad(x)
  if levels.have_summed() then
    local format =
      "inside a transform, backward leaves a sum over all examples, with no derivative; %s"
    check.fail("grad", format, "read it outside, or use neap.gradients")
  end
  if shares[x] then return shares[x]:gradient(x) end
  return core.grad(x)
end

---@param x Tensor
---@param new Tensor?
local function set_grad(x, new)
  if shares[x] then return shares[x]:set_gradient(x, new) end
  core.set_grad(x, new)
end

local getters = {
  shape = core.shape,
  ndim = core.ndim,
  dtype = core.dtype,
  device = core.device,
  requires_grad = core.requires_grad,
  is_leaf = core.is_leaf,
  grad = grad,
}

---The hooks of leaves that have been frozen, which the tape has forgotten with them.
---@type table<Tensor, function>
local dormant = setmetatable({}, { __mode = "k" })

---@param x Tensor
---@param on boolean
local function set_requires_grad(x, on)
  local hook = core.hook(x) or dormant[x]
  core.set_requires_grad(x, on)
  if not hook then return end
  dormant[x] = not on and hook or nil
  if on then core.set_hook(x, hook) end
end

local setters = { requires_grad = set_requires_grad, grad = set_grad }

---@param x Tensor
---@param key any
---@return any
function metatable.__index(x, key)
  if type(key) ~= "string" then return index.get(x, key) end
  local getter = getters[key]
  if getter then return getter(x) end
  return methods[key]
end

---@param x Tensor
---@param key any
---@param value any
function metatable.__newindex(x, key, value)
  if type(key) ~= "string" then return index.set(x, key, value) end
  if not setters[key] then
    check.fail("tensor", "cannot set '%s'; only requires_grad and grad can be assigned", key)
  end
  setters[key](x, value)
end

metatable.__add, metatable.__sub, metatable.__mul = ops.add, ops.sub, ops.mul
metatable.__div, metatable.__mod, metatable.__unm = ops.div, ops.remainder, core.negate

---@param a Tensor|number
---@param b Tensor|number
---@return Tensor
function metatable.__pow(a, b) return methods.pow(a, b) end

---@param x Tensor
---@return integer
function metatable.__len(x)
  return core.shape(x)[1] or check.fail("#", "a tensor of 0 dimensions has no length")
end

function metatable.__lt()
  check.fail("<", "Lua's comparisons cannot give a mask; use a:lt(b), le, gt or ge")
end

metatable.__le = metatable.__lt

---@param x Tensor
---@return string
function metatable.__tostring(x) return require "neap.ops.format"(x) end

return methods
