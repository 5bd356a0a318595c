-- The CUDA text of each kind of step in a chain.
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---@type table<string, fun(w: Writer, s: Step, operands: table<string|integer, Term>)>
local WRITE = {}

local COPIES = { clone = true, cast = true, full = true }

function WRITE.elementwise(w, s, operands)
  local inputs, first = {}, operands[1]
  if
    step.is_copy(s)
    and first.view.dtype == operands.out.view.dtype
    and first.walk[#first.walk].stride == 1
  then
    return w:write(operands.out, w:stored(first)) -- the same bits
  end
  for i, v in ipairs(s.inputs) do
    inputs[i] = v and w:read(operands[i]) or w:parameter("float", "float32", s.numbers[i])
  end
  w:write(
    operands.out,
    w:pack(("op_%s(%s)"):format(COPIES[s.op] and "copy" or s.op, table.concat(inputs, ", ")))
  )
end

function WRITE.dropout(w, s, operands)
  local x, p = w:pack(w:read(operands.x)), s.attrs[2]
  local draw, key = w:name(), w:parameter("const void *", "read", s.inputs[2])
  w:put(
    "BEFORE",
    "const Draw %s = draw_open(%s, %s);",
    draw,
    key,
    w:parameter("int64_t", "int64", s.attrs[1])
  )
  local threshold = w:parameter("uint32_t", "int32", math.floor(math.min(p * 2 ^ 32, 2 ^ 32 - 1)))
  local gain = w:parameter("float", "float32", p < 1 and 1 / (1 - p) or 0)
  w:put("BODY", "drop(%s, %s, %s, %s, %s);", x, draw, w:place(operands.place), threshold, gain)
  w:write(operands.out, x)
end

function WRITE.norm(w, s, operands)
  local x, stats, eps =
    w:pack(w:read(operands.x)), w:name(), w:parameter("float", "float32", s.attrs[1])
  w:put(
    "BODY",
    "Pack<2> %s = team.normalise(%s, is_inside, %d, %s, %s);",
    stats,
    x,
    w.layout.width,
    s.op == "layer_norm",
    eps
  )
  if w.is_needed(operands.stats.view) then
    local pointer = w:parameter("float *", "written", operands.stats.view)
    w:put(
      "BODY",
      "if (%s && column == 0) *(Pack<2> *)(%s + %s) = %s;",
      w.guard,
      pointer,
      w:place(operands.stats),
      stats
    )
  end
  w:write(
    operands.out,
    w:pack(
      ("%s[i] * %s + %s"):format(x, w:read(operands.weight, "1"), w:read(operands.bias, "-0.0F"))
    )
  )
end

function WRITE.norm_backward(w, s, operands)
  local place, width = w:place(operands.stats), w.layout.width
  local mean, pointer = w:load(operands.stats.view, 1, place, true)
  local scale = w:load(operands.stats.view, 1, place .. " + 1", true, pointer)
  local unit = w:pack(("(%s - %s[0]) * %s[0]"):format(w:read(operands.x), mean, scale))
  local upstream, sums = w:read(operands.upstream), s.outputs[2]
  if sums.shape[1] > 0 then
    w:sum(("%s * %s[i]"):format(upstream, unit), view.of(sums.buffer, { width }, sums.offset))
    w:sum(upstream, view.of(sums.buffer, { width }, sums.offset + width))
  end
  local g = w:pack(upstream .. " * " .. w:read(operands.weight, "1"))
  w:put(
    "BODY",
    "team.differentiate(%s, %s, is_inside, %d, %s, %s[0]);",
    g,
    unit,
    width,
    s.op == "layer_norm_backward",
    scale
  )
  w:write(operands.out, g)
end

function WRITE.rope(w, s, operands)
  local half = w.layout.width / 2
  local place = ("%s + column %% %d"):format(w:place(operands.angles), half)
  local cosines, pointer = w:load(operands.angles.view, "N", place, true)
  local sines = w:load(operands.angles.view, "N", place .. " + " .. half, true, pointer)
  local x = w:pack(w:read(operands.x))
  w:put("BODY", "team.turn_pairs(%s, %s, %s, %s);", x, cosines, sines, s.attrs[2] ~= 0)
  w:write(operands.out, x)
end

function WRITE.scatter(w, s, operands)
  local id, target, dim = w:name(), s.inputs[3], s.attrs[1]
  w:put(
    "BEFORE",
    "const int64_t %s = *%s;",
    id,
    w:parameter("const int64_t *", "read", s.inputs[1])
  )
  w:put(
    "BODY",
    "if (is_inside && %s >= 1 && %s <= %d) %s.store(%s, %s + (%s - 1) * %d);",
    id,
    id,
    target.shape[dim],
    w:stored(operands.x),
    w:parameter("char *", "written", target),
    w:place(operands.out),
    id,
    target.stride[dim]
  )
end

function WRITE.reduce(w, _, operands) w:sum(w:read(operands.x), operands.total.view) end

---Writes the members in turn, and returns their names.
---@param w Writer
---@param members Member[]
---@return string
return function(w, members)
  local names = {}
  for i, member in ipairs(members) do
    WRITE[member.step.kernel](w, member.step, member.operands)
    names[i] = member.step.op
  end
  return table.concat(names, "+")
end
