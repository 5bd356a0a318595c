-- Running extremes, and the running logsumexp.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"

local ops = core.ops
local where = ops.where

---@class neap.running
local M = {}

---@param name string
---@param key fun(x: Tensor): Tensor constants whose largest is the one wanted
---@return fun(x: Tensor, dim: integer): Tensor, Tensor
local function running(name, key)
  return define(name, "x dim:whole", {}, function(x, given)
    local lines, dim = common.as_lines(x), common.dimension(x, given)
    local keys = key(lines)
    local leads = keys:eq(ops.running_max(keys, dim, false)):logical_or(keys:isnan())
    local at = common.along(common.positions(lines:size(dim), x), dim, lines.ndim)
    local ids = ops.running_max(where(leads, at, 0), dim, false)
    return lines:gather(dim, ids):view(x.shape), ids:view(x.shape)
  end)
end

---The largest or smallest so far along a dimension, and its last position. NaN wins.
M.cummax, M.cummin = running("cummax", core.detach), running("cummin", common.opposed)

---log(cumsum(exp(x))). Each sum is in units of the largest term so far, so none overflows or vanishes.
---@type fun(x: Tensor, dim: integer): Tensor
M.logcumsumexp = define("logcumsumexp", "x dim:whole", {}, function(x, given)
  common.need_float("x", x)
  local lines, dim = common.wide(common.as_lines(x)), common.dimension(x, given)
  local top = ops.running_max(lines, dim, false)
  local is_finite = top:isfinite()
  local terms = where(is_finite, lines - top, 0):exp()
  local before = top:roll(1, dim) -- the first gate is not used
  local gates = where(is_finite, before - top, -math.huge):clamp(nil, 0):exp()
  return (top + ops.recurrence(terms, gates, dim, false):log()):to(x.dtype):view(x.shape)
end)

return M
