-- Convolutions and pools; src/ops/window.h has their shapes.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local gemm = require "neap.compile.shaders.gemm"
local index = require "neap.compile.ir.index"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local LARGE, BAND = 2 ^ 18, 128 -- elements that earn a source of their own, and stops in one sum

---Defines kernels/vulkan/window.glsl for a step whose taps lead from `own` to `other`.
---@param p Printer
---@param s Step
---@param own View
---@param other View
---@return string
local function window(p, s, own, other)
  local function text(n) return view.count(own) > LARGE and n or p:argument("int32", n) end
  local function define(name, z, y, x)
    p:put("#define %s ivec3(%s, %s, %s)", name, text(x), text(y), text(z))
  end
  for i, name in ipairs { "WINDOW", "STRIDE", "PADDING", "DILATION" } do
    define(name, unpack(s.attrs, 3 * i + 1))
  end
  define("OWN", unpack(own.shape, 2))
  define("OTHER", unpack(other.shape, 2))
  local from_place = s.op == "fold" or s.op == "convolve_input" or s.op:sub(-8) == "backward"
  p:put('#define FROM_PLACE %s\n#include "vulkan/window.glsl"\n', from_place)
  return p:take()
end

-- A tensor whose N lanes move together. The driver makes one load of those that the lanes repeat.
local IN_PACKS = [[Bytes$B $X_pack = {};
#define $X(i) $K_of(LANE$S(load$B($X_pack_at(i)), lane))
#define $X_pack_at(i) $X_all_data + uint64_t((i) - lane) * $S
#define set_$X(i, value) { PUT$S($X_pack, lane, $K_bits(value)); \
  if (lane == N - 1) store$B($X_pack_at(i), $X_pack); }]]

---A template in which each thread makes N channels of a pixel.
---@param code string fills `kept`
---@return fun(f: Expansion, s: Step, target: Target, bands: View?)
local function each_pixel(code)
  code = "real kept[N] = {};\n  " .. code .. ";\n  EACH_LANE set_result(here, kept[lane]);"
  return function(f, s, target, bands)
    local x, out, z, y, w = s.inputs[1], bands or s.outputs[1], unpack(s.attrs, 4, 6)
    if (z + 1) * (y + 1) * (w + 1) > 65535 and capabilities(s.device).is_software then
      check.fail(s.op, "a window of %d taps is too large for a software device", z * y * w)
    end
    local channels = out.shape[#out.shape]
    local lanes = view.count(x) > LARGE and index.gcd(math.min(channels, x.shape[5]), 8) or 1
    local function prepare(p)
      for i, name in ipairs { "first", "second", "result", "winners" } do
        local kind = (({ x, s.inputs[2], out, s.outputs[2] })[i] or x).dtype
        local holes = { X = name, K = kind, S = dtype.size[kind], B = lanes * dtype.size[kind] }
        p:put("%s", IN_PACKS:gsub("%$(%u)", holes))
      end
      return window(p, s, bands and x or out, bands and s.inputs[2] or x)
    end
    shader(f, target, {
      code = "const Index pixel = i / (channels / N), lead = i * N % channels;\n  " .. code,
      reads = { first_all = x, second_all = s.inputs[2] },
      writes = { result_all = out, winners_all = s.outputs[2] },
      sizes = { channels = channels, taps = z * y * w, elements = view.count(x) },
      constants = { N = lanes, BAND = BAND },
      count = view.count(out) / lanes,
      prepare = prepare,
    })
  end
end

local windows = {
  fold = each_pixel "EACH_TAP(kept[lane] += first((other * taps + tap) * channels + lead + lane))",
  avg_pool = each_pixel "EACH_TAP(kept[lane] += first(there)) EACH_LANE kept[lane] /= real(taps)",
  max_pool_backward = each_pixel "EACH_TAP(if (second(there) == tap) kept[lane] += first(there))",
}
windows.avg_pool_backward = windows.avg_pool
windows.max_pool = each_pixel [[Signed won[N] = {};
  EACH_TAP({
    const real seen = real(first(there));
    const bool wins = !isnan(float(kept[lane])) && (isnan(float(seen)) || seen > kept[lane]);
    if (wins || won[lane] == 0) (kept[lane] = seen, won[lane] = tap + 1);
  })
  EACH_LANE set_winners(here, won[lane] - 1)]]
windows.unfold = each_pixel [[Index at = pixel, column = lead, seen = channels / taps;
  if (unfold(at, column, seen)) EACH_LANE kept[lane] = real(first(at * seen + column + lane))]]
local weigh =
  each_pixel "EACH_TAP(kept[lane] += first(there) * second(tap * channels + lead + lane))"
local correlate = each_pixel [[const Index top = pixel / taps * BAND;
  for (Index stop = top; stop < min(top + BAND, elements / channels); stop++) {
    const Signed other = follow(stop, point_of(pixel % taps, WINDOW));
    if (other >= 0) EACH_LANE kept[lane] += first(stop * channels + lead + lane) * second(there);
  }]]

---Unless it is depthwise, each group has a product, of which one operand is unfolded as it loads.
---@type ShaderTemplate
function windows.convolution(f, s, target)
  local x, y, out, groups = s.inputs[1], s.inputs[2], s.outputs[1], s.attrs[16]
  local taps, is_weight = s.attrs[4] * s.attrs[5] * s.attrs[6], s.op == "convolve_weight"
  local own, other = is_weight and x or out, is_weight and y or x
  local made, seen = own.shape[5] / groups, other.shape[5] / groups
  local pixels = view.count(own) / own.shape[5]
  local p = { prepare = function(printer) return window(printer, s, own, other) end }
  if made * seen == 1 then
    if not is_weight then return weigh(f, s, target) end
    local bands = f:new(f.compute, { math.ceil(pixels / BAND), taps, groups })
    correlate(f, s, target, bands)
    f:set(view.of(out.buffer, { 1, taps, groups }, out.offset), f:reduce("sum", bands, 1, 1))
    return
  elseif is_weight then
    p[1], p[2], p.depth = { x, made, 1, x.shape[5] }, { y, seen, 1, y.shape[5] }, pixels
    p.out = view.of(out.buffer, { groups, made, taps * seen }, out.offset)
    p.constants = { IS_PADDING = "side == 1 && !unfold(at, line, batch2)" }
    return gemm.product(f, target, p)
  elseif s.op == "convolve_input" then
    y = view.of(y.buffer, { groups, made, taps, seen }, y.offset)
    y.stride = view.in_order(y.shape, { 1, 4, 3, 2 })
    y = f:cast(y, y.dtype)
  end
  p[1], p[2] = { x, seen, x.shape[5], 1 }, { y, made * taps * seen, taps * seen, 1 }
  p.out, p.depth = view.of(out.buffer, { groups, pixels, made }, out.offset), taps * seen
  p.out.stride = { made, out.shape[5], 1 }
  p.constants = { IS_PADDING = "side == 0 && !unfold(line, at, batch1)" }
  gemm.product(f, target, p)
end

return windows
