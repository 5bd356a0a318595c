-- Attention of one query a head to a cache; see kernels/vulkan/decoding.glsl.
local check = require "neap.base.check"
local gemv = require "neap.compile.shaders.gemv"
local rows = require "neap.compile.codegen.rows"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local INPUTS = { "q", "k", "v", "lengths", "mask", "pages", "new_k", "new_v" }
local PAGE_KEYS, AHEAD, MOST_TURNS, UNPARTED = 32, 4, 128, 512

---@type ShaderTemplate
local function attention_step(f, s, target)
  local out, k, pages = s.outputs[1], s.inputs[2], s.inputs[6]
  local batch, heads, _, width = unpack(out.shape)
  if s.compute ~= "float32" or width % 8 > 0 or width > 256 or width ~= k.shape[4] then
    check.fail(s.op, "heads must have one width, a multiple of 8 up to 256, and not be float64")
  end
  ---@type table<string, any>
  local n = { heads = heads, sharers = heads / k.shape[2], width = width, lengths_1 = 0 }
  local job = { file = "decoding", reads = {}, writes = {}, sizes = n } ---@type table
  for i, name in ipairs(INPUTS) do -- each has its strides as `name_dimension`
    local v, is_head = s.inputs[i], i <= 3 or i >= 7
    local used = v and is_head and gemv.aligned(f, v, 16) or v
    if v and v.is_written and used ~= v then check.fail(s.op, "the cache must be aligned") end
    job[v and v.is_written and "writes" or "reads"][name] = used
    for d, stride in ipairs(used and view.broadcast(used, used.shape) or {}) do
      n[name .. "_" .. d] = d ~= (is_head and 4 or 3) and stride
    end
  end
  n.most_keys = pages and pages.shape[2] * PAGE_KEYS or k.shape[3]
  n.page_count = math.floor(k.shape[3] / PAGE_KEYS)
  n.window = math.min(s.attrs[2] > 0 and math.floor(s.attrs[2]) or math.huge, n.most_keys)
  local can_pair = n.sharers % 2 + (n.mask_2 or 0) == 0 and batch * heads >= 3 * target.processors
  local c = { X = out.dtype, HEADS = can_pair and 2 or 1, LANES = rows.group_of(width / 8, true) }
  local most_threads = math.min(can_pair and 256 or 512, target.most_threads)
  job.threads = math.min(math.max(32 * c.LANES, 2 * target.warp), most_threads)
  local units, turns = batch * heads / c.HEADS, n.window / (job.threads / c.LANES * AHEAD)
  local wanted = n.window > UNPARTED and math.floor(2 * target.processors / units) or 1
  n.parts = math.ceil(math.max(math.min(wanted, turns, 32), turns / MOST_TURNS, 1))
  job.blocks, job.constants, c.APPENDS = units * n.parts, c, tostring(s.op ~= "attention_step")
  job.numbers = { scale = s.attrs[1], softcap = s.attrs[3] > 0 and s.attrs[3] }
  job.uses = "add_across maximum_across flag" .. (job.numbers.softcap and " op_tanh" or "")
  job.writes.result = out
  if n.parts == 1 then return shader(f, target, job) end
  local means = f:new("float32", { batch * heads, width, n.parts })
  local logs = f:new("float32", { batch * heads, 1, n.parts }) -- of each part's sum of weights
  job.writes.result, job.writes.logs = means, logs
  shader(f, target, job)
  logs = f:operand(view.shaped(logs, means.shape, view.broadcast(logs, means.shape)))
  local shares = f:op("exp", logs - f:reduce("max", logs))
  local mean = f:reduce("sum", shares * means) / f:reduce("sum", shares)
  f:set(view.shaped(out, mean.shape), mean)
end

return { attention_step = attention_step }
