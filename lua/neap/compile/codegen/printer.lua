-- Prints a kernel's values as statements. A schedule puts them in a skeleton, which defines Index, N,
-- PACKS, row, is_live, packs and valid. The text is what CUDA and GLSL share, and a dialect has the rest.
local dtype = require "neap.base.dtype"
local ffi = require "ffi"
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"

local SIZES = { tiled = 128, error_flag = 24, int32 = 4, float32 = 4 } -- the rest are 8
local PACK = 4 -- a bit of `varies`
local GENERAL_TERMS = 3

---How a thread's lanes of a value lie in memory: side by side and aligned, in one place, or anyhow.
---@alias Spacing "packed"|"same"|"apart"

---How a language spells what the printer and the schedules cannot share.
---@class Dialect
---@field types table<string, string> by a value's type or an argument's kind
---@field largest_literal integer a larger size is an argument
---@field rolled string comes before a loop that must not be unrolled
---@field barrier string
---@field is_clear string a format, for the error flag
---@field row_at string a format, which defines that function of `i`
---@field row_loop string a skeleton; see `rows.loop`
---@field apply fun(p: Printer, op: string, type: string, bits: integer?): string the function's name
---@field cast fun(p: Printer, v: Value): string
---@field checked fun(limit: integer): string the function that checks an id
---@field stored fun(kind: string, lanes: integer): string the type of a pack
---@field load fun(holder: string, kind: string, lanes: integer, pointer: string, place: string, guard: string?): string
---@field lane fun(holder: string, kind: string, lane: string): string
---@field pack fun(p: Printer, v: Value, kind: string): string defines `pack`, as pack p would be stored
---@field store_one fun(kind: string, pointer: string, place: string, value: string, guard: string): string
---@field store_pack fun(p: Printer, kind: string, pointer: string, place: string, count: string): string
---@field finish_reductions fun(p: Printer, reductions: Value[]) gives them to all of a row group
---@field write_fold fun(p: Printer, fold: Fold): string
---@field enclose fun(p: Printer, code: string): string with Index and Signed defined
---@field source fun(launch: Assembly, target: Target): string

---@class Printer
---@field target Target always given with GLSL
---@field dialect Dialect
---@field needs table<string|integer, any> the definitions that must come before its code, in order
---@field kernel Kernel
---@field step Step|Hole
---@field values Value[]
---@field lanes integer N
---@field is_wide boolean an Index has 64 bits
---@field takes_sizes boolean those of the columns are arguments too, and not only those of the rows
---@field is_general boolean? so is all of every index
---@field arguments (LaunchArgument|{ name: string })[]
---@field lines string[] printed since the last `take`
---@field is_printed table<Value, boolean>
---@field is_stashed table<Value, boolean> an earlier pass left it in shared memory
---@field is_rare table<Value, boolean> a comparison that is false unless MAY_MATCH
---@field raw table<Value, string> what holds a load as it is stored
---@field named table<any, string>
---@field places table<Buffer, integer>
---@field axes table<string, Index>
local Printer = {}
Printer.__index = Printer

local printer = {}

---@param v { varies: integer }
---@return boolean
local function has_lanes(v) return v.varies >= index.COLUMN end

printer.has_lanes = has_lanes

---@param target Target? CUDA's, by default
---@return Dialect
function printer.dialect(target)
  if target and target.dialect == "glsl" then return require "neap.compile.codegen.glsl" end
  return require "neap.compile.codegen.cuda"
end

---@param k Kernel
---@param lanes integer
---@return table<string, Index>
local function lane_axes(k, lanes)
  local pack = index.axis("pack", math.ceil(k.columns / lanes), PACK)
  return { column = index.add(index.scale(pack, lanes), index.axis("lane", lanes, index.COLUMN)) }
end

---@param k Kernel
---@param each Value|Store
---@param lanes integer
---@return Spacing
function printer.spacing(k, each, lanes)
  local id, id_stride = kernel.id_of(each)
  local at = index.substitute(each.index, lane_axes(k, lanes))
  local stride = not (id and has_lanes(id)) and index.stride(at, "lane")
  if stride == 0 then return lanes == 1 and "packed" or "same" end
  local is_aligned = index.gcd(index.alignment(at, "lane"), id_stride) % lanes == 0
    and not (lanes > 1 and each.buffer and each.buffer.is_misaligned)
  return stride == 1 and is_aligned and "packed" or "apart"
