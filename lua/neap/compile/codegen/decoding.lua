-- The instance of kernels/device/attention_step.cuh that a decoding step needs.
local dtype = require "neap.base.dtype"
local launch = require "neap.cuda.launch"
local printer = require "neap.compile.codegen.printer"
local rows = require "neap.compile.codegen.rows"

local WARP = 32
local KEYS, MASK, PAGES = 2, 5, 6 -- among the inputs, and then the attributes; see src/ops/attention.h
local SOFTCAP, HEADS, CODE = 3, 4, 5

local SOURCE = [[
#include "device/reduce.cuh"
#include "device/attention_step.cuh"

struct Hole {
%s};

using Block = StepBlock<Piece<%s, %s>, %d, %d, %s>;

extern "C" __global__ void __launch_bounds__(STEP_THREADS, Block::RESIDENT)
decode(const __grid_constant__ Step job, const __grid_constant__ Hole hole) { Block::run(job, hole); }
]]

local FUNCTION = [[
struct alignas(8) { %s } of_%s;

INLINE void %s(uint32_t batch, uint32_t head, float *to) const {
  const auto &a = of_%s;
%s}
]]

local SKELETON = [[
  constexpr int PACKS = $PACKS, GROUP = 32, GROUPS = STEP_WARPS, turn = 0;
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

---How many queries a block takes: those that share their keys, as far as its registers go.
---@param s Step
---@param width integer
---@return integer
local function heads_a_block(s, width)
  local sharers, mask = s.outputs[1].shape[2] / s.inputs[KEYS].shape[2], s.inputs[MASK]
  local heads = mask and mask.stride[2] ~= 0 and 1 or math.min(512 / width, 4)
  heads = tonumber(os.getenv "T_HEADS") or heads
  while sharers % heads ~= 0 do
    heads = heads - 1
  end
  return heads
end

---@param s Step
---@return string
local function form_of(s)
  local flags = { "0" }
  flags[#flags + 1] = s.decoding.is_early and "IS_EARLY" or nil
  flags[#flags + 1] = s.decoding.makers[2] and s.inputs[PAGES] and "MAY_HAVE_PAGES" or nil
  flags[#flags + 1] = (s.inputs[MASK] or s.attrs[SOFTCAP] > 0) and "MAY_CHANGE_SCORES" or nil
  return table.concat(flags, " | ")
end

---@param s Step
return function(s)
  local hole, out, functions = assert(s.decoding), s.outputs[1], {}
  local width = out.shape[4] <= 64 and 64 or out.shape[4] <= 128 and 128 or 256
  s.entries, s.handle_at = { "decode" }, CODE
  s.attrs[HEADS], s.attrs[CODE] = heads_a_block(s, width), 0
  for i, name in ipairs { "query", "key", "value" } do
    local section = hole.makers[i] and section_of(hole, hole.makers[i])
    local fields, code = section and section.fields or "", section and section.code or ""
    functions[i] = FUNCTION:format(fields, name, name, name, code)
    launch.append(s.attrs, section and section.arguments or {}, s.inputs)
  end
  s.source = SOURCE:format(
    table.concat(functions, "\n"),
    dtype.is_half[out.dtype] == true,
    out.dtype == "float16" and "FLOAT16" or "BFLOAT16",
    width,
    s.attrs[HEADS],
    form_of(s)
  )
  if os.getenv "T_THREADS" then
    s.source = ("#define TUNE_THREADS %s\n#define TUNE_AHEAD %s\n"):format(os.getenv "T_THREADS", os.getenv "T_AHEAD" or 4) .. s.source
  end
end
