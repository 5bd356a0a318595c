-- Attention of one query a head to a cache; see kernels/vulkan/decoding.glsl.
local check = require "neap.base.check"
local gemv = require "neap.compile.shaders.gemv"
local rows = require "neap.compile.codegen.rows"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local function knob(name, default) return tonumber(os.getenv(name)) or default end
local INPUTS = { "q", "k", "v", "lengths", "mask", "pages", "new_k", "new_v" }
local PAGE_KEYS, AHEAD, MOST_TURNS, UNPARTED = 32, knob("A_AHEAD", 4), 128, knob("A_UNPARTED", 1024)

---@param f Expansion
---@param s Step
---@return Shader with its inputs, and their strides as `name_dimension`
local function with_inputs(f, s)
  local job = { file = "decoding", reads = {}, writes = {}, sizes = {} }
  for i, name in ipairs(INPUTS) do
    local v, is_head = s.inputs[i], i <= 3 or i >= 7
    local used = v and is_head and gemv.aligned(f, v, 16) or v
    if v and v.is_written and used ~= v then check.fail(s.op, "the cache must be aligned") end
    job[v and v.is_written and "writes" or "reads"][name] = used
    for d, stride in ipairs(used and view.broadcast(used, used.shape) or {}) do
      job.sizes[name .. "_" .. d] = d ~= (is_head and 4 or 3) and stride
    end
  end
  return job
end

---@type Template
local function attention_step(f, s, target)
  local out, k, mask, pages = s.outputs[1], s.inputs[2], s.inputs[5], s.inputs[6]
  local batch, heads, _, width = unpack(out.shape)
  if s.compute ~= "float32" or width % 8 > 0 or width > 256 or width ~= k.shape[4] then
    check.fail(s.op, "heads must have one width, a multiple of 8 up to 256, and not be float64")
  end
  local job, most = with_inputs(f, s), pages and pages.shape[2] * PAGE_KEYS or k.shape[3]
  local sizes, lanes, together = job.sizes, rows.group_of(width / 8, true), 1
  sizes.heads, sizes.sharers, sizes.width, sizes.most_keys = heads, heads / k.shape[2], width, most
  sizes.window = s.attrs[2] > 0 and math.min(math.floor(s.attrs[2]), most) or most
  sizes.lengths_1, sizes.page_count = sizes.lengths_1 or 0, math.floor(k.shape[3] / PAGE_KEYS)
  for n = 2, mask and sizes.mask_2 > 0 and 1 or knob("A_HEADS", 4) do
    if sizes.sharers % n == 0 and batch * heads / n >= target.processors * 0.9 then together = n end
  end
  job.threads =
    math.min(together > 1 and 256 or knob("A_THREADS", 512), target.most_threads, 64 * lanes)
  job.threads = math.max(job.threads, 2 * target.warp, 8 * lanes)
  local units, turns = batch * heads / together, sizes.window / (job.threads / lanes * AHEAD)
  local wanted = sizes.window > UNPARTED and math.floor(2 * target.processors / units) or 1
  local parts = math.ceil(math.max(math.min(wanted, turns, 32), turns / MOST_TURNS, 1))
  sizes.parts, job.blocks, job.uses = parts, units * parts, "add_across maximum_across flag"
  job.numbers = { scale = s.attrs[1], softcap = s.attrs[3] > 0 and s.attrs[3] }
  job.uses = job.uses .. (job.numbers.softcap and " op_tanh" or "")
  job.constants = { X = out.dtype, HEADS = together, LANES = lanes, AHEAD = AHEAD }
  job.constants.APPENDS = tostring(s.op == "attention_append")
  local shape = { batch * heads, width, parts }
  job.writes.result = parts == 1 and out or f:new("float32", shape)
  job.writes.logs = parts > 1 and view.shaped(f:new("float32", { shape[1], parts }), shape, { parts, 0, 1 })
  shader(f, target, job)
  if parts == 1 then return end
  local shares = f:op("exp", f:operand(job.writes.logs) - f:reduce("max", job.writes.logs))
  local mean = f:reduce("sum", shares * job.writes.result) / f:reduce("sum", shares)
  f:set(view.shaped(out, mean.shape), mean)
end

return { attention_step = attention_step }
