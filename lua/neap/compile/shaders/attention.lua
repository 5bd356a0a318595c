-- Attention's templates, over kernels/vulkan/attention.glsl; see src/ops/attention.h.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local fused = require "neap.ops.fused_attention"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local printer = require "neap.compile.codegen.printer"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local templates = {} ---@type table<string, Template>

local SQUARE, TEAM, TEAM_BYTES = 64, 32, 4608 -- a team's shared memory, with matrices
local SOFTWARE_TURNS = 65535 -- of all loops, after which lavapipe leaves them

-- For how many dimensions an operand `x` has strides `x_1` and so on.
local STRIDED = { q = 3, k = 3, v = 3, upstream = 3, dx = 3, y = 3, dv = 3 }
STRIDED.mask, STRIDED.squares, STRIDED.documents = 4, 3, 2

local MASKING = [[
const int HIDES_ALL = 0, CHANGES_SOME = 1, CHANGES_NONE = 2;
#define draw_number %s
#define LOW (int(low) - int(T))
#define HIGH (int(high) - int(T))
#define STORED mask(batch * mask_1 + head * mask_2 + query * mask_3 + key * mask_4)
#define DOCUMENT(j) documents(batch * documents_1 + (j) * documents_2)
float addend(Index batch, Index head, Index query, Index key) {
  %s
  const float x = %s;
  return %s ? x : -INFINITY;
}
]]

---Prints a hole among the definitions of a shader, whose arguments it shares.
---@param hole Hole
---@param p Printer
---@param target Target
---@return string statements
---@return string value
local function hole_text(hole, p, target)
  local axes, k = {}, kernel.new(1, 1)
  for name, size in pairs(hole.sizes) do
    axes[name] = index.axis(name, size, index.ROW) -- so that no value has lanes
  end
  k:include(hole.body, axes)
  local own = printer.new(hole, k, 1, target)
  p.is_wide = p.is_wide or own.is_wide
  own.arguments, own.needs, own.is_wide = p.arguments, p.needs, p.is_wide
  own:print(function() return true end)
  return own:take(), own:text(k.stores[1].value)
end

---Adds a shader, with its operands' strides, the band of `causal` and `window`, and `addend`: what
---the mask and the documents add to a score.
---@param f Expansion
---@param s Step
---@param target Target
---@param own Shader
local function add_masked(f, s, target, own)
  local queries, keys, window, sizes = s.attrs[1], s.attrs[2], s.attrs[fused.WINDOW], own.sizes
  window = window > 0 and window or math.huge
  sizes.T, sizes.S, sizes.low = queries, keys, math.max(keys - window + 1, 0)
  sizes.high = keys + (s.attrs[fused.CAUSAL] ~= 0 and 0 or math.min(window - 1, queries))
  for name, dims in pairs(STRIDED) do
    local v = own.reads[name] or own.writes[name]
    for d = 1, v and dims or 0 do
      sizes[name .. "_" .. d] = view.broadcast(v, v.shape)[d]
    end
  end
  function own.prepare(p)
    local statements, x = "", own.reads.mask and "STORED"
    if s.hole then
      statements, x = hole_text(s.hole, p, target)
    end
    if s.attrs[fused.MASKING] == fused.HIDING_MASK then x = x .. " != 0 ? 0 : -INFINITY" end
    local shows = own.reads.documents and "DOCUMENT(query + S - T) == DOCUMENT(key)" or "true"
    local draw = own.reads.generator and p:argument("int64", s.attrs[fused.SETTINGS])
    return MASKING:format(draw or 0, statements, x or 0, shows)
  end
  shader(f, target, own)
end

local FIND_SQUARES = [[
const uint b = block / uint(per_batch), h = block / uint(per_head) % uint(per_batch / per_head);
  const int query = int(block % per_head / across) * 64, key = int(block % across) * 64;
  float shows = 0, changes = 0;
  if (key - query - 63 <= HIGH && key - query + 63 >= LOW) {
    ROLLED for (uint at = threadIdx.x; at < 64 * 64; at += THREADS) {
      const float x = addend(b, h, min(query + at / 64, T - 1), min(key + at % 64, S - 1));
      shows += float(x != -INFINITY), changes += float(x != 0);
    }
  }
  shows = add_across(shows, THREADS), changes = add_across(changes, THREADS);
  const int state = shows == 0 ? HIDES_ALL : changes > 0 ? CHANGES_SOME : CHANGES_NONE;
  if (threadIdx.x == 0) set_squares(block, state);]]

function templates.attention_squares(f, s, target)
  local squares = s.outputs[1]
  add_masked(f, s, target, {
    code = FIND_SQUARES,
    real = "float32",
    reads = { mask = s.inputs[1], documents = s.inputs[2] },
    writes = { squares = squares },
    sizes = {
      across = squares.shape[4],
      per_head = squares.shape[3] * squares.shape[4],
      per_batch = view.count(squares) / squares.shape[1],
    },
    blocks = view.count(squares),
    threads = math.max(target.warp, 128),
  })
