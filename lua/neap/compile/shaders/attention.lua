-- Attention's templates, over kernels/vulkan/attention.glsl; see src/ops/attention.h.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local fused = require "neap.ops.fused_attention"
local printer = require "neap.compile.codegen.printer"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local templates = {} ---@type table<string, ShaderTemplate>

local TEAM, TEAM_BYTES = 32, 4608 -- its threads, and its shared memory with matrices

-- For how many dimensions an operand `x` has strides `x_1` and so on.
local STRIDED = { q = 3, k = 3, v = 3, g = 3, y = 3, z = 3, mask = 4, squares = 3, documents = 2 }

-- Query i sees the keys from i + LOW to i + HIGH. The mask and the documents give scores addends.
local MASKING = [[
const int HIDES_ALL = 0, CHANGES_SOME = 1, CHANGES_NONE = 2;
#define LOW (int(low) - int(T))
#define HIGH (int(high) - int(T))
#define STORED mask(batch * mask_1 + head * mask_2 + query * mask_3 + key * mask_4)
#define DOCUMENT(j) documents(batch * documents_1 + (j) * documents_2)
#define DRAW draw_open(generator_data, %s)
float addend(Index batch, Index head, Index query, Index key) {
  %s
  return %s ? float(%s) : -INFINITY;
}
]]

---@param f Expansion
---@param s Step
---@param target Target
---@param own Shader gets MASKING and its operands' strides
local function add_masked(f, s, target, own)
  local queries, keys, window, sizes = s.attrs[1], s.attrs[2], s.attrs[fused.WINDOW], own.sizes
  local reach = window > 0 and window - 1 or math.huge
  sizes.T, sizes.S, sizes.low = queries, keys, math.max(keys - reach, 0)
  sizes.high = keys + (s.attrs[fused.CAUSAL] ~= 0 and 0 or math.min(reach, queries))
  for name, dims in pairs(STRIDED) do
    local v = (own.reads[name] or own.writes[name]) --[[@as View]]
    for d = 1, v and dims or 0 do
      sizes[name .. "_" .. d] = view.broadcast(v, v.shape)[d]
    end
  end
  function own.prepare(p)
    local _, statements, x = p, "", own.reads.mask and "STORED" or "0"
    if s.hole then
      _, statements, x = printer.of_hole(s.hole, p)
    end
    if s.attrs[fused.MASKING] == fused.HIDING_MASK then x = x .. " != 0 ? 0 : -INFINITY" end
    local shows = own.reads.documents and "DOCUMENT(query + S - T) == DOCUMENT(key)" or "true"
    local draw = own.reads.generator and p:argument("int64", s.attrs[fused.SETTINGS])
    return MASKING:format(draw or 0, statements, shows, x)
  end
  shader(f, target, own)
end

local FIND_SQUARE = [[
const uint across = (uint(S) + 63) / 64, down = (uint(T) + 63) / 64, head = block / across / down;
  const int i = int(block / across % down) * 64, j = int(block % across) * 64;
  uvec2 seen = uvec2(0); // whether any score shows, and whether any changes
  for (uint at = threadIdx.x; at < 64 * 64 && j - i - 63 <= HIGH && j - i + 63 >= LOW; at += WARP) {
    const float x = addend(head / H, head % H, min(i + at / 64, T - 1), min(j + at % 64, S - 1));
    seen |= uvec2(x != -INFINITY, x != 0);
  }
  seen = subgroupOr(seen);
  if (subgroupElect()) set_squares(block, seen.x == 0 ? HIDES_ALL : CHANGES_NONE - seen.y);]]

function templates.attention_squares(f, s, target)
  local squares, reads = s.outputs[1], { mask = s.inputs[1], documents = s.inputs[2] }
  local own = { code = FIND_SQUARE, reads = reads, writes = { squares = squares } }
  own.sizes, own.blocks = { H = squares.shape[2] }, view.count(squares)
  own.threads = target.shaders.warp
  add_masked(f, s, target, own)
end