end

---@param s Step|Hole
---@param k Kernel its body, in any shape
---@param lanes integer
---@param target Target?
---@return Printer
function printer.new(s, k, lanes, target)
  local self = setmetatable({ kernel = k, step = s, lanes = lanes, values = k:live() }, Printer)
  self.dialect, self.needs = printer.dialect(target), {}
  self.target = target --[[@as Target]]
  self.arguments, self.lines, self.is_printed, self.raw, self.named = {}, {}, {}, {}, {}
  self.is_stashed, self.is_rare, self.places, self.axes =
    {}, {}, generated.inputs_by_buffer(s), lane_axes(k, lanes)
  self.is_wide, self.takes_sizes = k.rows * k.columns >= 2 ^ 31 - 2 ^ 20, false
  for _, v in ipairs(s.inputs) do
    self.is_wide = self.is_wide or v.buffer.count >= 2 ^ 31 - 2 ^ 20
  end
  for _, each in ipairs(k:indexed()) do
    self.is_wide = self.is_wide or each.index.high >= 2 ^ 31 - 2 ^ 20
  end
  for i, v in ipairs(self.values) do
    self.named[v] = "v" .. i
  end
  return self
end

---Prints attention's mask, for one batch, head, query and key.
---@param hole Hole
---@param host Printer? of the kernel that the code goes into, if they share their arguments
---@return Printer
---@return string statements
---@return string value
function printer.of_hole(hole, host)
  local axes, k = {}, kernel.new(1, 1)
  for name, size in pairs(hole.sizes) do
    axes[name] = index.axis(name, size, index.ROW) -- so that no value has lanes
  end
  k:include(hole.body, axes)
  local p = printer.new(hole, k, 1, host and host.target)
  if host then
    host.is_wide = host.is_wide or p.is_wide
    p.arguments, p.needs, p.is_wide = host.arguments, host.needs, host.is_wide
  end
  p:print(function() return true end)
  return p, p:take(), p:text(k.stores[1].value)
end

