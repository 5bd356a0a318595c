-- The public ops, under the names that users write. The layers above are written on this table.
local methods = require "neap.ops.tensor"

---@class neap.ops: neap.create, neap.diagonals, neap.move, neap.shape, neap.elementwise, neap.reduce, neap.matmul, neap.network, neap.loss, neap.attention, neap.rope, neap.scan, neap.select, neap.sort, neap.sample, neap.rearrange, neap.convolution, neap.pooling, neap.formulas, neap.grouped, neap.channel_norm, neap.resize, neap.composite, neap.complex, neap.autograd, neap.devices
local M = {
  is_tensor = require("neap.base.check").is_tensor,
}

-- Few programs use these two, so they load on first use.

---@type fun(fn: function, inputs: Tensor[], options: { eps: number?, tolerance: number? }?): true
function M.gradcheck(...) return require "neap.ops.gradcheck"(...) end

---@type fun(spec: string, ...: Tensor): Tensor
function M.einsum(...) return require("neap.ops.einsum").einsum(...) end
methods.einsum = M.einsum

local DIAGONALS = "diagonal diag diag_embed diagonal_scatter trace kron block_diag"
for name, op in pairs(require "neap.base.later"({}, "neap.ops.diagonals", DIAGONALS)) do
  M[name], methods[name] = op, op
end

-- Every op is a function and a method.
for family in
  ([[
  move shape in_place elementwise derivatives reduce matmul network loss attention rope
  scan select sort sample rearrange convolution pooling formulas
  grouped channel_norm resize composite
  complex
]]):gmatch "%S+"
do
  for name, op in pairs(require("neap.ops." .. family)) do
    M[name], methods[name] = op, op
  end
end
for _, part in ipairs {
  (require "neap.base.devices"),
  (require "neap.ops.create"),
  (require "neap.ops.autograd"),
} do
  for name, value in pairs(part) do
    M[name] = value
    if name:find "_like$" then methods[name] = value end
  end
end
methods.backward, methods.free, methods.register_hook = M.backward, M.free, M.register_hook

return M
