-- Products of vectors and of chains of matrices. Like `matmul`, these follow autocast.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local matrix = require "neap.linalg.matrix"

local ops = core.ops

---@class neap.linalg.products
local M = {}

---The cheapest order of a chain, by dynamic programming.
---@param sizes integer[] matrix i is sizes[i] x sizes[i + 1]
---@return integer[][] cuts the product of matrices i to j is split after cuts[i][j]
local function best_cuts(sizes)
  local costs, cuts = {}, {}
  for first = #sizes - 1, 1, -1 do
    costs[first], cuts[first] = { [first] = 0 }, {}
    for last = first + 1, #sizes - 1 do
      for at = first, last - 1 do
        local cost = costs[first][at]
          + costs[at + 1][last]
          + sizes[first] * sizes[at + 1] * sizes[last + 1]
        if cost < (costs[first][last] or math.huge) then
          costs[first][last], cuts[first][last] = cost, at
        end
      end
    end
  end
  return cuts
end

---@type fun(chain: Tensor[]): Tensor
M.multi_dot = define("linalg.multi_dot", "chain:tensors", {}, function(chain)
  if #chain < 2 then matrix.refuse("needs at least 2 tensors, not %d", #chain) end
  local sizes = { chain[1].ndim == 2 and chain[1]:size(1) or 1 }
  for i, x in ipairs(chain) do
    if x.ndim ~= 2 and (x.ndim ~= 1 or i > 1 and i < #chain) then
      matrix.refuse(
        "tensor %d has shape %s; it must be a matrix, or a vector at an end",
        i,
        x.shape
      )
    end
    sizes[i + 1] = x.ndim == 1 and i > 1 and 1 or x:size(-1)
  end
  local cuts = best_cuts(sizes)
  local function product(first, last)
    local at = cuts[first][last]
    return at and product(first, at):matmul(product(at + 1, last)) or chain[first]
  end
  return product(1, #chain)
end)

---@type fun(a: Tensor, b: Tensor, dim: integer?): Tensor
M.vecdot = define("linalg.vecdot", "a b dim:whole?", {}, function(a, b, dim)
  if not (dtype.is_half[a.dtype] and a.dtype == b.dtype) then
    return (a:conj() * b):sum(dim or -1)
  end
  return (a:to "float32" * b):sum(dim or -1):to(a.dtype)
end)

---@type fun(a: Tensor, b: Tensor, dim: integer?): Tensor
M.cross = define("linalg.cross", "a b dim:whole?", {}, function(a, b, dim)
  local ndim = math.max(a.ndim, b.ndim)
  dim = check.position("linalg", "dimension", dim or -1, ndim) - ndim - 1
  if a.shape[a.ndim + 1 + dim] ~= 3 or b.shape[b.ndim + 1 + dim] ~= 3 then
    matrix.refuse("shapes %s and %s must both have 3 in dimension %d", a.shape, b.shape, dim)
  end
  local narrow = dtype.is_half[a.dtype] and a.dtype == b.dtype and a.dtype
  local x, y, z = ops.split(narrow and a:to "float32" or a, dim, 1, 1, 1)
  local u, v, w = ops.split(b, dim, 1, 1, 1)
  local product = ops.cat({ y * w - z * v, z * u - x * w, x * v - y * u }, dim)
  return narrow and product:to(narrow) or product
end)

---@type fun(x: Tensor, options: { N: integer? }?): Tensor
M.vander = define("linalg.vander", "x", { N = { "count" } }, function(x, options)
  local column = (x.ndim == 0 and ops.view(x, 1) or x):unsqueeze(-1)
  local count = options.N or column:size(-2)
  local is_first = ops.ramp(0, 1, "int64", x.device, count):eq(0)
  return ops.where(is_first, 1, column):cumprod(-1)
end)

return M
