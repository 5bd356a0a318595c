-- Writes the CUDA source of a chain, from the parts in kernels/cuda/fused.cuh.
local launch = require "neap.cuda.launch"
local view = require "neap.compile.view"

local SKELETON = [[
__launch_bounds__($THREADS, $RESIDENT) NAME($PARAMETERS) {
  constexpr int N = $PACK;
  using Row = $ROW;
  Team<$TEAM, $TEAMS> team;
  const $COLUMN column = (($COLUMN)(blockIdx.x % $TILES) * $TEAM + threadIdx.x) * N;
  const Row stride = (Row)(gridDim.x / $TILES) * $TEAMS;
  struct Loads { $FIELDS };
  auto fetch = [&](Row row) {
    Loads in;
    if (row < $ROWS && column < $WIDTH) { $FETCHES }
    return in;
  };
  Row first = (Row)(blockIdx.x / $TILES) * $TEAMS;
  Loads next = fetch(first + threadIdx.y);
  $BEFORE
  do {
    const Row row = first + threadIdx.y;
    const bool is_inside = row < $ROWS && column < $WIDTH;
    const Loads in = next;
    if ($LOOPS) next = fetch(row + stride);
    $BODY
  } while ($LOOPS && (first += stride) < $ROWS);
  $AFTER
}
]]

local TYPES = { float32 = "float32", bfloat16 = "bfloat16", float16 = "float16", bool = "boolean" }

---@class Writer
---@field layout Layout
---@field row_blocks integer
---@field is_needed fun(v: View): boolean
---@field parameters string[]
---@field arguments LaunchArgument[]
---@field parts table<string, string[]>
---@field values table<Buffer, table<string, string>> the variable that holds each operand
---@field partials { from: View, to: View }[]
---@field names integer
local Writer = {}
Writer.__index = Writer

---@param part string
---@param format string
---@param ... any
function Writer:put(part, format, ...) table.insert(self.parts[part], format:format(...)) end

---@return string
function Writer:name()
  self.names = self.names + 1
  return "v" .. self.names
end

---@param c_type string
---@param kind string see `launch.step`
---@param value View|number
---@return string
function Writer:parameter(c_type, kind, value)
  local name = self:name()
  table.insert(self.parameters, c_type .. " " .. name)
  table.insert(self.arguments, { kind = kind, value = value })
  return name
end

