-- The lines of a random program that networks are made of, both as the library has them and as users
-- write them out. Each step of a written one is a variable, which later lines may read or overwrite.
local moves = require "spec.support.program.moves"

local is_float, is_sharp, partner, twin = moves.is_float, moves.is_sharp, moves.partner, moves.twin
local network = {}

local KEEP = "{ keepdim = true }"

local function has_rows(x) return is_float(x) and x.ndim > 1 and x:numel() > 0 end

local function leading(x) return { unpack(x.shape, 1, x.ndim - 1) } end

-- A power of two that keeps a sum of `count` terms of either sign near the size of one.
local function shrink(count) return 2 ^ -math.ceil(math.log(count, 4) + 0.5) end

local function mostly_last(draft, x) return draft:chance(0.75) and x.ndim or draft:whole(1, x.ndim) end

-- Adds a line if the step before it made a variable. Every "@" stands for that variable.
local function after(draft, v, format, ...)
  if not v then return end
  v.is_used = true
  return draft:make_rough(format:gsub("@", v.name), ...)
end

-- Half types are often widened for a written layer.
local function widen(draft, v, x)
  return x.dtype ~= "float64"
      and x.dtype ~= "float32"
      and draft:chance(0.7)
      and draft:make("%s:to('float32')", v)
    or v
end

local function narrow(draft, v, x)
  return v and v.tensor.dtype ~= x.dtype and after(draft, v, "@:to('%s')", x.dtype) or v
end

local ACTIVATIONS = {
  "@:gelu()",
  "@:gelu { approximate = 'tanh' }",
  "@:silu()",
  "@:softplus()",
  "@:mul(0.25):relu():square()",
  "(@ / 15):tanh() * 15",
  "@ * (1.702 * @):sigmoid()",
  "@ / (@:square() + 1)",
  "(@:square() + 1):log()",
  "(@:square() + 1):sqrt()",
  "(@:square() + 1):pow(-1.5)",
  "(-@:square()):exp()",
  "@:erf()",
  "@:cos()",
}

function network.activation(draft, v, x)
  if not is_float(x) then return end
  if draft:chance(0.2) then return after(draft, v, "@:swiglu(%s)", twin(draft, x, x.shape)) end
  if is_sharp(v) and draft:chance(0.2) then return draft:make("%s:clamp(-1, 0.5)", v) end
  return after(draft, v, draft:one_of(ACTIVATIONS))
end

local function chunks(draft, v, dim)
  local a = draft:view("(%s:chunk(2, %s))", v, dim)
  return a, a and draft:view("({ %s:chunk(2, %s) })[2]", v, dim)
end

-- Cuts a tensor in two, and gates one half by the other or joins them again.
function network.halves(draft, v, x)
  if not has_rows(x) then return end
  local dim = mostly_last(draft, x)
  if x:size(dim) % 2 == 1 then return end
  local a, b = chunks(draft, v, dim)
  if not b then return end
  if draft:chance(0.5) then
    return after(draft, a, "@:%s() * %s", draft:one_of { "silu", "gelu" }, b)
  end
  draft:make("neap.%s({ -%s, %s }, %s)", draft:one_of { "cat", "cat", "stack" }, b, a, dim)
end

function network.permute(draft, v, x)
  if x.ndim < 2 or x:numel() == 0 then return end
  if x.ndim == 3 and draft:chance(0.5) then
    return draft:view("%s:permute(%s)", v, draft:one_of { { 2, 3, 1 }, { 3, 1, 2 } })
  end
  local heads = draft:one_of { 2, 3, 4 }
  if x:size(-1) % heads ~= 0 then return end
  draft:view(
    draft:one_of { "%s:unflatten(-1, { %s, -1 })", "%s:unflatten(-1, { %s, -1 }):transpose(-2, -3)" },
    v,
    heads
  )
end