---@param kind string of a LaunchArgument
---@param value any
---@param key any? those with the same one are the same
---@return string
function Printer:argument(kind, value, key)
  if self.named[key] then return self.named[key] end
  local name = "x" .. #self.arguments + 1
  self.arguments[#self.arguments + 1] = { kind = kind, value = value, name = name }
  if key then self.named[key] = "a." .. name end
  return "a." .. name
end

---@param definition string
function Printer:need(definition)
  if self.needs[definition] then return end
  self.needs[definition], self.needs[#self.needs + 1] = true, definition
end

---@param n integer
---@return string
local function literal(n) return ("%d%s"):format(n, n < 2 ^ 31 and "" or "L") end

---@param n integer
---@param key any?
---@return string
function Printer:size(n, key) return self:argument(self.is_wide and "int64" or "int32", n, key) end

---@param text string
---@param divisor integer
---@return string
function Printer:divided(text, divisor)
  if self.is_wide then return ("(%s) / %s"):format(text, literal(divisor)) end
  local shift = 0
  while 2 ^ shift < divisor do
    shift = shift + 1
  end
  local multiplier = tonumber(ffi.new("uint64_t", 2 ^ shift - divisor) * 2 ^ 32 / divisor) + 1
  local first = self:argument("int32", multiplier, "multiplier " .. divisor)
  return ("divide(%s, %s, %s)"):format(
    text,
    first,
    self:argument("int32", shift, "shift " .. divisor)
  )
end

---@param atom Atom
---@param lane string
---@return string
function Printer:atom(atom, lane)
  if atom.axis then
    return atom.axis == "pack" and "packs[p]" or atom.axis == "lane" and lane or assert(atom.axis)
  end
  local text, modulus = self:sum(atom.of, 0, lane), atom.modulus
  if not self.takes_sizes and bit.band(atom.varies, index.ROW) == 0 then
    local rest = modulus and " % " .. literal(modulus) or ""
    return ("((%s) / %s%s)"):format(text, literal(atom.divisor), rest)
  end
  if atom.divisor > 1 then text = self:divided(text, atom.divisor) end
  if not modulus then return "(" .. text .. ")" end
  return ("(%s - %s * %s)"):format(
    text,
    self:divided(text, modulus),
    self:size(modulus, "modulus " .. modulus)
  )
end

---The same text for every index of a few terms, whatever their sizes.
---@param at Index over rows alone
---@param origin integer
---@return string
function Printer:general_sum(at, origin)
  local terms = { self:size(at.constant - origin) }
  for i = 1, math.max(#at.terms, GENERAL_TERMS) do
    local term = at.terms[i] or { factor = 0, atom = {} }
    local of = term.atom.of
    terms[i + 1] = ("(%s) / %s %% %s * %s"):format(
      of and of.key ~= self.kernel.row.key and self:general_sum(of, 0) or "row",
      self:size(term.atom.divisor or 1),
      self:size(term.atom.modulus or (term.atom.high or 0) + 1),
      self:size(term.factor)
    )
  end
  return table.concat(terms, " + ")
end

---@param at Index over rows, packs and lanes
---@param origin integer
---@param lane string
---@return string
function Printer:sum(at, origin, lane)
  if self.is_general then return self:general_sum(at, origin) end
  local terms, largest = {}, self.dialect.largest_literal
  for i, term in ipairs(at.terms) do
    local atom, factor = term.atom, literal(term.factor)
    if term.factor > largest and (self.takes_sizes or bit.band(atom.varies, index.ROW) > 0) then
      factor = self:size(term.factor, factor .. atom.key)
    end
    terms[i] = (term.factor == 1 and "" or factor .. " * ") .. self:atom(atom, lane)
  end
  local rest = at.constant - origin
  if rest > 0 then
    terms[#terms + 1] = rest > largest and self:size(rest, "offset " .. rest) or rest
  end
  return terms[1] and table.concat(terms, " + ") or "0"
end

---@param buffer Buffer
---@return string
---@return integer origin of its indices
function Printer:pointer(buffer)
  local v = self.step.inputs[self.places[buffer]]
  return self:argument(v.is_written and "written" or "read", v, buffer), v.offset
end

---@param each Value|Store
---@param lane string
---@return string
function Printer:place(each, lane)
  local origin = each.buffer and each.kind ~= "random" and select(2, self:pointer(each.buffer)) or 0
  local text, id, stride =
    self:sum(index.substitute(each.index, self.axes), origin, lane), kernel.id_of(each)
  return id and ("%s + Index(%s) * %s"):format(text, self:text(id), self:size(stride)) or text
end

---@param format string
---@param ... any
function Printer:put(format, ...) self.lines[#self.lines + 1] = format:format(...) end

---@return string lines printed since the last time
function Printer:take()
  local text = table.concat(self.lines, "\n  ")
  self.lines = {}
  return text
end

---@param n number
---@param type string
---@return string
function Printer:constant(n, type)
  if type == "int64" and math.abs(n) == math.huge then
    return n > 0 and "(~0UL >> 1)" or "(1UL << 63)"
  end
  if n ~= n or math.abs(n) == math.huge then
    return n ~= n and "NAN" or n > 0 and "INFINITY" or "-INFINITY"
  end
  if n == 0 or n == 1 or n == -1 then return ("%.1f"):format(n) end
  return self:argument(type, n)
end

---@param v Value
---@return string
function Printer:text(v) return self.named[v] .. (has_lanes(v) and "[p][lane]" or "") end

---@param v Value
---@return string
function Printer:name(v) return self.named[v] end

---@param v Value
---@return string type of a pack of it
function Printer:stored_type(v) return self.dialect.stored(v.dtype, self.lanes) end

---@param v Value
---@return Spacing?
function Printer:spacing(v)
  return has_lanes(v) and printer.spacing(self.kernel, v, self.lanes) or nil
end

---How to load a value as it is stored. The holder is named `prefix` and then its own name.
---@param v Value
---@param prefix string
---@return string declaration
---@return string statement
---@return integer bytes for each pack
function Printer:fetch(v, prefix)
  local spacing, name = self:spacing(v), self.named[v] .. "_raw"
  local lanes, size = spacing == "packed" and self.lanes or 1, dtype.size[v.dtype]
  local shape = not spacing and "" or spacing == "apart" and "[PACKS][N]" or "[PACKS]"
  local loop = not spacing and "" or spacing == "apart" and "EACH " or "EACH_PACK "
  local target = prefix .. name .. shape:gsub("PACKS", "p"):gsub("N", "lane")
  local guard = v[1] and self:text(v[1]) .. " >= 0"
  local is_ragged = self.kernel.columns % self.lanes > 0
  local lane = spacing ~= "apart" and "0" or is_ragged and "(lane < valid[p] ? lane : 0)" or "lane"
  local dialect, pointer = self.dialect, self:pointer(v.buffer)
  self.raw[v] = dialect.lane(target, v.dtype, spacing == "packed" and "lane" or "0")
  return ("%s %s%s;"):format(dialect.stored(v.dtype, lanes), name, shape),
    loop .. dialect.load(target, v.dtype, lanes, pointer, self:place(v, lane), guard),
    spacing == "apart" and 4 * self.lanes or math.max(lanes * size, 4)
end

---Loads a value here and now.
---@param v Value
function Printer:load(v)
  local declaration, statement = self:fetch(v, "")
  self:put("%s %s", declaration:gsub(";", " = {};"), statement)
end

---@param op string of the elementwise table
---@param type string
---@param a string
---@param b string
---@return string
function Printer:call(op, type, a, b)
  return ("%s(%s, %s)"):format(self.dialect.apply(self, op, type), a, b)
end

---@type table<ValueKind, fun(p: Printer, v: Value): string>
local EXPRESSIONS = {}

function EXPRESSIONS.constant(p, v) return p:constant(v.constant, v.type) end

function EXPRESSIONS.index(p, v) return ("Signed(%s)"):format(p:place(v, "lane")) end

function EXPRESSIONS.load(p, v)
  p:load(v)
  return p.raw[v]
end

local COMPARISONS = { eq = "==", ne = "!=", lt = "<", le = "<=", gt = ">", ge = ">=" }

---@type table<Value, number>
local bounds = setmetatable({}, { __mode = "k" })

local BOUNDED = { add = "+", sub = "-", mul = "*", neg = "-", abs = "abs" }

---What a whole number's size cannot pass.
---@param v Value
---@return number
local function bound(v)
  if v.kind == "index" then return v.index.high end
  if v.kind == "id" or v.kind == "constant" then return math.abs(v.constant or 0) end
  if v.kind ~= "apply" or not BOUNDED[v.op] then return math.huge end
  if not bounds[v] then
    local a, b = math.max(bound(v[1]), 1), v[2] and math.max(bound(v[2]), 1) or 0
    bounds[v] = v.op == "mul" and a * b or a + b
  end
  return bounds[v]
end

---@param v Value
---@return boolean
local function is_narrow(v) return bound(v) < 2 ^ 31 end

function EXPRESSIONS.apply(p, v)
  local operands, divisor =
    {}, v.op == "div" and (v.constant or 24) <= 11 and v[2].kind == "constant" and v[2].constant
  for i, operand in ipairs(v) do
    operands[i] = p:text(operand)
  end
  if v.type == "int64" and COMPARISONS[v.op] and is_narrow(v[1]) and is_narrow(v[2]) then
    return ("%sint(%s) %s int(%s)"):format(
      p.is_rare[v] and "MAY_MATCH && " or "",
      operands[1],
      COMPARISONS[v.op],
      operands[2]
    )
  elseif v.type == "int64" and is_narrow(v) then
    local format = v[2] and "int(%s) " .. BOUNDED[v.op] .. " int(%s)"
      or BOUNDED[v.op] .. "(int(%s))"
    return format:format(unpack(operands))
  elseif divisor and math.abs(math.log(math.abs(divisor), 2)) < 100 then
    return p:call("mul", v.type, operands[1], p:argument("float32", 1 / divisor))
  end
  return ("%s(%s)"):format(
    p.dialect.apply(p, v.op, v.type, v.constant),
    table.concat(operands, ", ")
  )
end

function EXPRESSIONS.cast(p, v) return p.dialect.cast(p, v) end

function EXPRESSIONS.random(p, v)
  local draw = ("draw_open(%s, %s)"):format(p:pointer(v.buffer), p:argument("int64", v.constant))
  local word = ("random_word(%s, %s)"):format(draw, p:place(v, "lane"))
  if p.lanes >= 4 and p:spacing(v) == "packed" then
    word = ("philox(%s, (%s) / 4 + lane / 4).word[lane %% 4]"):format(draw, p:place(v, "0"))
  end
  return ("%s >= uint32_t(%s)"):format(word, p:text(v[1]))
end

function EXPRESSIONS.id(p, v)
  return ("%s(%s, %s, %s, is_live%s)"):format(
    p.dialect.checked(assert(v.constant)),
    p:argument("error_flag", 0, "flag"),
    p:text(v[1]),
    p:argument("int64", v.constant),
    has_lanes(v) and " && lane < valid[p]" or ""
  )
end

function EXPRESSIONS.no_error(p)
  return p.dialect.is_clear:format(p:argument("error_flag", 0, "flag"))
end

---Prints those of the values that `is_wanted`, unless they have been. Reductions are not among them.
---@param is_wanted fun(v: Value): boolean?
function Printer:print(is_wanted)
  for _, v in ipairs(self.values) do
    if v.kind == "load" and not v[1] and not self.raw[v] and is_wanted(v) then self:load(v) end
  end
  for _, v in ipairs(self.values) do
    if v.kind ~= "reduce" and not self.is_printed[v] and is_wanted(v) then
      local name, type = self.named[v], self.dialect.types[v.type]
      local expression = ("%s(%s)"):format(type, self.raw[v] or EXPRESSIONS[v.kind](self, v))
      if has_lanes(v) then
        self:put("%s %s[PACKS][N]; EACH %s = %s;", type, name, self:text(v), expression)
      else
        self:put("const %s %s = %s;", type, name, expression)
      end
      self.is_printed[v] = true
    end
  end
end

---@param op string
---@param type string
---@return string
function Printer:identity(op, type)
  return ("%s(%s)"):format(self.dialect.types[type], self:constant(kernel.IDENTITY[op], type))
end

---@param v Value a reduction
function Printer:start_reduction(v)
  self:put("%s %s = %s;", self.dialect.types[v.type], self.named[v], self:identity(v.op, v.type))
end

---@param v Value
function Printer:add_to_reduction(v)
  local name = self.named[v]
  local joined = self:call(assert(v.op), v.type, name, self:text(v[1]))
  self:put("EACH if (lane < valid[p]) %s = %s;", name, joined)
end

---A kernel's code, or one part of a bundle's.
---@class Section
---@field fields string of its arguments' struct
---@field code string a function's body, which has them as `a`, and its `block`
---@field needs string[] definitions that come before it
---@field arguments LaunchArgument[]
---@field bytes integer of the struct
---@field blocks integer
---@field threads integer
---@field shared integer? bytes, chosen at launch
---@field is_whole boolean? in GLSL: its code is not a body, but definitions that end with `run`
---@field header string? in kernels/device, for a template
---@field attributes string? of its kernel
---@field least_resident integer? blocks that an SM must have room for

---Fills the `$NAME`s of a skeleton.
---@param skeleton string
---@param holes table<string, any>
---@param section table the Section's grid
---@return Section
function Printer:finish(skeleton, holes, section)
  local arguments, fields, bytes = {}, {}, 0
  for _, least in ipairs { 128, 8, 4 } do -- largest first, so that there are no gaps
    for _, argument in ipairs(self.arguments) do
      local size = SIZES[argument.kind] or 8
      if math.min(size, size == 128 and 128 or 8) == least then
        arguments[#arguments + 1], bytes = argument, bytes + size
        fields[#arguments] = ("%s %s;"):format(self.dialect.types[argument.kind], argument.name)
      end
    end
  end
  if bytes % 8 > 0 then -- GLSL would put the next field in the gap
    table.insert(arguments, { kind = "int32", value = 0 })
    table.insert(fields, "int gap;")
  end
  local code = skeleton:gsub(
    "%$([%u_]+)",
    function(name) return tostring(assert(holes[name] ~= nil, name) and holes[name]) end
  )
  section.code =
    self.dialect.enclose(self, ("  constexpr int N = %d;\n%s"):format(self.lanes, code))
  section.needs = self.needs
  section.fields, section.arguments, section.bytes =
    table.concat(fields, " "), arguments, math.ceil(bytes / 8) * 8
  return section
end

return printer