---@param q View
---@param shaders ShaderLimits
---@param is_software boolean lavapipe takes minutes to compile a pass with matrices
---@return table constants that say how a pass reads and multiplies
local function tiling(q, shaders, is_software)
  local kind, size, width = q.dtype, dtype.size[q.dtype], q.shape[4]
  local c = { SIZE = size, WIDTH = width, STAGED = 64, TEAMS = shaders.warp < TEAM and 1 or 4 }
  c.Four, c.load_bits, c.store_bits = "Bytes" .. 4 * size, "load" .. 4 * size, "store" .. 4 * size
  c["GET(x, i)"] = ("%s_of(LANE%d(x, i))"):format(kind, size)
  c["PUT(x, i, value)"] = ("PUT%d(x, i, %s_bits(value))"):format(size, kind)
  local m, n, k = unpack(shaders.warp <= TEAM and shaders.matrices[kind] or {})
  if is_software or not m or 16 % m + 16 % n + 16 % k + m % 8 + n % 8 + k % 8 > 0 then return c end
  while 4 * c.STAGED * (width + 8) + c.TEAMS * TEAM_BYTES > shaders.shared_bytes do
    c.STAGED, c.TEAMS = math.max(c.STAGED / 2, 16), c.STAGED > 16 and c.TEAMS or c.TEAMS / 2
  end
  c.M, c.N, c.K, c.Half, c.Pair = m, n, k, kind .. "_t", kind:gsub("loat16", "16vec2")
  return c
end

---@param f Expansion
---@param s Step
---@param target Target
---@param pass "FORWARD"|"BY_QUERY"|"BY_KEY"
---@param writes table<string, View|false> y and z get the sums for SCORES and VALUES, if it has them
---@param alongs View? in backward
local function add_pass(f, s, target, pass, writes, alongs)
  local q, k, v, generator, mask, documents, squares, _, lse, upstream = unpack(s.inputs)
  local width, sharers, own = q.shape[4], q.shape[2] / k.shape[2], writes.y.shape
  local window, cap, p = s.attrs[fused.WINDOW], s.attrs[fused.SOFTCAP], s.attrs[fused.DROPOUT]
  local met = math.min(s.attrs[pass == "BY_KEY" and 1 or 2], window > 0 and 2 * window or math.huge)
  local is_software = capabilities(s.device).is_software -- lavapipe ends loops after 65535 turns
  if q.dtype == "float64" or width % 16 > 0 or width > 256 or v.shape[4] ~= width then
    check.fail(s.op, "the kernel needs one head size of 16, 32, ... or 256, and no float64")
  elseif is_software and (met / 16 + 8) * q.shape[2] / own[2] * (width / 4 + 24) > 65535 then
    check.fail(s.op, "the sequence is too long for %s, a software device; use the CPU", s.device)
  end
  local constants = tiling(q, target.shaders, is_software)
  constants.PASS, constants.TERMS = pass, s.attrs[fused.MASKING] >= fused.ADDED_MASK and 2 or 1
  local reads = { q = q, k = k, v = v, g = alongs and upstream or q, lse = alongs and lse }
  reads.mask, reads.documents, reads.squares = mask, documents, squares
  reads.generator, reads.alongs = p > 0 and generator, alongs
  local scale, gain = s.attrs[fused.SCALE], p < 1 and 1 / (1 - p) or 0
  add_masked(f, s, target, {
    file = "attention",
    uses = cap > 0 and "op_log op_tanh" or "op_log",
    constants = constants,
    reads = reads,
    writes = writes,
    sizes = { H = q.shape[2], sharers = sharers, threshold = math.floor(p * 65536 + 0.5) },
    numbers = { scale = scale, softcap = cap > 0 and cap, gain = gain },
    blocks = own[1] * own[2] * math.ceil(own[3] / 16 / constants.TEAMS),
    threads = TEAM * constants.TEAMS,
  })
end

function templates.attention(f, s, target)
  add_pass(f, s, target, "FORWARD", { y = s.outputs[1], z = s.outputs[1], lse = s.outputs[2] })
end

function templates.attention_backward(f, s, target)
  local dq, dk, dv, dmask = unpack(s.outputs)
  local alongs = f:reduce("sum", f:op("mul", s.inputs[8], s.inputs[10]))
  if dmask then f:set(dmask, 0) end
  add_pass(f, s, target, "BY_QUERY", { y = dq, z = dq, dmask = dmask }, alongs)
  add_pass(f, s, target, "BY_KEY", { y = dk, z = dv }, alongs)
end

return templates
