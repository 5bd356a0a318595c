-- neap.cuda.kernel: the user's CUDA source as a Lua function.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local launch = require "neap.cuda.launch"

-- The dtype of each C type. A half-precision tensor is also accepted as 16-bit words.
-- stylua: ignore
local DTYPES = {
  double = "float64", float = "float32", bool = "bool", int = "int32", int32_t = "int32",
  ["long long"] = "int64", long = "int64", int64_t = "int64", short = "int16",
  ["signed char"] = "int8", ["unsigned char"] = "uint8", ["unsigned short"] = "half", void = "any",
}
local NUMBERS = { float64 = true, float32 = true, int32 = true, int64 = true }
local PRELUDE = "typedef int int32_t; typedef long long int64_t;\n#line 1\n"

---@class KernelParameter
---@field name string
---@field kind string see `LaunchArgument`
---@field dtype string

---@param text string one parameter, in C
---@return KernelParameter
local function read_parameter(text)
  local is_pointer, is_constant =
    text:find "%*" ~= nil, text:find "^[^*]*%f[%w_]const%f[^%w_]" ~= nil
  local words = text:gsub("[%w_]+", { const = "", __restrict__ = "" }):gsub("%*", " ", 1)
  local c_type, name = words:gsub("%s+", " "):match "^ ?(.-) ([%w_]+) ?$"
  local kind = DTYPES[c_type]
  if not kind or not is_pointer and not NUMBERS[kind] then
    check.fail("kernel", "cannot pass a parameter declared as '%s'", text:match "^%s*(.-)%s*$")
  end
  return {
    name = name,
    dtype = kind,
    kind = not is_pointer and kind or is_constant and "read" or "written",
  }
end

---@param source string
---@param name string
---@return KernelParameter[]
local function read_parameters(source, name)
  local code, list = source:gsub("/%*.-%*/", " "):gsub("//[^\n]*", ""), nil
  for declaration in code:gmatch "__global__[^{;]*" do
    list = list or name:find "^[%w_]+$" and declaration:match("%f[%w_]" .. name .. "%s*(%b())")
  end
  if not list then
    check.fail("kernel", "the source has no __global__ function %s", check.describe(name))
  end
  local parameters = {}
  for text in list:sub(2, -2):gmatch "[^,]*[^,%s][^,]*" do
    parameters[#parameters + 1] = read_parameter(text)
  end
  if #parameters > launch.MOST_ARGUMENTS then
    check.fail(
      "kernel",
      "%s has %d parameters; the limit is %d",
      name,
      #parameters,
      launch.MOST_ARGUMENTS
    )
  end
  return parameters
end

---@param name string of the kernel
---@param parameter KernelParameter
---@param value any
---@return LaunchArgument
local function read_argument(name, parameter, value)
  local wanted = parameter.dtype
  if NUMBERS[parameter.kind] then
    check.argument(name, parameter.name, dtype.is_integer(wanted) and "whole" or "number", value)
    local limit = wanted == "int32" and 2 ^ 31 or 2 ^ 63
    if dtype.is_integer(wanted) and (value >= limit or value < -limit) then
      check.fail(name, "%s is %.17g, which does not fit in %s", parameter.name, value, wanted)
    end
  else
    local given = check.argument(name, parameter.name, "tensor", value).dtype
    if given ~= wanted and wanted ~= "any" and not (wanted == "half" and dtype.is_half[given]) then
      check.fail(name, "%s is %s, but the kernel takes %s", parameter.name, given, wanted)
    elseif parameter.kind == "written" and value.requires_grad and core.modes() then
      check.fail(name, "%s requires a gradient; use the kernel inside neap.custom", parameter.name)
    end
  end
  return { kind = parameter.kind, value = value }
end

---@param name string
---@param what string
---@param sizes any
---@return integer[]
local function read_sizes(name, what, sizes)
  check.argument(name, what, "wholes", sizes)
  sizes = type(sizes) == "table" and sizes or { sizes }
  if
    #sizes < 1
    or #sizes > 3
    or math.min(unpack(sizes)) < 0
    or math.max(unpack(sizes)) >= 2 ^ 31
  then
    check.fail(name, "%s must be one to three numbers from 0 to under 2^31", what)
  end
  return sizes
end

local read_definition = check.options("kernel", { source = { "string" }, name = { "string" } })
local GRID = { blocks = { "wholes" }, threads = { "wholes", 256 }, shared = { "count", 0 } }

---A function `(grid, ...)` that launches the kernel. It is compiled on its first use on each GPU.
---@param definition { source: string, name: string }
---@return fun(grid: { blocks: integer|integer[], threads: integer|integer[]?, shared: integer? }, ...: Tensor|number)
return function(definition)
  local parts = read_definition(definition)
  local source = check.argument("kernel", "source", "string", parts.source)
  local name = check.argument("kernel", "name", "string", parts.name)
  local parameters, read_grid, compiled =
    read_parameters(source, name), check.options(name, GRID), {}
  return function(given, ...)
    local options, arguments = read_grid(check.argument(name, "the grid", "table", given)), {}
    if select("#", ...) ~= #parameters then
      check.fail(name, "takes %d arguments after the grid, not %d", #parameters, select("#", ...))
    end
    for i, parameter in ipairs(parameters) do
      arguments[i] = read_argument(name, parameter, (select(i, ...)))
    end
    local blocks, threads =
      read_sizes(name, "blocks", options.blocks), read_sizes(name, "threads", options.threads)
    local tensors, attrs =
      launch.encode(0, { blocks = blocks, threads = threads, shared = options.shared }, arguments)
    local device = tensors[1] and tensors[1].device or "cpu"
    if capabilities(device).dialect ~= "cuda" then
      check.fail(name, "a CUDA kernel needs tensors on a GPU of CUDA's, not on %s", device)
    end
    compiled[device] = compiled[device] or core.compile(device, PRELUDE .. source, { name })[1]
    attrs[1] = compiled[device]
    if math.min(unpack(blocks)) > 0 then core.ops.launch(tensors, attrs) end
  end
end
