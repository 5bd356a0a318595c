-- Makes or loads a model so that each parameter is sharded as soon as it has values.
local Layout = require "neap.distributed.layout"
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local generator = require "neap.base.generator"
local groups = require "neap.distributed.groups"
local job = require "neap.distributed.job"
local lockstep = require "neap.distributed.lockstep"
local module = require "neap.nn.module"
local tracing = require "neap.base.tracing"
local weights = require "neap.distributed.weights"

-- Each rank keeps its run of what it draws, so all must draw the same.
local function share_random_state()
  local random = generator.save()
  local counters = core.from_table({ random.seed, random.draws }, "int64")
  job.agree "distributed.sharded"
  job.run("broadcast", { counters }, 0)
  generator.restore { seed = counters:item(1), draws = counters:item(2), keys = {} }
end

---@param outer function?
---@param ok boolean
---@param ... any
---@return any ...
local function finish(outer, ok, ...)
  absent.on_made = outer
  for i = 1, ok and select("#", ...) or 0 do
    local result = select(i, ...)
    if module.is_module(result) then weights.label(result:named_parameters()) end
  end
  return check.conclude(ok, ...)
end

---@param fn function
---@param ... any
---@return any ...
return function(fn, ...)
  if tracing.current then check.fail("sharded", "call it before compile's function, not inside") end
  if not job.is_launched then return fn(...) end
  share_random_state()
  lockstep.begin(job)
  local mesh, outer = { replicas = groups.line(1, job.size), copy = job.world }, absent.on_made
  function absent.on_made(parameter)
    job.agree("a new parameter of " .. job.describe(parameter))
    weights.place(parameter, "a parameter", Layout.new(mesh))
  end
  return finish(outer, pcall(fn, ...))
end
