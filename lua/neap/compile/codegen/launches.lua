-- Puts sections together into a GPU's kernels, and compiles them.
local core = require "neap.core"
local generated = require "neap.compile.ir.generated"
local launch = require "neap.cuda.launch"
local printer = require "neap.compile.codegen.printer"
local schedule = require "neap.compile.codegen.schedule"

local launches = {}

local MOST_BYTES, MOST_BODIES = 32000, 8 -- of one launch

---Sections with the same code.
---@alias Family Section[]

---What a dialect prints as one kernel.
---@class Assembly
---@field families Family[]
---@field ends integer how many sections have their last blocks among the arguments, after their own
---@field bytes integer of all the arguments

---Gives a step the source and the operands of a launch of these sections.
---@param s Step
---@param families Family[]
---@param target Target
---@return Step
function launches.assemble(s, families, target)
  local first, arguments, ends, blocks, bytes = families[1][1], {}, {}, 0, 0
  for _, family in ipairs(families) do
    for _, section in ipairs(family) do
      blocks, bytes = blocks + section.blocks, bytes + section.bytes
      ends[#ends + 1] = { kind = "int32", value = blocks }
      for _, argument in ipairs(section.arguments) do
        arguments[#arguments + 1] = argument
      end
    end
  end
  local down = math.max(math.ceil(blocks / target.most_blocks), 1)
  if not ends[2] and down == 1 then ends = {} end
  for _, each in ipairs(ends) do
    arguments[#arguments + 1] = each
  end
  local assembly = { families = families, ends = #ends, bytes = bytes + 4 * #ends }
  s.source = printer.dialect(target).source(assembly, target)
  local grid = { blocks = { math.ceil(blocks / down), down }, threads = { first.threads } }
  grid.shared, grid.starts_early = first.shared, true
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
---@param target Target
---@return Step?
local function own_kernel(s, target)
  if not target.has_own_kernels then return end
  return s.alone and not (s.alone.kernel == "elementwise" and s.body:spreads()) and s.alone or nil
end

---The launches of a generated step: one, unless a bundle's sections need blocks of different sizes.
---@param s Step
---@param target Target
---@return Step[]
function launches.print(s, target)
  if own_kernel(s, target) then return { s.alone } end
  if s.section then return { launches.assemble(s, { { s.section } }, target) } end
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
    steps[i] = not parts[2] and own_kernel(parts[1], target)
      or launches.assemble(parts[2] and generated.bundle(parts) or parts[1], batch.families, target)
  end
  return steps
end

---The distinct sources of some steps.
---@param steps Step[]
---@return string[]
function launches.sources(steps)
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

---Compiles and loads the kernels of these steps, side by side.
---@param steps Step[]
---@param target_of fun(device: string): Target
function launches.load(steps, target_of)
  local by_device = {}
  for _, s in ipairs(steps) do
    if s.source and not loaded[s.device .. s.source] then
      by_device[s.device] = by_device[s.device] or {}
      table.insert(by_device[s.device], s)
    end
  end
  for device, list in pairs(by_device) do
    local sources, capability = launches.sources(list), target_of(device).capability
    if capability then core.precompile(capability, sources) end
    for i, number in ipairs(capability and {} or core.compile_shaders(device, sources)) do
      loaded[device .. sources[i]] = number
    end
  end
  for _, s in ipairs(steps) do
    local key = s.source and s.device .. s.source
    if key then
      loaded[key] = loaded[key] or core.compile(s.device, s.source, s.entries or { "generated" })[1]
      s.attrs[s.handle_at or 1] = loaded[key]
    end
  end
end

return launches
