-- The printer's dialect for GLSL, over the library in kernels/vulkan. GLSL has no templates, so each
-- function that depends on a type is defined in the shaders that need it.
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local ops = require "neap.compile.codegen.glsl_ops"

local TYPES = { float32 = "float", float64 = "double", int64 = "int64_t", int32 = "uint" }
TYPES.read, TYPES.written, TYPES.error_flag = "uint64_t", "uint64_t", "ErrorFlag"

local glsl = {
  types = TYPES,
  largest_literal = 1, -- eager calls would make a shader for each small shape
  hides_constants = true, -- lavapipe would make 0 of x * 0, whatever x is, and anything of x / 0
  rolled = "ROLLED",
  barrier = "barrier();",
  is_clear = "is_clear(%s)",
  row_at = "#undef row_at\n#define row_at(i) (%s)",
}

glsl.row_loop = [[
  struct Loads { $FIELDS int unused; } held, now[AHEAD], next[AHEAD];
  UNROLL for (int k = 0; k < AHEAD; k++) {
    const Index row = row_at(min(first + k * GROUPS + group, past - 1));
    $FETCHES
    next[k] = held;
  }
  const bool is_live = true;
  $HOISTED
  $START_FOLDS
  ROLLED for (Index top = first; top < past; top += stride) {
    now = next;
    if (top + stride < past) UNROLL for (int k = 0; k < AHEAD; k++) {
      const Index row = row_at(min(top + stride + k * GROUPS + group, past - 1));
      $FETCHES
      next[k] = held;
    }
    UNROLL for (int k = 0; k < AHEAD; k++) {
      const bool is_live = top + k * GROUPS + group < past;
      const Index row = row_at(min(top + k * GROUPS + group, past - 1));
      held = now[k];
      $BODY
    }
  }
]]

---The name of a type to compute in, which the device must have.
---@param p Printer
---@param type string
---@return string
function glsl.real(p, type)
  if type == "float64" and not p.target.shaders.has_float64 then
    local name = p.step.ops and p.step.ops[1] or p.step.op
    check.fail(
      name,
      "the device lacks float64, which this needs; move its tensors to another device"
    )
  end
  return TYPES[type]
end

function glsl.apply(p, op, type, bits) return ops(p, op, type, glsl.real(p, type), bits) end

function glsl.cast(p, v)
  local text, types = p:text(v[1]), v[1].type .. " " .. v.type
  if types == "float64 float32" or types == "float32 float64" then
    text = ("to_%s(%s)"):format(v.type, text)
  end
  return ("%s_of(%s_bits(%s))"):format(v.dtype, v.dtype, text)
end

function glsl.checked() return "checked" end

function glsl.stored(kind, lanes) return "Bytes" .. lanes * dtype.size[kind] end

---@param kind string a dtype
---@param pointer string
---@param place string
---@return string
local function address(kind, pointer, place)
  return ("%s + uint64_t(%s) * %d"):format(pointer, place, dtype.size[kind])
end

function glsl.load(holder, kind, lanes, pointer, place, guard)
  local text = ("load%d(%s)"):format(lanes * dtype.size[kind], address(kind, pointer, place))
  if guard then text = ("%s ? %s : ZERO_%s"):format(guard, text, glsl.stored(kind, lanes)) end
  return ("%s = %s;"):format(holder, text)
end

function glsl.lane(holder, kind, lane)
  return ("%s_of(LANE%d(%s, %s))"):format(kind, dtype.size[kind], holder, lane)
end

function glsl.pack(p, v, kind)
  local type, raw = glsl.stored(kind, p.lanes), v.dtype == kind and p.raw[v]
  raw = raw and raw:match "LANE%d%((.*), lane%)%)$"
  if raw then return ("const %s pack = %s;"):format(type, raw) end
  local text = "%s pack = ZERO_%s; EACH_LANE PUT%d(pack, lane, %s_bits(%s));"
  return text:format(type, type, dtype.size[kind], kind, p:text(v))
end

function glsl.store_one(kind, pointer, place, value, guard)
  local text = "if (%s) store%d(%s, %s_bits(%s));"
  return text:format(guard, dtype.size[kind], address(kind, pointer, place), kind, value)
end

function glsl.store_pack(p, kind, pointer, place, count)
  local size = dtype.size[kind]
  local text = ("const int count = %s; const uint64_t to = %s; if (count == N) store%d(to, pack);"):format(
    count,
    address(kind, pointer, place),
    p.lanes * size
  )
  if p.kernel.columns % p.lanes == 0 then return text end
  local some = " else EACH_LANE if (lane < count) store%d(to + lane * %d, LANE%d(pack, lane));"
  return text .. some:format(size, size, size)
