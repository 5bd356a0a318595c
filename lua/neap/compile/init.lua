-- neap.compile, whose parts load on first use. docs/architecture.md describes them.
local check = require "neap.base.check"
local core = require "neap.core"
local tracing = require "neap.base.tracing"

core.set_planner(function(s) return require "neap.compile.eager"(s) end)

---@class neap.compiling
local M = {}

---A function that gives what `fn` would, by replaying a recording of its ops.
---@generic F: function
---@param fn F
---@return F
function M.compile(fn)
  check.argument("compile", "fn", "callable", fn)
  return require "neap.compile.cache"(fn)
end

local read_options = check.options("explain", { target = { "string" } })

---The launches that `fn(unpack(arguments))` would compile to. It records the function, and runs nothing.
---@param fn function
---@param arguments table?
---@param options { target: string? }?
---@return ExplainedLaunch[]
function M.explain(fn, arguments, options)
  check.argument("explain", "fn", "callable", fn)
  if arguments ~= nil then check.argument("explain", "arguments", "table", arguments) end
  if options ~= nil then check.argument("explain", "options", "table", options) end
  if arguments and arguments.target then
    check.fail("explain", "the options come after the list of arguments")
  end
  return require "neap.compile.explain"(fn, arguments or {}, read_options(options).target)
end

---Whether results must be the same in every process. With false, compiled functions time several
---ways to do each GEMM or convolution and keep the fastest. Returns the setting as it was.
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
