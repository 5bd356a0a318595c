-- The instance of kernels/device/attention_step.cuh that a decoding step needs.
local dtype = require "neap.base.dtype"
local launch = require "neap.cuda.launch"
local printer = require "neap.compile.codegen.printer"
local rows = require "neap.compile.codegen.rows"

local WARP = 32
local KEYS, MASK, PAGES = 2, 5, 6 -- among the inputs, and then the attributes; see src/ops/attention.h
local SOFTCAP, HEADS, WARPS, CODE = 3, 4, 5, 6

local SOURCE = [[
#include "device/reduce.cuh"
#include "device/attention_step.cuh"

constexpr int WARPS = %d;

struct Hole {
%s};

extern "C" __global__ void __launch_bounds__(WARPS * WARP, %d)
decode(const __grid_constant__ Step job, const __grid_constant__ Hole hole) {
  StepBlock<%s, WARPS, %s>::run(job, hole);
}
]]

local FUNCTION = [[
struct alignas(8) { %s } of_%s;

INLINE void %s(uint32_t batch, uint32_t head, float *to) const {
  const auto &a = of_%s;
%s}
]]

local SKELETON = [[
  constexpr int PACKS = $PACKS, GROUP = 32, GROUPS = WARPS, turn = 0;
  constexpr bool is_live = true;
  const Index thread = threadIdx.x % GROUP, row = (Index)batch * $HEADS + head;
  $PACKS_OF_THREAD
  $EARLY
  await_earlier();
  $BODY
]]

---A warp's code for one head.
---@param hole DecodingHole
---@param maker HeadMaker
---@return Section
local function section_of(hole, maker)
  local k, lanes = maker.body, 1
  while lanes * WARP < k.columns and k.columns % (2 * lanes) == 0 and lanes < 4 do
    lanes = lanes * 2
  end
  local p, stores = printer.new(hole --[[@as Hole]], k, lanes), k.stores
  local holes = { PACKS = math.ceil(k.columns / lanes / WARP), HEADS = p:size(maker.heads) }
  holes.PACKS_OF_THREAD = rows.packs(k, lanes, WARP, holes.PACKS, "thread")
  for _, is_early in ipairs { true, false } do
    for _, v in ipairs(p.values) do
      if v.kind == "load" and not v[1] and hole.is_fixed[v.buffer] == is_early then p:load(v) end
    end
    holes.EARLY = holes.EARLY or p:take()
  end
  k.stores = {} -- as they go to shared memory
  rows.print(p, "is_live")
  p:print(function() return true end)
  k.stores = stores
  for i, store in ipairs(stores) do
    local format = "EACH if (lane < valid[p]) to[%d + packs[p] * N + lane] = cast<%s>(%s);"
    p:put(format, maker.shifts[i], store.dtype, p:text(store.value))
  end
  holes.BODY = p:take()
  return p:finish(SKELETON, holes, {})
end

---How many queries a block takes: those that share their keys, as far as its memory goes.
---@param s Step
---@param width integer
---@param is_matrix boolean
---@return integer
local function heads_a_block(s, width, is_matrix)
  local sharers, mask = s.outputs[1].shape[2] / s.inputs[KEYS].shape[2], s.inputs[MASK]
  local heads = mask and mask.stride[2] ~= 0 and 1 or math.min(512 / width, is_matrix and 8 or 4)
  while sharers % heads ~= 0 do
    heads = heads - 1
  end
  return heads
end

---@param s Step
---@param width integer
---@return string
local function form_of(s, width)
  local flags = { "0" }
  flags[#flags + 1] = s.decoding.is_early and "IS_EARLY" or nil
  flags[#flags + 1] = s.decoding.makers[2] and s.inputs[PAGES] and "MAY_HAVE_PAGES" or nil
  flags[#flags + 1] = (s.inputs[MASK] or s.attrs[SOFTCAP] > 0) and "MAY_CHANGE_SCORES" or nil
  flags[#flags + 1] = s.outputs[1].shape[4] == width and "IS_FULL_WIDTH" or nil
  return table.concat(flags, " | ")
end

---@param s Step
---@param target Target
return function(s, target)
  local hole, out, functions = assert(s.decoding), s.outputs[1], {}
  local width = out.shape[4] <= 64 and 64 or out.shape[4] <= 128 and 128 or 256
  local is_half, half =
    dtype.is_half[out.dtype] == true, out.dtype == "float16" and "FLOAT16" or "BFLOAT16"
  local is_matrix = is_half and width <= 128 and target.capability >= 80
  local heads = heads_a_block(s, width, is_matrix)
  local warps = is_matrix and math.max(heads + 2, 4) or 8
  s.entries, s.handle_at = { "decode" }, CODE
  s.attrs[HEADS], s.attrs[WARPS], s.attrs[CODE] = heads, warps, 0
  for i, name in ipairs { "query", "key", "value" } do
    local section = hole.makers[i] and section_of(hole, hole.makers[i])
    local fields, code = section and section.fields or "", section and section.code or ""
    functions[i] = FUNCTION:format(fields, name, name, name, code)
    launch.append(s.attrs, section and section.arguments or {}, s.inputs)
  end
  local warp = is_matrix and ("MatrixWarp<%s, %d, %d>"):format(half, width, heads)
    or ("PlainWarp<%s, %s, %d, %d>"):format(is_half, half, width, heads)
  local resident = math.max(math.floor((is_matrix and 12 or heads <= 2 and 16 or 8) / warps), 1)
  s.source = SOURCE:format(warps, table.concat(functions, "\n"), resident, warp, form_of(s, width))
end