end

---Defines one of the functions in kernels/vulkan/reduce.glsl.
---@param p Printer
---@param way "across"|"down"
---@param op string
---@param type string
---@return string name
function glsl.joiner(p, way, op, type)
  local name, join = ("%s_%s_%s"):format(op, way, type), glsl.apply(p, op, type)
  p:need '#include "vulkan/reduce.glsl"'
  p:need(("%s(%s, %s, %s, %s)"):format(way:upper(), name, type, join, p:identity(op, type)))
  return name
end

function glsl.finish_reductions(p, reductions)
  for _, v in ipairs(reductions) do
    p:put("%s = %s(%s, GROUP);", p:name(v), glsl.joiner(p, "across", v.op, v.type), p:name(v))
  end
end

function glsl.write_fold(p, f)
  local total = ("%s(%s[p][lane], GROUP)"):format(glsl.joiner(p, "down", f.op, f.type), f.name)
  local guard = "group == 0 && int(thread) * N + lane < " .. f.count
  local store = glsl.store_one(f.type, f.pointer, f.place .. " + thread * N + lane", "total", guard)
  return ("EACH { const %s total = %s; %s }"):format(TYPES[f.type], total, store)
end

function glsl.enclose(p, code)
  local text = "#define Index %s\n#define Signed %s\n%s#undef Index\n#undef Signed\n"
  return text:format(p.is_wide and "int64_t" or "uint", p.is_wide and "int64_t" or "int", code)
end

local SHADER = [[
#version 460
%s
#include "vulkan/values.glsl"
%s
%s(%s)

void main() {
%s}
]]

local BODY = [[
struct Arguments%d { %s };

void run%d(const Arguments%d a, const uint block) {
%s}
]]

-- A template has functions of its own, which all see the arguments.
local WHOLE = [[
struct Arguments1 { %s };
Arguments1 a;

%s
void run1(const Arguments1 given, const uint block) {
  a = given;
  run(block);
}
]]

-- The blocks past the last section's end are those that fill up a grid of two axes.
local FIND_PART = [[
  const uint place = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
  int part = 0;
  for (int past = %d; part < past;) {
    const int middle = (part + past) / 2;
    if (place < given.ends[middle]) past = middle; else part = middle + 1;
  }
  const uint block = place - (part > 0 ? given.ends[part - 1] : 0);
]]

---@param launch Assembly
---@return string fields
---@return string code that gives each block to its section
local function dispatch(launch)
  if launch.ends == 0 then return "Arguments1 of1;", "  run1(given.of1, gl_WorkGroupID.x);\n" end
  local fields, calls, count = {}, {}, 0
  for i, family in ipairs(launch.families) do
    fields[i] = ("Arguments%d of%d[%d];"):format(i, i, #family)
    calls[i] = ("if (part < %d) run%d(given.of%d[part - %d], block);\n"):format(
      count + #family,
      i,
      i,
      count
    )
    count = count + #family
  end
  return ("%s uint ends[%d];"):format(table.concat(fields, " "), count),
    FIND_PART:format(count) .. "  " .. table.concat(calls, "  else ")
end

---What the library is told of the device.
---@param shaders ShaderLimits
---@param threads integer
---@return string
local function facts(shaders, threads)
  local lines = { "#define WARP " .. shaders.warp, "#define THREADS " .. threads }
  local function fact(name, is_true) lines[#lines + 1] = is_true and "#define " .. name or nil end
  fact("HAS_FLOAT64", shaders.has_float64)
  fact("HAS_BFLOAT16", shaders.matrices.bfloat16)
  fact("PRESERVES_NAN", shaders.preserves_nan.float32)
  fact("PRESERVES_NAN_64", shaders.has_float64 and shaders.preserves_nan.float64)
  fact("KEEPS_DENORMALS", shaders.keeps_denormals.float32)
  return table.concat(lines, "\n")
end

function glsl.source(launch, target)
  local shaders, parts, is_listed = assert(target.shaders), {}, {}
  for i, family in ipairs(launch.families) do
    for _, need in ipairs(family[1].needs) do
      parts[#parts + 1], is_listed[need] = not is_listed[need] and need or nil, true
    end
    parts[#parts + 1] = family[1].is_whole and WHOLE:format(family[1].fields, family[1].code)
      or BODY:format(i, family[1].fields, i, i, family[1].code)
  end
  local fields, calls = dispatch(launch)
  return SHADER:format(
    facts(shaders, launch.families[1][1].threads),
    table.concat(parts, "\n"),
    launch.bytes <= shaders.pushed_bytes and "PUSHED" or "POINTED_TO",
    fields,
    calls
  )
end

return glsl
