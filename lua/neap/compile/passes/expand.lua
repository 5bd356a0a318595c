-- Writes the library's fused ops as the formulas that a user would, in primitive steps.
local dtype = require "neap.base.dtype"
local formula = require "neap.compile.ir.formula"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---By kernel. Each gets its step's inputs as operands; the op's record in src/ops says what they are.
---@type table<string, fun(f: Expansion, s: Step, ...: Term)>
local FORMULAS = {}

---One value for each row of `x`, from a column of a contiguous table of them.
---@param f Expansion
---@param values View
---@param x View
---@param column integer? from 0; the table has two, if this is given
---@return Term
local function per_row(f, values, x, column)
  local shape = { unpack(x.shape) }
  shape[#shape] = column and 2 or 1
  local rows = view.of(values.buffer, shape, values.offset)
  return f:operand(column and view.narrow(rows, #shape, column, 1) or rows)
end

function FORMULAS.norm(f, s, x, weight, bias)
  local mean, variance = 0, nil ---@type number|Term, Term?
  if s.op == "layer_norm" then
    -- The second mean takes out the first one's rounding, which matters far from zero.
    local guess = f:reduce("mean", x)
    local near = x - guess
    local rest = f:reduce("mean", near)
    variance = f:op("relu", f:reduce("mean", near * near) - rest * rest)
    x, mean = near - rest, guess + rest
  end
  local scale = f:op("rsqrt", (variance or f:reduce("mean", x * x)) + s.attrs[1])
  f:set(per_row(f, s.outputs[2], x, 0), mean)
  f:set(per_row(f, s.outputs[2], x, 1), scale)
  local y = weight and x * scale * weight or x * scale
  f:set(s.outputs[1], bias and y + bias or y)
end

function FORMULAS.norm_backward(f, s, x, upstream, weight, stats)
  local centres, scale, sums = s.op == "layer_norm_backward", per_row(f, stats, x, 1), s.outputs[2]
  local unit = (centres and x - per_row(f, stats, x, 0) or x) * scale
  local g = weight and upstream * weight or upstream
  local rest = g - unit * f:reduce("mean", g * unit)
  f:set(s.outputs[1], (centres and rest - f:reduce("mean", g) or rest) * scale)
  for i = 1, sums.shape[1] do
    local sum = f:reduce("sum", i == 1 and upstream * unit or upstream, 1, #x.shape - 1)
    f:set(view.of(sums.buffer, sum.shape, sums.offset + (i - 1) * sums.shape[2]), sum)
  end
end

function FORMULAS.softmax(f, s, x)
  local top = f:reduce("max", x)
  local is_hidden = s.attrs[1] ~= 0 and f:op("eq", top, -math.huge)
  local shifted = x - (is_hidden and f:op("where", is_hidden, 0, top) or top)
  local powers = f:op("exp", shifted)
  local sum = f:reduce("sum", powers)
  if is_hidden then sum = sum + is_hidden end
  f:set(s.outputs[1], s.op == "softmax" and powers * (1 / sum) or shifted - f:op("log", sum))
end

function FORMULAS.softmax_backward(f, s, y, upstream)
  if s.op == "softmax_backward" then
    if s.attrs[1] == 0 then -- a row of -inf gave NaN, which must not spread if it is unused
      y = f:op("where", f:op("logical_and", f:op("isnan", y), f:op("eq", upstream, 0)), 0, y)
    end
    f:set(s.outputs[1], y * (upstream - f:reduce("sum", upstream * y)))
  else
    local total = f:reduce("sum", upstream)
    f:set(s.outputs[1], upstream - f:op("where", f:op("eq", total, 0), 0, f:op("exp", y) * total))
  end
end

local NOTHING = -1 / math.huge -- adding -0 changes no number
local EACH_LOSS, MEAN_LOSS = 0, 1 -- see src/ops/variants.h

---@param f Expansion
---@param s Step
---@param logits View
---@param targets View
---@return Term is_counted for each row
---@return Term is_target for each logit
local function classes(f, s, logits, targets)
  local whole, ids, ignore = f:as "int64", per_row(f, targets, logits), s.attrs[1]
  local is_counted = f:new("bool", ids.shape)
  if ignore % 1 == 0 then
    whole:into(is_counted, "ne", ids, ignore)
  else
    whole:set(is_counted, 1)
  end
  local last = #logits.shape
  return f:operand(is_counted),
    f:one_hot(whole:op("where", is_counted, ids, 1), last, logits.shape[last])
end

function FORMULAS.cross_entropy(f, s, x, targets)
  local reduction, smoothing, out, stats = s.attrs[2], s.attrs[3], s.outputs[1], s.outputs[2]
  local last_row = stats.offset + view.count(stats) - 2
  local factor = 1 ---@type number|Term
  if reduction == MEAN_LOSS then
    factor = 1 / f:op("maximum", f:total((classes(f, s, x, targets))), 1)
  end
  f:set(view.of(stats.buffer, {}, last_row), factor)
  f:set(view.of(stats.buffer, {}, last_row + 1), 0)
  local is_counted, is_target = classes(f, s, x, targets)
  local top = f:reduce("max", x)
  local gap = top - f:reduce("sum", f:op("where", is_target, x, NOTHING))
  if smoothing > 0 then gap = (1 - smoothing) * gap + smoothing * (top - f:reduce("mean", x)) end
  local rest = f:op("log", f:reduce("sum", f:op("exp", x - top)))
  f:set(per_row(f, stats, x, 0), top)
  f:set(per_row(f, stats, x, 1), rest)
  local losses = f:op("where", is_counted, gap + rest, 0)
  if reduction == EACH_LOSS then
    f:set(per_row(f, out, x), losses)
  else
    f:set(out, f:total(losses) * factor)
  end
end

function FORMULAS.cross_entropy_backward(f, s, x, targets, stats, upstream)
  local smoothing, is_counted, is_target = s.attrs[3], classes(f, s, x, targets)
  local factor = view.of(stats.buffer, {}, stats.offset + view.count(stats) - 2)
  local g = (s.attrs[2] == EACH_LOSS and per_row(f, upstream, x) or upstream) * factor
  if s.attrs[2] == EACH_LOSS then is_counted = f:op("logical_and", is_counted, g) end
  local share = f:op("exp", x - per_row(f, stats, x, 0) - per_row(f, stats, x, 1))
  if smoothing > 0 then share = share - smoothing / x.shape[#x.shape] end
  share = f:op("where", is_target, share - (1 - smoothing), share)
  f:into(s.outputs[1], "where", is_counted, share * g, 0)
end

local LARGEST = { float8_e4m3 = 448, float8_e5m2 = 57344 }

function FORMULAS.float8_round(f, s, x) -- as `float8_unit` in src/ops/float8.h
  local largest = f:reduce("max", f:op("abs", x))
  local exact = f:op("maximum", largest * (1 / LARGEST[s.outputs[1].dtype]), 2 ^ -100)
  -- This adds a whole last place to any float32 but a power of two.
  local place = (exact + exact * 2 ^ -24) - exact
  local unit = f:into(s.outputs[2], "where", f:op("eq", place, 0), exact, place * 2 ^ 24)
  f:set(s.outputs[1], x * (1 / unit))
end

function FORMULAS.rope(f, s, x, angles)
  local half = x.shape[#x.shape] / 2
  local function part(v, i, is_interleaved)
    local last = #v.shape
    local cut = view.narrow(v, last, is_interleaved and i or i * half, half)
    if is_interleaved then
      cut.stride = { unpack(v.stride) }
      cut.stride[last] = 2 * v.stride[last]
    end
    return f:operand(cut)
  end
  local is_interleaved, is_inverse = s.attrs[1] ~= 0, s.attrs[2] ~= 0
  local a, b = part(x, 0, is_interleaved), part(x, 1, is_interleaved)
  local cos, sin = part(angles, 0), part(angles, 1)
  f:into(part(s.outputs[1], 0, is_interleaved), is_inverse and "add" or "sub", a * cos, b * sin)
  f:into(part(s.outputs[1], 1, is_interleaved), is_inverse and "sub" or "add", b * cos, a * sin)
end

---The same formula in the device's widest float, or in float64 if `kind` is that.
---@param f Expansion
---@param kind string
---@return Expansion
local function widened(f, kind)
  return f:as(kind == "float64" and kind or dtype.widest(f.origin.device))
end

---1 - beta ^ count. In float32, that would lose most of its digits.
---@param f Expansion
---@param beta number
---@param count Term
---@return Term
local function correction(f, beta, count)
  if f.compute == "float64" then return 1 - beta ^ count end
  return f:op("neg", f:op("expm1", f:op("mul", count, math.log(beta))))
end

---@param f Expansion
---@param s Step
---@param lr Term
---@param inputs Term[] those of one parameter; see src/ops/variants.h
local function adam(f, s, lr, inputs)
  local weight, grad, mean, square, count, master = unpack(inputs, 1, 6)
  local beta1, beta2, eps, decay, decoupled = unpack(s.attrs)
  local wide = widened(f, f.compute)
  local is_sound = f:primitive("is_sound", "is_sound", f:new("bool", {}), grad, {})
  local counter = wide.compute == "float64" and wide or f:as "int64"
  count, lr = counter:into(count, "add", count, is_sound), wide:operand(lr)
  local rate = f:cast(lr / correction(wide, beta1, count), f.compute)
  local root = f:cast(wide:op("rsqrt", correction(wide, beta2, count)), f.compute)
  local old = weight
  if dtype.is_half[weight.dtype] then -- one that no longer rounds from its master replaces it
    old = f:op("where", f:op("eq", f:cast(master, weight.dtype), weight), master, weight)
  end
  local new = old
  if decay ~= 0 and decoupled ~= 0 then new = old * f:cast(1 - lr * decay, f.compute) end
  if decay ~= 0 and decoupled == 0 then grad = grad + decay * old end
  local new_mean = beta1 * mean + (1 - beta1) * grad
  local new_square = beta2 * square + (1 - beta2) * grad * grad
  new =
    f:op("where", is_sound, new - rate * new_mean / (f:op("sqrt", new_square) * root + eps), old)
  f:into(mean, "where", is_sound, new_mean, mean)
  f:into(square, "where", is_sound, new_square, square)
  if dtype.is_half[weight.dtype] then f:set(master, new) end
  f:set(weight, new)
end

function FORMULAS.adam(f, s, lr, ...)
  local inputs = { ... }
  for first = 1, #inputs, 6 do
    adam(f, s, lr, { unpack(inputs, first, first + 5) })
  end
end

function FORMULAS.squares(f, s, x)
  local shape, out = { unpack(x.shape) }, s.outputs[1]
  for i = 3, #s.attrs do
    shape[s.attrs[i]] = 1
  end
  f = widened(f, x.dtype)
  local dims = { 1, 0, unpack(s.attrs, 3) }
  local sum = f:primitive("sum", "reduce", f:new(f.compute, shape), f:op("mul", x, x), dims)
  f:into(view.of(out.buffer, shape, out.offset), s.op == "norm" and "sqrt" or "copy", sum)
end

function FORMULAS.sum_squares(f, s, ...)
  local wide = widened(f, f.compute)
  local sums = f:new(wide.compute, { select("#", ...) })
  for i, x in ipairs { ... } do
    wide:set(view.of(sums.buffer, {}, i - 1), wide:total(wide:op("mul", x, x)))
  end
  wide:set(s.outputs[1], wide:total(sums))
end

function FORMULAS.clip(f, s, norm, ...)
  local wide = widened(f, f.compute)
  local ratio = s.attrs[1] / (wide:operand(norm) + 1e-6)
  local factor = wide:into(f:new(f.compute, {}), "minimum", ratio, 1)
  for _, x in ipairs { ... } do
    f:into(x, "mul", x, factor)
  end
end

---The ids of a gather or its gradient, if there is just one for each line.
---@param s Step
---@param picked View
---@return View?
local function lone_ids(s, picked)
  local ids = view.copy(s.inputs[1] --[[@as View]])
  if picked.shape[s.attrs[1]] ~= 1 or not dtype.is_float(picked.dtype) then return end
  ids.shape, ids.stride = picked.shape, view.broadcast(ids, picked.shape)
  return ids
end

---A gather from rows that a kernel has at hand is a sum over them.
---@param f Expansion
---@param s Step
---@param is_at_hand table<Buffer, boolean>
---@return boolean was_expanded
local function expand_selection(f, s, is_at_hand)
  local x, out, dim = s.inputs[2], s.outputs[1], s.attrs[1]
  if s.op ~= "gather" and s.op ~= "gather_backward" then return false end
  local ids = lone_ids(s, s.op == "gather" and out or x)
  f = f:as(dtype.compute(x.dtype))
  if ids and s.op == "gather_backward" then
    f:into(out, "where", f:one_hot(ids, dim, out.shape[dim]), x, 0)
  elseif ids and x.stride[dim] == 1 and dim == #x.shape and is_at_hand[x.buffer] then
    f:set(out, f:reduce("sum", f:op("where", f:one_hot(ids, dim, x.shape[dim]), x, NOTHING)))
  else
    return false
  end
  return true
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  local expanded, is_at_hand = {}, {}
  for _, s in ipairs(steps) do
    if FORMULAS[s.kernel] or s.kernel == "elementwise" or s.kernel == "reduce" then
      step.each_view(s, function(v) is_at_hand[v.buffer] = true end)
    end
  end
  for _, s in ipairs(steps) do
    local f, target = formula(expanded, s), target_of(s)
    if target and FORMULAS[s.kernel] and target.takes_formulas then
      local operands = {}
      for i, v in ipairs(s.inputs) do
        operands[i] = v and f:operand(v)
      end
      FORMULAS[s.kernel](f, s, unpack(operands))
    elseif not (target and expand_selection(f, s, is_at_hand)) then
      expanded[#expanded + 1] = s
    end
  end
  return expanded
end
