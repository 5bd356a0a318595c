-- The compiler's stages, from a trace's steps to launches. NEAP_DEBUG=compile prints each.
local build = require "neap.compile.passes.build"
local bundle = require "neap.compile.passes.bundle"
local concatenate = require "neap.compile.passes.concatenate"
local decoding = require "neap.compile.passes.decoding"
local defer = require "neap.compile.passes.defer"
local epilogue = require "neap.compile.passes.epilogue"
local expand = require "neap.compile.passes.expand"
local group = require "neap.compile.passes.group"
local layout = require "neap.compile.passes.layout"
local lower = require "neap.compile.passes.lower"
local masks = require "neap.compile.passes.masks"
local memory = require "neap.compile.passes.memory"
local pad = require "neap.compile.passes.pad"
local print_for_cpu = require "neap.compile.codegen.cpu"
local roundings = require "neap.compile.passes.roundings"
local share_input = require "neap.compile.passes.share_input"
local simplify = require "neap.compile.passes.simplify"
local stack = require "neap.compile.passes.stack"
local step = require "neap.compile.ir.step"
local target = require "neap.compile.target"

local LEAST_REUSED = 2 ^ 26 -- bytes; for less, waiting for other readers costs more than it saves

---@class Launches
---@field steps Step[]
---@field casts Step[] see `defer.casts`
---@field factors table<Buffer, View> see `defer.scales`
---@field target_of fun(device: string): Target

---@param v View|false
---@return string
local function view_text(v)
  return v and ("%s[%s]"):format(v.dtype, table.concat(v.shape, ", ")) or "_"
end

---@param s Step
---@return string
local function step_text(s)
  local lines, operands = {}, {}
  for i, v in ipairs(s.inputs) do
    operands[i] = view_text(v)
  end
  local out = s.outputs[1] and " -> " .. view_text(s.outputs[1]) or ""
  lines[1] = ("%s(%s)%s  %s"):format(
    s.name or s.op,
    table.concat(operands, ", "),
    out,
    table.concat(s.lines, " ")
  )
  for _, part in ipairs(s.source and {} or s.parts or { s }) do
    lines[#lines + 1] = part.body and tostring(part.body)
  end
  lines[#lines + 1] = s.source
  return table.concat(lines, "\n")
end

---@param stage string
---@param steps Step[]
---@return Step[] steps
local function shown(stage, steps)
  if os.getenv "NEAP_DEBUG" ~= "compile" then return steps end
  io.stderr:write(("-- %s: %d steps\n"):format(stage, #steps))
  for _, s in ipairs(steps) do
    io.stderr:write(step_text(s), "\n")
  end
  return steps
end

local HAS_HOLE = { attention = true, attention_backward = true, attention_squares = true }

---@param s Step
---@param chosen Target
local function fill_template(s, chosen)
  if chosen.capability then return require "neap.compile.codegen.attention"(s, chosen) end
  if s.hole and not chosen.dialect then print_for_cpu(s) end
end

---GEMMs and convolutions are named with their sizes: the latter's are [N, D, H, W, C].
---@param s Step
---@return string?
local function name_of(s)
  local op = s.epilogue_end and s.name or s.op
  if s.kernel == "matmul" or s.kernel == "scaled_linear" then return step.gemm_name(s, op) end
  if s.kernel ~= "convolution" then return s.name end
  local function text(v) return table.concat(v.shape, "x") end
  return ("%s %s to %s"):format(op, text(s.inputs[1]), text(s.outputs[1]))
end

---@param steps Step[]
---@param target_of fun(device: string): Target
---@return Step[]
local function print_kernels(steps, target_of)
  local printed = {}
  for _, s in ipairs(steps) do
    local chosen, launches = target_of(s.device), { s }
    s.name = name_of(s)
    if not chosen.has_own_kernels then
      launches = require "neap.compile.lone"(s, chosen)
    elseif s.op == "generated" then
      launches = (
        chosen.dialect and require("neap.compile.codegen.launches").print or print_for_cpu
      )(s, chosen)
    end
    if s.decoding then require "neap.compile.codegen.decoding"(s, target_of(s.device)) end
    if HAS_HOLE[s.kernel] then fill_template(s, target_of(s.device)) end
    for _, launch in ipairs(launches) do
      printed[#printed + 1], launch.name = launch, name_of(launch)
    end
  end
  return printed
end

---@param steps Step[]
---@param chosen Target?
---@return Launches
local function run(steps, chosen)
  local target_of, target_of_device = target.chooser(chosen)
  simplify.rename(shown("trace", steps))
  local pruned = roundings(simplify.prune(steps))
  steps = expand(pruned, target_of)
  if #steps > #pruned then simplify.rename(steps) end
  steps = layout(simplify.share_casts(steps), target_of)
  steps = stack(defer.accumulate(simplify.skip_copies(steps)))
  local factors = defer.scales(steps)
  local rest, casts = defer.casts(simplify.prune(steps), target_of)
  steps = epilogue(masks(pad(concatenate(rest, casts), casts, target_of), target_of), target_of)
  steps = build(group(lower(shown("simplify", steps), target_of), target_of))
  local dialect_of = {}
  for _, s in ipairs(shown("group", steps)) do
    dialect_of[s.kernel] = dialect_of[s.kernel] or target_of_device(s.device).dialect
  end
  if casts[1] and dialect_of.matmul or dialect_of.scaled_linear then steps = share_input(steps) end
  if dialect_of.matmul == "cuda" or dialect_of.quantized_linear == "cuda" then
    steps = require "neap.compile.passes.templates"(steps, target_of)
  end
  steps = decoding(steps, target_of)
  memory.reuse(steps, chosen and chosen.least_reused or LEAST_REUSED)
  steps = bundle(steps, target_of_device)
  steps = shown("print", print_kernels(steps, target_of_device))
  return { steps = steps, casts = casts, factors = factors, target_of = target_of_device }
end

---@param steps Step[] a trace's, which it changes
---@param chosen Target? in place of each step's device's
---@return Launches
return function(steps, chosen)
  local pause = collectgarbage("setpause", 500) -- most of what the passes make lasts until they end
  local ok, launches = pcall(run, steps, chosen)
  collectgarbage("setpause", pause)
  return ok and launches or error(launches, 0)
end
