-- Puts sections together into CUDA kernels, and compiles them.
local core = require "neap.core"
local generated = require "neap.compile.ir.generated"
local launch = require "neap.cuda.launch"
local schedule = require "neap.compile.codegen.schedule"

local cuda = {}

local MOST_BYTES, MOST_BODIES = 32000, 8 -- of one launch

local KERNEL = [[
#include "device/%s.cuh"

%s
struct Parameters { %s };

extern "C" __global__ void %s__launch_bounds__(%d, %d) generated(const __grid_constant__ Parameters all) {
%s}
]]

local BODY = [[
struct Arguments%d { %s };

INLINE void run%d(const Arguments%d &a, uint32_t block) {
%s}
]]

---Sections with the same code.
---@alias Family Section[]

---@param families Family[]
---@return string fields of the kernel's parameter
---@return string code that gives each block to its section
local function dispatch(families)
  if #families == 1 and #families[1] == 1 then
    return "Arguments1 of1;", "  run1(all.of1, blockIdx.x);\n"
  end
  local fields, calls, count = {}, {}, 0
  for i, family in ipairs(families) do
    fields[i] = ("Arguments%d of%d[%d];"):format(i, i, #family)
    calls[i] = ("  if (part < %d) return run%d(all.of%d[part - %d], block);\n"):format(
      count + #family,
      i,
      i,
      count
    )
    count = count + #family
  end
  return ("%s uint32_t ends[%d];"):format(table.concat(fields, " "), count),
    "  const int part = part_of_block(all.ends);\n"
      .. "  const uint32_t block = blockIdx.x - (part > 0 ? all.ends[part - 1] : 0);\n"
      .. table.concat(calls)
end

---Gives a step the source and the operands of a launch of these sections.
---@param s Step
---@param families Family[]
---@return Step
local function assemble(s, families)
  local first, bodies, arguments, ends, blocks = families[1][1], {}, {}, {}, 0
  for i, family in ipairs(families) do
    bodies[i] = BODY:format(i, family[1].fields, i, i, family[1].code)
    for _, section in ipairs(family) do
      blocks = blocks + section.blocks
      ends[#ends + 1] = { kind = "int32", value = blocks }
      for _, argument in ipairs(section.arguments) do
        arguments[#arguments + 1] = argument
      end
    end
  end
  for _, each in ipairs(ends[2] and ends or {}) do
    arguments[#arguments + 1] = each
  end
  local fields, calls = dispatch(families)
  local start = first.header and "" or "  admit_next();\n  await_earlier();\n" -- a template has its own
  s.source = KERNEL:format(
    first.header or "reduce",
    table.concat(bodies, "\n"),
    fields,
    first.attributes or "",
    first.threads,
    first.least_resident or 1,
    start .. calls
  )
  local grid =
    { blocks = { blocks }, threads = { first.threads }, shared = first.shared, starts_early = true }
  local waited = s.inputs
  s.inputs, s.attrs = launch.encode(0, grid, arguments)
  local is_passed = {}
  for _, v in ipairs(s.inputs) do
    is_passed[v] = true
  end
  for _, v in ipairs(waited) do
    s.inputs[#s.inputs + 1] = not is_passed[v] and v or nil
  end
  return s
end

---A launch that is being filled.
---@class Batch
---@field parts Step[]
---@field families Family[]
---@field by_code table<string, Family>
---@field bytes integer
---@field culprit string?

---A lone op's own kernel, unless that is the general elementwise one at work on an outer product.
---@param s Step
---@return Step?
local function own_kernel(s)
  return s.alone and not (s.alone.kernel == "elementwise" and s.body:spreads()) and s.alone or nil
end

---The launches of a generated step: one, unless a bundle's sections need blocks of different sizes.
---@param s Step
---@param target Target
---@return Step[]
function cuda.print(s, target)
  if own_kernel(s) then return { s.alone } end
  if s.section then return { assemble(s, { { s.section } }) } end
  local batches, open, steps = {}, {}, {}
  for _, part in ipairs(s.parts or { s }) do
    local section = schedule(part, target)
    local code = section.fields .. section.code
    local key = (part.body.span or section.shared) and code
      or section.threads .. " " .. (section.least_resident or 1)
    local batch = open[key]
    if
      not batch
      or part.culprit and (batch.culprit or part.culprit) ~= part.culprit
      or batch.bytes + section.bytes > MOST_BYTES
      or not batch.by_code[code] and #batch.families == MOST_BODIES
    then
      batch = { parts = {}, families = {}, by_code = {}, bytes = 0 }
      batches[#batches + 1], open[key] = batch, batch
    end
    if not batch.by_code[code] then
      batch.by_code[code] = {}
      table.insert(batch.families, batch.by_code[code])
    end
    table.insert(batch.by_code[code], section)
    batch.culprit = batch.culprit or part.culprit
    batch.parts[#batch.parts + 1], batch.bytes = part, batch.bytes + section.bytes + 4
  end
  for i, batch in ipairs(batches) do
    local parts = batch.parts
    steps[i] = parts[2] and assemble(generated.bundle(parts), batch.families)
      or own_kernel(parts[1])
      or assemble(parts[1], batch.families)
  end
  return steps
end

---The distinct sources of some steps.
---@param steps Step[]
---@return string[]
function cuda.sources(steps)
  local sources, is_listed = {}, {}
  for _, s in ipairs(steps) do
    if s.source and not is_listed[s.source] then
      sources[#sources + 1], is_listed[s.source] = s.source, true
    end
  end
  return sources
end

---@type table<string, integer> by device and source
local loaded = {}

---Compiles and loads the kernels of these steps.
---@param steps Step[]
---@param target_of fun(device: string): Target
function cuda.load(steps, target_of)
  local by_target = {}
  for _, s in ipairs(steps) do
    local target = s.source and not loaded[s.device .. s.source] and target_of(s.device)
    if target then
      by_target[target] = by_target[target] or {}
      table.insert(by_target[target], s)
    end
  end
  for target, list in pairs(by_target) do
    core.precompile(target.capability, cuda.sources(list))
  end
  for _, s in ipairs(steps) do
    local key = s.source and s.device .. s.source
    if key then
      loaded[key] = loaded[key] or core.compile(s.device, s.source, s.entries or { "generated" })[1]
      s.attrs[s.handle_at or 1] = loaded[key]
    end
  end
end

return cuda