function network.rearrange(draft, v, x)
  if x.ndim < 2 or x:numel() == 0 then return end
  local formats = {
    "%s:flip(%s)",
    "%s:roll(1, %s)",
    "%s:pad(%s, 1, 2)",
    "%s:repeat_interleave(2, %s)",
    "%s:tril { diagonal = %s }",
  }
  draft:make(draft:one_of(formats), v, draft:whole(1, x.ndim))
end

-- Over the last, the first or a middle dimension, the leading ones, or all.
local function any_dims(draft, x)
  local dims, count = {}, 1
  local one = draft:whole(1, x.ndim)
  local span = draft:one_of {
    { x.ndim, x.ndim },
    { 1, 1 },
    { one, one },
    { 1, math.max(x.ndim - 1, 1) },
    { 1, x.ndim },
  }
  for d = span[1], span[2] do
    dims[#dims + 1], count = d, count * x:size(d)
  end
  return dims, count
end

function network.reduction(draft, v, x)
  if x.ndim == 0 or x:numel() == 0 then return end
  local dims, count = any_dims(draft, x)
  local options = ("{ keepdim = %s }"):format(draft:chance(0.5))
  if x.dtype == "bool" then
    return draft:make("%s:%s(%s, %s)", v, draft:one_of { "any", "all", "sum" }, dims, options)
  elseif is_sharp(v) and draft:chance(0.1) then
    return draft:make("%s:%s(%s):remainder(7)", v, draft:one_of { "argmax", "argmin" }, dims[1])
  elseif is_sharp(v) and draft:chance(0.25) then
    return draft:make("%s:%s(%s, %s)", v, draft:one_of { "max", "min" }, dims, options)
  elseif not is_float(x) then
    return draft:make("%s:sum(%s, %s):remainder(7)", v, dims, options)
  end
  local formats = { "@:mean(%s, %s)", "@:square():mean(%s, %s)", "@:logsumexp(%s, %s)" }
  table.insert(formats, ("@:mul(%s):sum(%%s, %%s)"):format(shrink(count)))
  table.insert(formats, ("@:sum(%%s, %%s):mul(%s)"):format(shrink(count)))
  if count > 1 then table.insert(formats, "@:var(%s, %s)") end
  after(draft, v, draft:one_of(formats), dims, options)
end

-- A reduction that is spread back over its source.
function network.centre(draft, v, x)
  if not has_rows(x) then return end
  local mean = after(draft, v, "@:mean(%s, %s)", any_dims(draft, x), KEEP)
  after(draft, mean, draft:one_of { "%s - @", "%s * @:cos()" }, v)
end

function network.norm(draft, v, x)
  if not has_rows(x) then return end
  local weight = draft:chance(0.8) and twin(draft, x, { x:size(-1) }) or "nil"
  if draft:chance(0.5) then return after(draft, v, "@:rms_norm(%s, { eps = 0.5 })", weight) end
  local bias = draft:chance(0.6) and twin(draft, x, { x:size(-1) }) or "nil"
  return after(draft, v, "@:layer_norm(%s, %s, { eps = 0.5 })", weight, bias)
end

function network.written_norm(draft, v, x)
  if not has_rows(x) then return end
  local dim, y = mostly_last(draft, x), widen(draft, v, x)
  if draft:chance(0.5) then y = after(draft, y, "@ - @:mean(%s, %s)", dim, KEEP) end
  local power = after(draft, y, "@:square():mean(%s, %s) + 0.5", dim, KEEP)
  y = narrow(draft, after(draft, power, draft:one_of { "%s * @:rsqrt()", "%s / @:sqrt()" }, y), x)
  for _, format in ipairs { "@ * %s", "@ + %s" } do
    if y and draft:chance(0.6) then y = after(draft, y, format, twin(draft, x, { x:size(-1) })) end
  end
end

function network.softmax(draft, v, x)
  if not has_rows(x) then return end
  after(draft, v, "@:%s(%s)", draft:one_of { "softmax", "log_softmax" }, mostly_last(draft, x))
end

-- Which of two near values is the larger must not steer a gradient.
local function shifted(draft, v, x, dim)
  local top = is_sharp(v) and draft:chance(0.5) and "@" or "@:detach()"
  return after(draft, widen(draft, v, x), "@ - " .. top .. ":max(%s, %s)", dim, KEEP)
end

function network.written_softmax(draft, v, x)
  if not has_rows(x) then return end
  local dim = mostly_last(draft, x)
  local powers = after(draft, shifted(draft, v, x, dim), "@:exp()")
  narrow(draft, after(draft, powers, "@ / @:sum(%s, %s)", dim, KEEP), x)
end

function network.dropout(draft, v, x)
  if is_float(x) then return after(draft, v, "@:dropout(0.25)") end
end

function network.rope(draft, v, x)
  if not has_rows(x) or x:size(-1) % 2 == 1 then return end
  after(draft, v, draft:one_of { "@:rope()", "@:rope { interleaved = true, offset = 3 }" })
end

function network.written_rope(draft, v, x)
  if not has_rows(x) or x:size(-1) % 2 == 1 then return end
  local a, b = chunks(draft, v, -1)
  local angles = draft:input({ x:size(-2), x:size(-1) / 2 }, x.dtype)
  local cos, sin = after(draft, angles, "@:cos()"), after(draft, angles, "@:sin()")
  if not (b and cos and sin) then return end
  after(draft, a, "neap.cat({ @ * %s - %s * %s, %s * %s + @ * %s }, -1)", cos, b, sin, b, cos, sin)
end

local function output_width(draft, x)
  return draft:width(math.max(x:size(-1), x:numel() / x:size(-1)))
end

-- Also says whether the result is exact, as the product of two untouched inputs is.
local function project(draft, v, x)
  local width, scale = output_width(draft, x), shrink(x:size(-1))
  local weight = twin(draft, x, { width, x:size(-1) })
  local bias = draft:chance(0.6) and twin(draft, x, { width }) or "nil"
  local format = draft:chance(0.7) and "@:mul(%s), %s, %s)" or "@, %s * %s, %s)"
  local is_cast = x.dtype == "float32" and draft:chance(0.3)
  local call = is_cast and "neap.autocast('bfloat16', neap.linear, " or "neap.linear("
  local is_exact = not is_cast
  for _, operand in ipairs { v, weight, bias ~= "nil" and bias or nil } do
    is_exact = is_exact and operand.memory.is_input and is_sharp(operand)
  end
  return after(draft, v, call .. format, scale, weight, bias), is_exact
end

-- Follows a product with the work that an epilogue could take.
local function finish(draft, y, is_exact)
  if is_exact and draft:chance(0.4) then y = after(draft, y, "@:relu()") end
  for _ = 1, draft:whole(0, 2) do
    if not y then return end
    local name =
      draft:one_of { "activation", "activation", "activation", "halves", "dropout", "norm" }
    if draft:chance(0.3) then
      y = after(draft, y, draft:one_of { "@ + %s", "@ * %s" }, partner(draft, y.tensor))
    else
      y = network[name](draft, y, y.tensor)
    end
  end
  return y
end

function network.linear(draft, v, x)
  if not has_rows(x) then return end
  local y = finish(draft, project(draft, v, x))
  if y and draft:chance(0.3) then finish(draft, project(draft, y, y.tensor)) end
end

-- Products that are batched, or have a transposed operand.
function network.product(draft, v, x)
  if not has_rows(x) then return end
  local rows, inner, most = x:size(-2), x:size(-1), draft.profile.most
  if draft:chance(0.3) and x:numel() / rows * inner <= most then
    local format = "@:transpose(-1, -2):matmul(%s:mul(%s))"
    return finish(draft, after(draft, v, format, twin(draft, x, x.shape), shrink(rows) / 4))
  end
  local shape = draft:chance(0.5) and x.shape or { rows, inner }
  shape[#shape - 1], shape[#shape] = inner, draft:width(x:numel() / math.min(rows, inner))
  finish(draft, after(draft, v, "@:mul(%s):matmul(%s)", shrink(inner), twin(draft, x, shape)))
end

function network.attention(draft, v, x)
  if not has_rows(x) or x.ndim > 3 then return end
  local head = draft:one_of { 8, 32, 64, 96, 128 }
  if x:size(-1) % head ~= 0 or x:numel() / head * x:size(-2) > 4 * draft.profile.most then
    return
  end
  local heads = (":unflatten(-1, { -1, %d }):transpose(-2, -3)"):format(head)
  local format =
    "neap.attention(@:tanh()#, %s:tanh()#, @#, { causal = %s }):transpose(-2, -3):flatten(-2):clone()"
  after(draft, v, format:gsub("#", heads), twin(draft, x, x.shape), tostring(draft:chance(0.7)))
end

function network.embedding(draft, v, x)
  if not has_rows(x) or x.ndim > 2 then return end
  local count = draft:one_of(draft.profile.rows)
  if 2 * count * x:size(2) > draft.profile.most then return end
  local ids = draft:ids(draft:one_of { { count }, { 2, count } }, x:size(1))
  if draft:chance(0.3) then return draft:make("%s[%s]", v, ids) end
  draft:make("neap.embedding(%s, %s)", ids, v)
end

-- A dimension of x, and ids along it in the shape that gather and scatter take.
local function ids_along(draft, x)
  local dim, shape = mostly_last(draft, x), x.shape
  shape[dim] = draft:one_of { 1, math.min(3, shape[dim]), shape[dim] }
  return dim, draft:ids(shape, x:size(dim))
end

function network.gather(draft, v, x)
  if x.ndim == 0 or x:numel() == 0 then return end
  if draft:chance(0.7) then return draft:make("%s:gather(%s, %s)", v, ids_along(draft, x)) end
  local dim = draft:whole(1, x.ndim)
  draft:make("%s:index_select(%s, %s)", v, dim, draft:ids({ x:size(dim) }, x:size(dim)))
end

function network.scatter(draft, v, x)
  if x.ndim == 0 or x:numel() == 0 or x.dtype == "bool" then return end
  local dim, ids = ids_along(draft, x)
  local name, source = draft:one_of { "scatter", "scatter_add" }, twin(draft, x, ids.tensor.shape)
  if moves.is_writable(v) and draft:chance(0.4) then
    return draft:write("%s:%s_(%s, %s, " .. moves.source_for(v) .. ")", v, name, dim, ids, source)
  end
  draft:make("%s:%s(%s, %s, %s)", v, name, dim, ids, source)
end

function network.loss(draft, v, x)
  if not has_rows(x) then return end
  local options =
    draft:one_of { "{}", "{}", "{ smoothing = 0.125 }", "{ ignore = 1 }", "{ reduction = 'none' }" }
  after(draft, v, "@:cross_entropy(%s, %s)", draft:ids(leading(x), x:size(-1)), options)
end

function network.written_loss(draft, v, x)
  if not has_rows(x) then return end
  local labels, logits = draft:ids(leading(x), x:size(-1)), shifted(draft, v, x, -1)
  local total = after(draft, logits, draft:one_of { "@:exp():sum(-1):log()", "@:logsumexp(-1)" })
  local format = "(@ - %s:gather(-1, %s:unsqueeze(-1)):squeeze(-1)):mean()"
  after(draft, total, format .. draft:one_of { "", " + @:square():mean() / 16" }, logits, labels)
end

-- A projection to classes, perhaps capped, and its loss.
function network.head(draft, v, x)
  if not has_rows(x) then return end
  local logits = project(draft, v, x)
  if draft:chance(0.3) then logits = after(draft, logits, "(@ / 4):tanh() * 4") end
  if logits then
    network[draft:chance(0.7) and "loss" or "written_loss"](draft, logits, logits.tensor)
  end
end

return network
