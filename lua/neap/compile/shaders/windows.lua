-- Convolutions and pools; src/ops/window.h has their shapes.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local gemm = require "neap.compile.shaders.gemm"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local LARGE, BAND = 2 ^ 18, 128 -- elements that earn a source of their own, and stops in one sum
local TRIPLES = { "WINDOW", "STRIDE", "PADDING", "DILATION", "PERIOD", "OWN", "OTHER" }

---What defines kernels/vulkan/window.glsl for a step, whose threads have pixels of `own`.
---@param s Step
---@param own View
---@param other View
---@return fun(p: Printer): string
local function window(s, own, other)
  local from_place, values = s.op == "fold" or s.op:find "backward$" or s.op:find "input$", {}
  for d = 1, 3 do
    local at = s.attrs
    local period = from_place and at[12 + d] == 1 and at[6 + d] or 1
    values[d] = { at[3 + d], at[6 + d], at[9 + d], at[12 + d], period }
    values[d][6], values[d][7] = own.shape[1 + d], other.shape[1 + d]
  end
  return function(p)
    for i, name in ipairs(TRIPLES) do
      local function text(n) return view.count(own) > LARGE and n or p:argument("int32", n) end
      local z, y, x = text(values[1][i]), text(values[2][i]), text(values[3][i])
      p:put("#define %s ivec3(%s, %s, %s)", name, x, y, z)
    end
    p:put('#define FROM_PLACE %s\n#include "vulkan/window.glsl"\n', tostring(from_place ~= nil))
    return p:take()
  end
end

---@param s Step
---@return integer
local function taps_of(s) return s.attrs[4] * s.attrs[5] * s.attrs[6] end

-- A thread has N channels of a pixel.
local EACH_PIXEL = [[const Index width = channels / N, pixel = i / width;
#define channel (i %% width + lane * width)
#define here (pixel * channels + channel)
#define there (other * channels + channel)
  real kept[N] = {};
  %s;
  EACH_LANE set_result(here, %s);]]

---@param code string fills `kept`
---@param value string? to write, if not that
---@param is_banded boolean? the result has a pixel for each tap in each band of stops
---@return fun(f: Expansion, s: Step, target: Target, out: View?)
local function each_pixel(code, value, is_banded)
  return function(f, s, target, out)
    local x, second, at = s.inputs[1], s.inputs[2], s.attrs
    local turns = (at[4] + 1) * (at[5] + 1) * (at[6] + 1)
    if turns > 65535 and not is_banded and capabilities(s.device).is_software then
      check.fail(s.op, "a window of %d taps is too large for a software device", taps_of(s))
    end
    out = out or s.outputs[1]
    local channels = out.shape[#out.shape]
    local lanes = view.count(x) > LARGE and channels % 4 == 0 and 4 or 1
    shader(f, target, {
      code = EACH_PIXEL:format(code, value or "kept[lane]"),
      reads = { first = x, second = second },
      writes = { result = out, winners = s.outputs[2] },
      sizes = { channels = channels, taps = taps_of(s), stops = view.count(x) / math.max(channels, 1) },
      constants = { N = lanes, BAND = BAND },
      count = view.count(out) / lanes,
      prepare = is_banded and window(s, x, second) or window(s, out, x),
    })
  end
end

local windows = {}

windows.fold = each_pixel "EACH_TAP(kept[lane] += first((other * taps + tap) * channels + channel))"
windows.avg_pool = each_pixel("EACH_TAP(kept[lane] += first(there))", "kept[lane] / taps")
windows.avg_pool_backward = windows.avg_pool
windows.max_pool_backward = each_pixel "EACH_TAP(if (second(there) == tap) kept[lane] += first(there))"
windows.max_pool = each_pixel [[Signed won[N] = {};
  EACH_TAP({
    const real seen = real(first(there));
    const bool wins = !isnan(float(kept[lane])) && (isnan(float(seen)) || seen > kept[lane]);
    if (wins || won[lane] == 0) (kept[lane] = seen, won[lane] = tap + 1);
  })
  EACH_LANE set_winners(here, won[lane] - 1)]]
windows.unfold = each_pixel [[EACH_LANE {
    Index at = pixel, column = channel;
    if (unfold(at, column, channels / taps)) kept[lane] = real(first(at * (channels / taps) + column));
  }]]
local depthwise = each_pixel "EACH_TAP(kept[lane] += first(there) * second(tap * channels + channel))"
local depthwise_weight = each_pixel([[const Index top = pixel / taps * BAND;
  for (Index stop = top; stop < min(top + BAND, stops); stop++) {
    const Signed other = follow(stop, point_of(pixel % taps, WINDOW));
    if (other >= 0) EACH_LANE kept[lane] += first(stop * channels + channel) * second(there);
  }]], nil, true)

---A product for each group, of which one operand is unfolded as it is loaded.
---@type Template
function windows.convolution(f, s, target)
  local x, y, out, groups, taps = s.inputs[1], s.inputs[2], s.outputs[1], s.attrs[16], taps_of(s)
  local is_weight = s.op == "convolve_weight"
  local own, other = is_weight and x or out, is_weight and y or x
  local made, seen, pixels = own.shape[5] / groups, other.shape[5] / groups, view.count(own) / own.shape[5]
  if made * seen == 1 and not is_weight then return depthwise(f, s, target) end
  if made * seen == 1 then
    local bands = f:new(f.compute, { math.ceil(pixels / BAND), taps, groups })
    depthwise_weight(f, s, target, bands)
    f:set(view.of(out.buffer, { 1, taps, groups }, out.offset), f:reduce("sum", bands, 1, 1))
    return
  end
  local p = { prepare = window(s, own, other), depth = is_weight and pixels or taps * seen }
  if is_weight then
    p[1], p[2] = { x, made, 1, x.shape[5], is_deep = false }, { y, seen, 1, y.shape[5], is_deep = false }
    p.out = view.of(out.buffer, { groups, made, taps * seen }, out.offset)
    p.unfold = "(side == 0 || unfold(at, line, batch2))"
    return gemm.product(f, target, p)
  elseif s.op == "convolve_input" then
    y = view.of(y.buffer, { groups, made, taps, seen }, y.offset)
    y.stride = view.in_order(y.shape, { 1, 4, 3, 2 })
    y = f:cast(y, y.dtype)
  end
  p[1], p[2] = { x, seen, x.shape[5], 1, is_deep = true }, { y, made * p.depth, p.depth, 1 }
  p.out = view.of(out.buffer, { groups, pixels, made }, out.offset)
  p.out.stride, p.unfold = { made, out.shape[5], 1 }, "(side == 1 || unfold(line, at, batch1))"
  gemm.product(f, target, p)
end

return windows
