-- Shaders written by hand, to try the Vulkan plug-in without the compiler.
local core = require "neap.core"
local launch = require "neap.cuda.launch"

local shaders = {}

local PRELUDE = [[
#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_KHR_shader_subgroup_basic : require
layout(local_size_x = 64) in;
layout(buffer_reference, scalar) buffer Floats { float at[]; };
layout(buffer_reference, scalar) buffer Longs { int64_t at[]; };
layout(buffer_reference, scalar) buffer Raised { uint flag; };
layout(buffer_reference, scalar) buffer Report { int64_t value, limit; uint64_t op; int fault; };
#define i gl_GlobalInvocationID.x
]]

-- With `is_long`, the fields lie in memory.
function shaders.source(fields, body, is_long)
  local pushed = is_long
      and "layout(buffer_reference, scalar) buffer Fields { %s };\n" .. "layout(push_constant) uniform Pushed { Fields a; };"
    or "layout(push_constant, scalar) uniform Pushed { %s } a;"
  return ("%s%s\nvoid main() { %s }\n"):format(PRELUDE, pushed:format(fields), body)
end

function shaders.compile(device, fields, body, is_long)
  return core.compile(device, shaders.source(fields, body, is_long), { "main" })[1]
end

-- Gives a function that runs some launches, as a graph from its second call unless `is_eager`. A
-- launch is { shader, blocks, arguments..., follows = }, and an argument is { kind, value }.
function shaders.program(device, launches, is_eager)
  local steps, tensors, slots = {}, {}, {}
  for at, given in ipairs(launches) do
    local arguments = {}
    for i = 3, #given do
      arguments[i - 2] = { kind = given[i][1], value = given[i][2] or 0 }
    end
    local inputs, attrs, is_written =
      launch.encode(given[1], { blocks = { given[2] }, threads = {} }, arguments)
    for i, x in ipairs(inputs) do
      if not slots[x] then
        slots[x], tensors[#tensors + 1] = #tensors + 1, x
      end
      inputs[i] = { dtype = x.dtype, buffer = { slot = slots[x] }, is_written = is_written[i] }
    end
    steps[at] = { op = "generated", device = device, compute = "float32", culprit = "gather" }
    steps[at].inputs, steps[at].attrs, steps[at].follows = inputs, attrs, given.follows
    steps[at].numbers = {}
  end
  local program = core.program(steps, #tensors, not is_eager and device or nil)
  return function() core.run(program, tensors) end
end

return shaders
