-- Functions that transform functions. Each loads on first use.
local later = require "neap.base.later"

---@alias TensorTree Tensor|table a tensor, or a plain table that holds some at any depth
---@alias MappedDims integer|false|table one dimension for all, or an entry for each

---@class VmapOptions
---@field in_dims MappedDims?
---@field out_dims MappedDims?
---@field randomness "error"|"different"|"same"|nil

---@class JacobianOptions
---@field argnums integer|integer[]|nil
---@field mode "reverse"|"forward"|nil

---@class neap.transforms
---@field vmap fun(fn: function, options: VmapOptions?): function
---@field jvp fun(fn: function, inputs: TensorTree, tangents: TensorTree): TensorTree, TensorTree
---@field jacobian fun(fn: function, options: JacobianOptions?): function
---@field hessian fun(fn: function, options: JacobianOptions?): function
local M = later({}, "neap.transforms.vmap", "vmap")

return later(M, "neap.transforms.derivatives", "jvp jacobian hessian")
