-- neap.explain: the launches that a function would compile to.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local lines_text = require "neap.compile.ir.lines"
local stages = require "neap.compile.stages"
local step = require "neap.compile.ir.step"
local target = require "neap.compile.target"
local trace_of = require "neap.compile.trace"
local tracing = require "neap.base.tracing"
local view = require "neap.compile.ir.view"

---@class ExplainedLaunch
---@field name string
---@field bytes number that it reads and writes
---@field lines string[] of the user's code, each as "file:line"
---@field source string? of a generated CUDA kernel

local Explanation = {}

---@param rows ExplainedLaunch[]
---@return string
function Explanation.__tostring(rows)
  local text, total, width = {}, 0, #"kernel"
  for _, row in ipairs(rows) do
    total, width = total + row.bytes, math.max(width, math.min(#row.name, 56))
  end
  local format = "%6s %10s  %-" .. width .. "s  %s"
  text[1] = format:format("launch", "MB", "kernel", "lines")
  for i, row in ipairs(rows) do
    local name = #row.name > width and row.name:sub(1, width - 3) .. "..." or row.name
    text[i + 1] = format:format(i, ("%.3f"):format(row.bytes / 1e6), name, lines_text(row.lines))
  end
  text[#text + 1] = ("%6s %10.3f  in all"):format("", total / 1e6)
  return table.concat(text, "\n")
end

---@param s Step
---@return number
local function bytes_of(s)
  local bytes, picked =
    0, (s.kernel == "embedding" or s.kernel == "gather") and view.count(s.outputs[1])
  step.each_view(s, function(v, reads, writes)
    local count = math.min(view.count(v), v.buffer.count, picked or math.huge)
    bytes = bytes + count * dtype.size[v.dtype] * (reads and writes and 2 or 1)
  end)
  return bytes
end

---@param s Step
---@param uses table<Buffer, Use[]>
---@return string that shows how far ahead of its first use it is
local function gather_name(s, uses)
  local first = math.huge
  for _, out in ipairs(s.outputs) do
    for _, use in ipairs(uses[out.buffer]) do
      if use.reads then first = math.min(first, use.at) end
    end
  end
  return first < math.huge and ("all_gather for launch %d"):format(first) or "all_gather"
end

---@param name string?
---@return Target?
local function target_named(name)
  if not name or name == "cpu" then return name and target.cpu end
  local capability = tonumber(name:match "^sm_(%d%d%d?)$")
  if not capability or capability < 75 then
    check.fail(
      "explain",
      ('target is "%s"; it must be "cpu", or a GPU\'s from "sm_75" on'):format(name)
    )
  end
  return target.gpu(capability --[[@as integer]])
end

---@param fn function
---@param arguments table
---@param chosen Target?
---@return ExplainedLaunch[]
local function explain(fn, arguments, chosen)
  local trace, rows = trace_of(fn, arguments, {}), {}
  if trace.refusal then
    check.fail("explain", "the function would not be compiled, as %s", trace.refusal)
  end
  local steps = stages(trace.steps, chosen).steps
  local uses = step.uses(steps)
  for i, s in ipairs(steps) do
    rows[i] = {
      name = s.op == "all_gather" and gather_name(s, uses) or s.name or s.op,
      bytes = s.bytes or bytes_of(s),
      lines = { unpack(s.lines) },
      source = s.source,
    }
  end
  return setmetatable(rows, Explanation)
end

---@param fn function
---@param arguments table
---@param target_name string?
---@return ExplainedLaunch[]
return function(fn, arguments, target_name)
  if tracing.current then check.fail("explain", "cannot be called inside a compiled function") end
  local chosen, mark = target_named(target_name), core.mark()
  local count = arguments.n or table.maxn(arguments)
  local ok, rows = pcall(explain, fn, { n = count, unpack(arguments, 1, count) }, chosen)
  core.keep(mark)
  return ok and rows or error(rows, 0)
end
