-- Random values, and what is chosen by them.
local dtype = require "neap.base.dtype"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local random = {}

local DIGITS = { float64 = 53, float32 = 24, float16 = 11, bfloat16 = 8 }

function random.draw(f, s, target)
  local out, total = s.outputs[1], view.count(s.outputs[1])
  shader(f, target, {
    file = "random",
    uses = s.op == "randn" and "op_log op_log1p op_sqrt op_cos op_sin" or nil,
    real = s.op == "randint" and "int64" or dtype.compute(out.dtype),
    reads = { key = s.inputs[1] },
    writes = { drawn = out },
    sizes = { total = total, number = s.attrs[1] },
    numbers = { first = s.attrs[2], second = s.attrs[3] },
    constants = { [s.op] = 1, DIGITS = DIGITS[out.dtype] },
    count = math.ceil(total / 2),
  })
end

function random.dropout(f, s, target)
  local chance = s.inputs[3] or f:as("float64"):set(f:new("float64", {}), s.attrs[2])
  shader(f, target, {
    file = "random",
    reads = { given = s.inputs[1], key = s.inputs[2], chance = chance },
    writes = { kept = s.outputs[1] },
    sizes = { number = s.attrs[1] },
    count = view.count(s.outputs[1]),
    code = [[const uint64_t all = 1UL << 62, lost = share_of(all, chance_data);
      const bool keeps = random_word(draw_open(key_data, number), i) >= lost >> 30;
      set_kept(i, given(i) * (keeps ? op_div(real(all), real(all - lost)) : 0));]],
  })
end

function random.check_weights(f, s, target)
  local form = { reads = { usable = s.inputs[1] }, sizes = { needed = s.attrs[1] } }
  form.code = "if (usable(i) == 0) raise(flag, BAD_WEIGHTS, i + 1, needed);"
  form.count = view.count(s.inputs[1])
  shader(f, target, form)
end

function random.draw_tokens(f, s, target)
  local logits, settings, whole = s.inputs[1], s.inputs[2], f:as "int64"
  local order = f:new("int64", settings and logits.shape or s.outputs[1].shape)
  local n = { vocab = logits.shape[2], ranked = order.shape[2], samples = settings and 1 or 0 }
  if settings then whole:primitive("argsort", "argsort", order, logits, { 2, 1, n.vocab }) end
  if not settings then f:primitive("argmax", "reduce", order, logits, { 1, 0, 2 }) end
  local reads = { logits = logits, order = order, settings = settings or order, sums = order }
  local form = { file = "tokens", reads = reads, sizes = n, count = view.count(order) }
  for phase = settings and 1 or 3, 3 do
    local weights = f:new("int64", order.shape)
    n.phase, form.writes = phase, { weights = weights, ids = s.outputs[1], outcomes = s.outputs[2] }
    shader(f, target, form)
    reads.sums = f:new("int64", order.shape)
    if phase < 3 then whole:primitive("cumsum", "scan", reads.sums, weights, { 2, 0 }) end
  end
end

return random
