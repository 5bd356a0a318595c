-- Makes a launch of a template's GLSL, with a name for each of its operands.
local dtype = require "neap.base.dtype"
local generated = require "neap.compile.ir.generated"
local glsl = require "neap.compile.codegen.glsl"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local launches = require "neap.compile.codegen.launches"
local printer = require "neap.compile.codegen.printer"
local view = require "neap.compile.ir.view"

---The code has `block`, `threadIdx.x`, the types `Index`, `Signed` and `real`, and all of values.glsl.
---A tensor `x` gives `x(i)`, the element so far past its first, and its address `x_data`. An absent
---one gives nothing, so `#ifdef x` tells. Places count from 0.
---@class Shader
---@field code string? statements. It may call `op_NAME` for a row of the elementwise table, `add_across` and the like from reduce.glsl, and `flag`.
---@field file string? in kernels/vulkan, for them to call; alone, it defines `run(uint block)`, or with a count, `each(Index i)`
---@field uses string? what such a file calls, of those that `code` may
---@field reads table<string, View|false>?
---@field writes table<string, View|false>? each also gives `set_x(i, value)`
---@field walks table<string, { shape: integer[], stride: integer[] }>? functions from a place in row-major order to one in memory
---@field sizes table<string, integer>? arguments, each an Index
---@field numbers table<string, number|false>? arguments, each a real
---@field constants table<string, string|integer|boolean>? macros; a false one is not defined
---@field real string? the type that it computes in; the step's, by default
---@field count integer? of the values of `i` that `code` runs for, in place of the two below
---@field blocks integer?
---@field threads integer? a multiple of the warp; 256, by default
---@field prepare (fun(p: Printer): string)? gives more definitions, such as a hole's
---@field operations number? for a profile

local BLOCK = 256

---@generic T
---@param named table<string, T>?
---@param visit fun(name: string, value: T) for each that is not false, in a fixed order
local function each(named, visit)
  local names = {}
  for name, value in pairs(named or {}) do
    names[#names + 1] = value and name or nil
  end
  table.sort(names)
  for _, name in ipairs(names) do
    visit(name, assert(named)[name])
  end
end

---@param p Printer
---@param name string
---@param v View
---@param is_written boolean
local function define_tensor(p, name, v, is_written)
  local own, data = view.copy(v), name .. "_data"
  own.is_written = is_written
  p:put("#define %s %s", data, p:argument(is_written and "written" or "read", own))
  local at = ("%s + uint64_t(i) * %d"):format(data, dtype.size[v.dtype])
  local narrows = v.dtype == "float64" and not p.target.shaders.has_float64 and "to_float32" or ""
  p:put("#define %s(i) %s(%s_of(load%d(%s)))", name, narrows, v.dtype, dtype.size[v.dtype], at)
  if not is_written then return end
  p:put(
    "#define set_%s(i, value) store%d(%s, %s_bits(value))",
    name,
    dtype.size[v.dtype],
    at,
    v.dtype
  )
end

---@param p Printer
---@param text string
---@param type string
local function define_calls(p, text, type)
  for op in text:gmatch "%f[%w_]op_([%w_]+)" do
    p:need(("#define op_%s %s"):format(op, glsl.apply(p, op, type)))
  end
  for op in text:gmatch "(%w+)_across" do
    p:need(("#define %s_across %s"):format(op, glsl.joiner(p, "across", op, type)))
  end
  if text:find "%f[%w_]flag%f[^%w_]" then
    p:put("#define flag %s", p:argument("error_flag", 0, "flag"))
  end
end

---@param shader Shader
---@return number
local function largest_place(shader)
  local largest = shader.count or 0
  each(shader.sizes, function(_, size) largest = math.max(largest, size) end)
  for _, tensors in ipairs { shader.reads or {}, shader.writes or {} } do
    each(tensors, function(_, v) largest = math.max(largest, view.span(v), view.count(v)) end)
  end
  return largest
end

---@param p Printer
---@param shader Shader
---@param type string
local function define_operands(p, shader, type)
  p:put("#define real %s", glsl.real(p, type))
  each(shader.constants, function(name, value) p:put("#define %s %s", name, value) end)
  each(shader.reads, function(name, v) define_tensor(p, name, v, false) end)
  each(shader.writes, function(name, v) define_tensor(p, name, v, true) end)
  each(shader.sizes, function(name, size) p:put("#define %s %s", name, p:size(size)) end)
  each(shader.numbers, function(name, n) p:put("#define %s %s", name, p:argument(type, n)) end)
  each(shader.walks, function(name, v)
    local row = index.axis("row", math.max(view.count(v), 1), index.ROW)
    local at = index.along(view.walk(v.shape, v.stride), 0, row)
    p:put("Index %s(Index row) { return %s; }", name, p:sum(at, 0, "0"))
  end)
end

local EACH_PLACE = "const Index i = Index(block) * THREADS + threadIdx.x;\n  if (i >= %s) return;\n"

---@param f Expansion gets the launch
---@param target Target
---@param shader Shader
return function(f, target, shader)
  local s, type = generated.standing_for { f.origin }, shader.real or f.compute
  local p, threads = printer.new(s, kernel.new(1, 1), 1, target), shader.threads or BLOCK
  local blocks, code = shader.blocks or math.ceil(shader.count / threads), shader.code
  if blocks == 0 then return end
  p.is_wide = largest_place(shader) >= 2 ^ 31 - 2 ^ 20
  define_operands(p, shader, type)
  define_calls(p, shader.uses or code or "", type)
  if shader.count then code = EACH_PLACE:format(p:size(shader.count)) .. (code or "each(i);") end
  local definitions = p:take() .. "\n" .. (shader.prepare and shader.prepare(p) or "")
  local run = (shader.file and ('#include "vulkan/%s.glsl"\n'):format(shader.file) or "")
    .. (code and ("void run(const uint block) {\n  %s\n}\n"):format(code) or "")
  local section = p:finish("", {}, { blocks = blocks, threads = threads })
  section.code, section.is_whole = glsl.enclose(p, definitions .. "\n" .. run), true
  s.culprit, s.operations, s.bytes = (f.origin.origin or f.origin).op, shader.operations, nil
  table.insert(f.steps, launches.assemble(s, { { section } }, target))
end
