-- The printer's dialect for CUDA, over the library in kernels/device.

local TYPES = { float32 = "float", float64 = "double", int64 = "int64_t", int32 = "uint32_t" }
TYPES.read, TYPES.written = "const char *", "char *"
TYPES.tiled, TYPES.error_flag = "TensorMap", "ErrorFlag"

local cuda = {
  types = TYPES,
  largest_literal = 8,
  rolled = '_Pragma("unroll 1")',
  barrier = "__syncthreads();",
  is_clear = "*%s.raised == 0",
  row_at = "  auto row_at = [&](Index i) { return %s; };",
}

cuda.row_loop = [[
  struct Loads { $FIELDS };
  struct Batch { Loads at[AHEAD]; } next;
  auto fetch = [&](Index top) {
    UNROLL for (int k = 0; k < AHEAD; k++) {
      Loads &held = next.at[k];
      const Index row = row_at(min(top + k * GROUPS + group, past - 1));
      $FETCHES
    }
  };
  fetch(first);
  constexpr bool is_live = true;
  $HOISTED
  $START_FOLDS
  $READY
  int turn = 0;
  _Pragma("unroll 1") for (Index top = first; top < past; top += stride) {
    const Batch now = next;
    if (top + stride < past) fetch(top + stride);
    UNROLL for (int k = 0; k < AHEAD; k++, turn ^= 1) {
      if (k == 4 && top + k * GROUPS >= past) break;
      const bool is_live = top + k * GROUPS + group < past;
      const Index row = row_at(min(top + k * GROUPS + group, past - 1));
      const Loads &held = now.at[k];
      $BODY
    }
  }
]]

---@param kind string a dtype
---@return string
local function type_name(kind) return kind == "bool" and "boolean" or kind end

function cuda.apply(_, op, type, bits)
  return ("Ops<%s, %d>::op_%s"):format(TYPES[type], bits or 0, op)
end

local HAS_BFLOAT16_FORM = { add = true, sub = true, mul = true }

---@param v Value
---@return boolean
local function is_bfloat16(v)
  return v.dtype == "bfloat16"
    or v.kind == "constant" and math.abs(v.constant) < 256 and v.constant % 1 == 0
end

function cuda.cast(p, v)
  local wide = v[1]
  local is_short = v.dtype == "bfloat16"
    and wide.type == "float32"
    and wide.kind == "apply"
    and HAS_BFLOAT16_FORM[wide.op]
  if is_short and is_bfloat16(wide[1]) and is_bfloat16(wide[2]) and not p.is_stashed[wide] then
    return ("in_bfloat16<ROW_%s>(%s, %s)"):format(wide.op, p:text(wide[1]), p:text(wide[2]))
  end
  return ("cast<%s>(%s)"):format(type_name(v.dtype), p:text(wide))
end

function cuda.checked(limit) return limit < 2 ^ 31 and "checked<int>" or "checked<int64_t>" end

function cuda.stored(kind, lanes) return ("Stored<%s, %d>"):format(type_name(kind), lanes) end

function cuda.load(holder, _, _, pointer, place, guard)
  return ("%s%s.load(%s, %s);"):format(
    guard and ("if (%s) "):format(guard) or "",
    holder,
    pointer,
    place
  )
end

function cuda.lane(holder, _, lane) return ("%s[%s]"):format(holder, lane) end

function cuda.pack(p, v, kind)
  local raw = v.dtype == kind and p.raw[v] and p.raw[v]:match "^(.*)%[lane%]$"
  if raw then return ("const auto pack = %s;"):format(raw) end
  local text =
    "%s lanes[N]; EACH_LANE lanes[lane] = %s; const auto pack = Stored<%s, N>::of(lanes);"
  return text:format(TYPES[v.type], p:text(v), type_name(kind))
end

function cuda.store_one(kind, pointer, place, value, guard)
  return ("store_one<%s>(%s, %s, %s, %s);"):format(type_name(kind), pointer, place, value, guard)
end

function cuda.store_pack(p, _, pointer, place, count)
  local is_ragged = p.kernel.columns % p.lanes > 0
  return ("store_pack<%s>(%s, %s, pack, %s);"):format(is_ragged, pointer, place, count)
end

-- The skeleton defines GROUP, GROUPS and turn.
function cuda.finish_reductions(p, reductions)
  for _, v in ipairs(reductions) do
    local name = p:name(v)
    p:put("__shared__ %s %s_of_warp[2][(GROUP * GROUPS + 31) / 32];", TYPES[v.type], name)
    p:put("offer<GROUP>(%s, %s_of_warp[turn], Join_%s());", name, name, v.op)
  end
  p:put "if (GROUP > 32) __syncthreads();"
  for _, v in ipairs(reductions) do
    local name, identity = p:name(v), p:identity(v.op, v.type)
    p:put("collect<GROUP>(%s, %s_of_warp[turn], %s, Join_%s());", name, name, identity, v.op)
  end
end

local FOLD =
  "EACH_PACK write_folds<GROUP, GROUPS>(%s[p], (%s *)%s + %s, %s, group * GROUP + thread, Join_%s(), %s());"

function cuda.write_fold(_, f)
  return FOLD:format(f.name, TYPES[f.type], f.pointer, f.place, f.count, f.op, f.wait)
end

function cuda.enclose(p, code)
  local types = p.is_wide and "using Index = int64_t; using Signed = int64_t;"
    or "using Index = uint32_t; using Signed = int;"
  return ("  %s\n%s"):format(types, code)
end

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

---@param launch Assembly
---@return string fields of the kernel's parameter
---@return string code that gives each block to its section
local function dispatch(launch)
  if launch.ends == 0 then return "Arguments1 of1;", "  run1(all.of1, blockIdx.x);\n" end
  local fields, calls, count = {}, {}, 0
  for i, family in ipairs(launch.families) do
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

function cuda.source(launch)
  local first, bodies = launch.families[1][1], {}
  for i, family in ipairs(launch.families) do
    bodies[i] = BODY:format(i, family[1].fields, i, i, family[1].code)
  end
  local fields, calls = dispatch(launch)
  local start = first.header and "" or "  admit_next();\n  await_earlier();\n" -- a template has its own
  return KERNEL:format(
    first.header or "reduce",
    table.concat(bodies, "\n"),
    fields,
    first.attributes or "",
    first.threads,
    first.least_resident or 1,
    start .. calls
  )
end

return cuda --[[@as Dialect]]
