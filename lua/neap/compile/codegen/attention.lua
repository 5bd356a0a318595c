-- The instance of attention's template that a step needs; see kernels/device/scores.cuh.
local dtype = require "neap.base.dtype"
local fused = require "neap.ops.fused_attention"
local launch = require "neap.cuda.launch"
local printer = require "neap.compile.codegen.printer"

local MASK = [[
struct Mask {
  static constexpr Use HIDES = %s, ADDS = %s;
  %s

  INLINE float addend(uint32_t batch, uint32_t head, uint32_t query, uint32_t key) const {
  const Mask &a = *this;
%s  }

  INLINE bool shows(int b, int h, int query, int key) const { return addend(b, h, query, key) != 0; }
};
]]

local PARAMETERS = "(const __grid_constant__ Attention job, const __grid_constant__ Mask mask)"

local PASS = [[
extern "C" __global__ void __launch_bounds__($PASS<F, Mask>::THREADS, $PASS<F, Mask>::RESIDENT)
run_$PASS]] .. PARAMETERS .. " { $PASS<F, Mask>::run(job, mask); }\n"

local SQUARES = 'extern "C" __global__ void classify'
  .. PARAMETERS
  .. " { find_squares(job, mask); }\n"

local PASSES = { attention = { "Forward" }, attention_backward = { "ForQueries", "ForKeys" } }

---@param is_used boolean
---@return string
local function use(is_used) return is_used and "ALWAYS" or "NEVER" end

---@param s Step
---@return string source
---@return LaunchArgument[]
local function mask_of(s)
  if not s.hole then return "using Mask = NoMask;\n", {} end
  local p, body, value = printer.of_hole(s.hole)
  local section = p:finish("  $BODY\n  return $VALUE;\n", { BODY = body, VALUE = value }, {})
  local hides = s.attrs[fused.MASKING] == fused.HIDING_MASK
  return MASK:format(use(hides), use(not hides), section.fields, section.code), section.arguments
end

---The form of the kernels, unless the built ones are as good or there are none.
---@param s Step
---@param target Target
---@return string?
local function form_of(s, target)
  local q, attrs = s.inputs[1], s.attrs
  local width, caps = q.shape[4], attrs[fused.SOFTCAP] > 0
  local skips = s.inputs[7] ~= false or attrs[fused.WINDOW] > 0
  if not dtype.is_half[q.dtype] or target.capability < 80 or width > 256 then return end
  if not (skips or caps or width > 128) then return end
  return ("using F = Form<%s, %d, %s, %s, %s>;\n"):format(
    q.dtype:upper(),
    width <= 64 and 64 or width <= 128 and 128 or 256,
    use(attrs[fused.DROPOUT] > 0),
    use(caps),
    skips
  )
end

---Gives a step its source, if it gains by one.
---@param s Step
---@param target Target
return function(s, target)
  local passes = PASSES[s.kernel]
  local form = passes and form_of(s, target) or not passes and s.hole and ""
  if not form or s.attrs[fused.MASKING] ~= fused.NO_MASK and not s.hole then return end
  local mask, arguments = mask_of(s)
  s.source = ('#include "device/%s.cuh"\n\n%s%s\n'):format(
    passes and s.kernel or "scores",
    form,
    mask
  )
  s.entries, s.handle_at = { not passes and "classify" or nil }, fused.SETTINGS + 1
  for i, pass in ipairs(passes or {}) do
    s.source, s.entries[i] = s.source .. PASS:gsub("%$PASS", pass), "run_" .. pass
  end
  s.source, s.attrs[s.handle_at] = s.source .. (passes and "" or SQUARES), 0
  launch.append(s.attrs, arguments, s.inputs)
end