end

---How a pass multiplies, and how many teams a block has.
---@param q View
---@param shaders ShaderLimits
---@return table constants
---@return integer teams
local function tiling(q, shaders)
  local size, width, teams = dtype.size[q.dtype], q.shape[4], shaders.warp < TEAM and 1 or 4
  local constants = { SIZE = size, WIDTH = width, STAGED = SQUARE, Pair = "vec2" }
  constants.Four, constants.load_bits = "Bytes" .. 4 * size, "load" .. 4 * size
  constants.store_bits = "store" .. 4 * size
  constants["ELEMENT(x, i)"] = ("%s_of(LANE%d(x, i))"):format(q.dtype, size)
  constants["PUT_ELEMENT(x, i, value)"] = ("PUT%d(x, i, %s_bits(value))"):format(size, q.dtype)
  local m, n, k = unpack(shaders.matrices[q.dtype] or {})
  if not m or shaders.warp > TEAM or 16 % m + 16 % n + 16 % k + (m + n + k) % 8 > 0 then
    return constants, teams
  end
  while 4 * constants.STAGED * (width + 8) + teams * TEAM_BYTES > shaders.shared_bytes do
    teams = constants.STAGED > 16 and teams or teams / 2
    constants.STAGED = math.max(constants.STAGED / 2, 16)
  end
  constants.MATRIX_M, constants.MATRIX_N, constants.MATRIX_K = m, n, k
  constants.Half, constants.Pair = q.dtype .. "_t", q.dtype == "float16" and "f16vec2" or "bf16vec2"
  return constants, teams
end

---@param f Expansion
---@param s Step
---@param target Target
---@param writes table<string, View|false> which say what pass it is
---@param alongs View? in backward
local function add_pass(f, s, target, writes, alongs)
  local q, k, v, generator, mask, documents, squares = unpack(s.inputs, 1, 7)
  local width, sharers, by_key = q.shape[4], q.shape[2] / k.shape[2], writes.dv ~= nil
  if q.dtype == "float64" or width % 16 > 0 or width > 256 or v.shape[4] ~= width then
    check.fail(s.op, "the kernel needs one head size of 16, 32, ... or 256, and no float64")
  end
  local own, other, window = by_key and k or q, by_key and q or k, s.attrs[fused.WINDOW]
  local met = math.min(other.shape[3], window > 0 and 2 * (window + SQUARE) or math.huge)
  local turns = math.ceil(met / 16) * (by_key and sharers or 1) * (width / 4 + 24)
  if capabilities(s.device).is_software and turns > SOFTWARE_TURNS then
    check.fail(s.op, "the sequence is too long for %s, a software device; use the CPU", s.device)
  end
  local p, scale, cap = s.attrs[fused.DROPOUT], s.attrs[fused.SCALE], s.attrs[fused.SOFTCAP]
  local constants, teams = tiling(q, target.shaders)
  constants.IS_FORWARD, constants.BY_KEY = tostring(not alongs), tostring(by_key)
  constants.TERMS = s.attrs[fused.MASKING] >= fused.ADDED_MASK and 2 or 1
  constants.threshold = p == 0 and 0
  local reads = { q = q, k = k, v = v, mask = mask, documents = documents, squares = squares }
  reads.generator, reads.alongs = p > 0 and generator, alongs
  reads.lse, reads.upstream = alongs and s.inputs[9], alongs and s.inputs[10]
  add_masked(f, s, target, {
    file = "attention",
    uses = cap > 0 and "op_log op_tanh" or "op_log",
    constants = constants,
    reads = reads,
    writes = writes,
    sizes = {
      heads = q.shape[2],
      sharers = sharers,
      threshold = p > 0 and math.floor(p * 65536 + 0.5),
    },
    numbers = {
      scale = scale,
      softcap = cap > 0 and cap,
      gain = p < 1 and 1 / (1 - p) or 0,
    },
    blocks = own.shape[1] * own.shape[2] * math.ceil(own.shape[3] / 16 / teams),
    threads = TEAM * teams,
  })
end

function templates.attention(f, s, target)
  add_pass(f, s, target, { y = s.outputs[1], lse = s.outputs[2] })
end

function templates.attention_backward(f, s, target)
  local dq, dk, dv, dmask = unpack(s.outputs)
  local alongs = f:reduce("sum", f:op("mul", s.inputs[8], s.inputs[10]))
  if dmask then f:set(dmask, 0) end
  add_pass(f, s, target, { dx = dq, dmask = dmask }, alongs)
  add_pass(f, s, target, { dx = dk, dv = dv }, alongs)
end

return templates
