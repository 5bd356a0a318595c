-- Random values, and what is chosen by them.
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local random = {}

local DIGITS = { float64 = 53, float32 = 24, float16 = 11, bfloat16 = 8 }
local MOST_TOKENS = 2 ^ 21

---Defines a draw's attributes as arguments, so that one shader serves every draw.
---@param s Step
---@param kind string of the two that follow its number
---@return fun(p: Printer): string
local function attributes(s, kind)
  return function(p)
    local text = "#define draw_number %s\n#define first %s\n#define second %s\n"
    return text:format(p:argument("int64", s.attrs[1]), p:argument(kind, s.attrs[2]), p:argument(kind, s.attrs[3] or 0))
  end
end

function random.draw(f, s, target)
  local out = s.outputs[1]
  local type = s.op == "randint" and "int64" or dtype.compute(out.dtype)
  shader(f, target, {
    file = "random",
    uses = s.op == "randn" and "op_log op_log1p op_sqrt op_cos op_sin" or nil,
    real = type,
    reads = { key = s.inputs[1] },
    writes = { drawn = out },
    sizes = { total = view.count(out) },
    constants = { [s.op] = 1, DIGITS = DIGITS[out.dtype], TURN = "real(6.283185307179586LF)" },
    prepare = attributes(s, type),
    blocks = math.ceil(view.count(out) / 512),
  })
end

function random.dropout(f, s, target)
  local x, key, chance = s.inputs[1], s.inputs[2], s.inputs[3]
  if not chance then -- it is lowered once its key starts a buffer
    local own = f:as("int64"):cast(key, key.dtype)
    f:primitive("dropout", "dropout", s.outputs[1], x, s.attrs)
    f.steps[#f.steps].inputs[2] = view.copy(own)
    return
  end
  shader(f, target, {
    reads = { given = x, key = key, chance = chance },
    writes = { kept = s.outputs[1] },
    prepare = function(p) return attributes(s, f.compute)(p) .. '#include "vulkan/random.glsl"' end,
    count = view.count(x),
    code = [[const uint64_t all = 1UL << 62, lost = share_of(all, chance_data);
      const bool keeps = lost < all && random_word(draw_open(key_data, draw_number), i) >= lost >> 30;
      set_kept(i, given(i) * (keeps ? op_div(real(all), real(all - lost)) : 0));]],
  })
end

function random.check_weights(f, s, target)
  shader(f, target, {
    reads = { usable = s.inputs[1] },
    sizes = { needed = s.attrs[1] },
    count = view.count(s.inputs[1]),
    code = "if (usable(i) == 0) raise(flag, BAD_WEIGHTS, i + 1, needed);",
  })
end

function random.draw_tokens(f, s, target)
  local logits, settings = s.inputs[1], s.inputs[2]
  local rows, vocab = logits.shape[1], logits.shape[2]
  if vocab > MOST_TOKENS then check.fail(s.op, "%s draws from at most 2^21 tokens", s.device) end
  local is_wide, spare = logits.dtype == "float64", math.max(24 - DIGITS[logits.dtype], 0)
  local likeliest = f:primitive("argmax", "reduce", f:new("int64", { rows, 1 }), logits, { 1, 0, 2 })
  local constants = { Rank = is_wide and "uint64_t" or "uint", SPARE = spare, BITS = is_wide and 64 or 32 - spare }
  constants.SAMPLES = tostring(settings and true or false)
  shader(f, target, {
    file = "tokens",
    reads = { logits = logits, likeliest = likeliest, settings = settings or likeliest },
    writes = { ids = s.outputs[1], outcomes = s.outputs[2] },
    sizes = { vocab = vocab },
    constants = constants,
    blocks = rows,
    threads = target.most_threads,
  })
end

return random
