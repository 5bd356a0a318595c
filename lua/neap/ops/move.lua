-- Copying, converting and reading tensors.
local absent = require "neap.base.absent"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops, copy_into = core.ops, core.in_place.copy

---@class neap.move
local M = {}

---@param g Tensor
---@return Tensor
local function pass(g) return g end

rule.each("clone", pass)
rule.each("cast", pass)
rule.each("copy", pass)
rule.each("transfer", function(g, x_device) return g:to(x_device) end)

---@param x Tensor
---@param target string
---@return Tensor
local function convert(x, target)
  if not check.names_device(target) then
    if target == "bool" and dtype.is_complex(core.dtype(x)) then return ops.ne(x, 0) end
    return target == core.dtype(x) and x or ops.cast(x, target)
  end
  local from, to = core.device(x), core.describe(target)
  if from == to then return x end
  local is_direct = capabilities(from).has_host_memory or capabilities(to).has_host_memory
  return ops.transfer(is_direct and x or ops.transfer(x, "cpu"), to)
end

---`x` with another dtype, on another device, or both; `x` itself if nothing changes.
---@type fun(x: Tensor, target: string, other: string?): Tensor
M.to = define("to", "x target:string other:string?", {}, function(x, target, other)
  x = convert(x, target)
  return other and convert(x, other) or x
end)

---A contiguous copy.
---@type fun(x: Tensor): Tensor
M.clone = ops.clone

---`x` if it is contiguous, and otherwise a copy that is.
---@type fun(x: Tensor): Tensor
M.contiguous = define(
  "contiguous",
  "x",
  {},
  function(x) return core.is_contiguous(x) and x or ops.clone(x) end
)

---@type fun(x: Tensor): boolean
M.is_contiguous = define("is_contiguous", "x", {}, core.is_contiguous)

---A tensor that shares the memory of `x` and none of its history.
---@type fun(x: Tensor): Tensor
M.detach = define("detach", "x", {}, core.detach)

---Overwrites `x` with `source`, which may broadcast, and be of any dtype and on any device.
---@type fun(x: Tensor, source: Tensor): Tensor
M.copy_ = define(
  "copy_",
  "x source",
  {},
  function(x, source) return copy_into(x, convert(source, x.device)) end
)

---@type fun(x: Tensor, value: number|boolean|Tensor): Tensor
M.fill_ = define("fill_", "x value:value", {}, function(x, value)
  if check.is_tensor(value) and value.ndim > 0 then
    check.fail("fill_", "the value has shape %s; use copy_", check.shape_text(value.shape))
  end
  return copy_into(x, value)
end)

---@type fun(x: Tensor): Tensor
M.zero_ = define("zero_", "x", {}, function(x) return copy_into(x, 0) end)

---The size of one dimension, or with none given, the shape.
---@type fun(x: Tensor, dim: integer?): integer
M.size = define("size", "x dim:number?", {}, function(x, dim)
  local shape = core.shape(x)
  return dim and shape[check.position("size", "dimension", dim, #shape)] or shape
end)

---@type fun(x: Tensor): integer
M.numel = define("numel", "x", {}, core.numel)

---The elements as nested lists; a plain value for 0 dimensions.
---@type fun(x: Tensor): any
M.totable = define(
  "totable",
  "x",
  {},
  function(x) return core.to_table(absent.present(convert(core.detach(x), "cpu"))) end
)

---The only element, or the one at these positions, as a Lua value.
---@type fun(x: Tensor, ...: integer): any
M.item = define("item", "x positions:shape?", {}, function(x, positions)
  local element = core.detach(x)
  if positions and #positions ~= x.ndim then
    check.fail("item", "got %d positions for shape %s", #positions, check.shape_text(x.shape))
  end
  for _, position in ipairs(positions or {}) do
    element = ops.select(element, 1, position)
  end
  if core.numel(element) ~= 1 then
    check.fail(
      "item",
      "the tensor has shape %s; it must hold one element",
      check.shape_text(x.shape)
    )
  end
  return core.to_table(absent.present(convert(ops.view(element), "cpu")))
end)

return M
