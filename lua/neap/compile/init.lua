-- neap.compile, whose parts load on first use. docs/architecture.md describes them.
local check = require "neap.base.check"
local rule = require "neap.rule"
local tracing = require "neap.tracing"

---@class neap.compiling
local M = {}

rule.constant "launch cross_entropy_both head_aim head_finish tiles"

---A function that gives what `fn` would, by replaying a recording of its ops.
---@generic F: function
---@param fn F
---@return F
function M.compile(fn)
  check.argument("compile", "fn", "callable", fn)
  return require "neap.compile.cache"(fn)
end

---Whether results must be the same in every process. With false, compiled functions time several
---ways to do each matrix product and keep the fastest. Returns the setting as it was.
---@param wanted boolean?
---@return boolean
function M.deterministic(wanted)
  local before = tracing.is_deterministic
  if wanted ~= nil then
    tracing.is_deterministic = check.argument("deterministic", "the setting", "boolean", wanted)
  end
  return before
end

return M