---Where an operand's element lies, and whether that depends on the row.
---@param operand Operand
---@return string
---@return boolean
function Writer:place(operand)
  local walk, width, terms, below = operand.walk, self.layout.width, {}, 1
  for d = #walk, 1, -1 do
    local size, stride = walk[d].size, walk[d].stride
    if d == #walk then
      size, stride = size / width, stride * width
    end
    if size > 1 and stride > 0 then
      terms[#terms + 1] = ("(row / %d%s) * %dLL"):format(
        below,
        d > 1 and " % " .. size or "",
        stride
      )
    end
    below = below * size
  end
  local varies = #terms > 0
  terms[#terms + 1] = walk[#walk].stride == 1 and "column" or "0"
  return table.concat(terms, " + "), varies
end

---@param v View
---@param count integer|string
---@param place string
---@param varies boolean
---@param pointer string?
---@return string variable
---@return string pointer
function Writer:load(v, count, place, varies, pointer)
  local name, c_type = self:name(), ("Stored<%s, %s>"):format(TYPES[v.dtype], count)
  pointer = pointer or self:parameter("const char *", "read", v)
  if varies then
    self:put("FIELDS", "%s %s;", c_type, name)
    self:put("FETCHES", "in.%s.load(%s, %s);", name, pointer, place)
    return "in." .. name, pointer
  end
  self:put(
    "BEFORE",
    "%s %s; if (column < %d) %s.load(%s, %s);",
    c_type,
    name,
    self.layout.width,
    name,
    pointer,
    place
  )
  return name, pointer
end

---An expression for element `i` of an operand's pack.
---@param operand Operand?
---@param otherwise string? if there is no operand
---@return string
function Writer:read(operand, otherwise)
  if not operand then return otherwise or "" end
  local v, walk = operand.view, operand.walk
  local known = self.values[v.buffer] or {}
  self.values[v.buffer] = known
  known[operand.key] = known[operand.key]
    or self:load(v, walk[#walk].stride == 1 and "N" or 1, self:place(operand))
  return known[operand.key] .. "[i]"
end

---A new pack of floats.
---@param expression string of `i`
---@return string
function Writer:pack(expression)
  local name = self:name()
  self:put("BODY", "Pack<N> %s; EACH %s[i] = %s;", name, name, expression)
  return name
end

---Rounds a pack to an operand's dtype, as a step of its own would, and stores it if it is needed.
---@param operand Operand
---@param pack string
function Writer:write(operand, pack)
  local v, name = operand.view, self:name()
  self:put("BODY", "const Stored<%s, N> %s(%s);", TYPES[v.dtype], name, pack)
  self.values[v.buffer] = self.values[v.buffer] or {}
  self.values[v.buffer][operand.key] = name
  if not self.is_needed(v) then return end
  self:put(
    "BODY",
    "if (is_inside) %s.store(%s, %s);",
    name,
    self:parameter("char *", "written", v),
    (self:place(operand))
  )
end

---Adds up `expression` down the columns. Each block leaves a row, which a later step adds into `to`.
---@param expression string
---@param to View
function Writer:sum(expression, to)
  if not self.is_needed(to) then return end
  local name, width = self:name(), self.layout.width
  local partial = view.new(to.buffer.device, "float32", { self.row_blocks, width })
  table.insert(self.partials, { from = partial, to = to })
  self:put("BEFORE", "Pack<N> %s = {};", name)
  self:put("BODY", "if (is_inside) EACH %s[i] += %s;", name, expression)
  self:put(
    "AFTER",
    "team.write_sums(%s, %s + blockIdx.x / %d * %dLL + (column - threadIdx.x * N), %d - (column - threadIdx.x * N));",
    name,
    self:parameter("float *", "written", partial),
    self.layout.tiles,
    width,
    width
  )
end

---@type table<string, fun(w: Writer, s: Step, operands: table<string|integer, Operand>)>
local WRITE = {}

local COPIES = { clone = true, cast = true, full = true }

function WRITE.elementwise(w, s, operands)
  local inputs = {}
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
      "if (is_inside && column == 0) *(Pack<2> *)(%s + %s) = %s;",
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

function WRITE.reduce(w, _, operands) w:sum(w:read(operands.x), operands.total.view) end

---@param partial { from: View, to: View }
---@return Step
local function final_sum(partial)
  return {
    op = "sum",
    kernel = "reduce",
    device = partial.to.buffer.device,
    compute = "float32",
    inputs = { view.copy(partial.from) },
    outputs = { partial.to },
    attrs = { 0, 0, 1 },
    numbers = {},
  }
end

---The steps that do a chain's work. The first is a launch, whose function is yet to be compiled.
---@param members Member[]
---@param layout Layout
---@param processors integer of the GPU
---@param is_needed fun(v: View): boolean whether anything outside the chain can see it
---@return Step[]
---@return string source with NAME for the kernel's name
return function(members, layout, processors, is_needed)
  -- A block with sums to keep stays and takes many rows.
  local threads, row_blocks = layout.team * layout.teams, math.ceil(layout.rows / layout.teams)
  local resident = layout.has_sums and math.max(math.floor(768 / threads), 1) or 1
  if layout.has_sums then
    row_blocks = math.min(row_blocks, math.max(math.floor(processors * resident / layout.tiles), 1))
  end
  local parts, names = { FIELDS = {}, FETCHES = {}, BEFORE = {}, BODY = {}, AFTER = {} }, {}
  local w =
    { layout = layout, row_blocks = row_blocks, is_needed = is_needed, parts = parts, names = 0 }
  w.parameters, w.arguments, w.values, w.partials = {}, {}, {}, {}
  for i, member in ipairs(members) do
    WRITE[member.step.kernel](setmetatable(w, Writer), member.step, member.operands)
    names[i] = member.step.op
  end
  local words = {
    THREADS = threads,
    RESIDENT = resident,
    PARAMETERS = table.concat(w.parameters, ", "),
    ROW = layout.rows < 2 ^ 31 and "unsigned" or "uint64_t",
    COLUMN = layout.width < 2 ^ 30 and "int" or "int64_t",
    LOOPS = tostring(layout.has_sums),
  }
  local source = SKELETON:gsub("%$(%u+)", function(word)
    local part, number = parts[word], layout[word:lower()]
    return part and table.concat(part, "\n    ") or number and ("%d"):format(number) or words[word]
  end)
  local grid = { blocks = { row_blocks * layout.tiles }, threads = { layout.team, layout.teams } }
  local inputs, attrs, is_written = launch.encode(0, grid, w.arguments)
  for i, v in ipairs(inputs) do
    inputs[i] = view.copy(v --[[@as View]])
    inputs[i].is_written = is_written[i]
  end
  local steps = {
    {
      op = "launch",
      kernel = "launch",
      name = table.concat(names, "+"),
      device = members[1].step.device,
      compute = "float32",
      inputs = inputs,
      outputs = {},
      attrs = attrs,
      numbers = {},
    },
  }
  for i, partial in ipairs(w.partials) do
    steps[i + 1] = final_sum(partial)
  end
  return steps, source
end
