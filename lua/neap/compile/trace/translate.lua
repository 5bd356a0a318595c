-- Turns a function's bytecode into a twin: Lua that does the same on the same lines of the same file,
-- but leaves each index, operator and call to a set of hooks.
local util = require "jit.util"

-- LuaJIT 2.1's instructions, in order.
local NAMES = {}
for name in
  ([[
  ISLT ISGE ISLE ISGT ISEQV ISNEV ISEQS ISNES ISEQN ISNEN ISEQP ISNEP ISTC ISFC IST ISF ISTYPE ISNUM
  MOV NOT UNM LEN ADDVN SUBVN MULVN DIVVN MODVN ADDNV SUBNV MULNV DIVNV MODNV ADDVV SUBVV MULVV DIVVV
  MODVV POW CAT KSTR KCDATA KSHORT KNUM KPRI KNIL UGET USETV USETS USETN USETP UCLO FNEW TNEW TDUP
  GGET GSET TGETV TGETS TGETB TGETR TSETV TSETS TSETB TSETM TSETR CALLM CALL CALLMT CALLT ITERC ITERN
  VARG ISNEXT RETM RET RET0 RET1 FORI JFORI FORL IFORL JFORL ITERL IITERL JITERL LOOP ILOOP JLOOP JMP
]]):gmatch "%S+"
do
  NAMES[#NAMES + 1] = name
end

-- In a statement, $A, $B, $C and $D are registers and #A, #B, #C and #D the operands themselves.
-- $SC and $SD are constant objects, $NC and $ND numbers, and $PD nil or a boolean. $N names what was
-- last loaded into B. $F is the function in A, and $X its arguments. $J jumps, and $O skips a jump.
local STATEMENTS = {
  ISLT = "if not less($A, $D) then $O end",
  ISGE = "if less($A, $D) then $O end",
  ISLE = "if not at_most($A, $D) then $O end",
  ISGT = "if at_most($A, $D) then $O end",
  ISTC = "if $D then $A = $D else $O end",
  ISFC = "if $D then $O else $A = $D end",
  IST = "if not $D then $O end",
  ISF = "if $D then $O end",
  MOV = "$A = $D",
  NOT = "$A = not $D",
  UNM = "$A = operate('__unm', $D, $D)",
  LEN = "$A = length($D)",
  POW = "$A = operate('__pow', $B, $C)",
  CAT = "$A = concatenate($SPAN)",
  KSTR = "$A = $SD",
  KCDATA = "$A = $SD",
  KSHORT = "$A = #D - (#D < 32768 and 0 or 65536)",
  KNUM = "$A = $ND",
  KPRI = "$A = $PD",
  KNIL = "$CLEARED = nil",
  UGET = "$A = get_upvalue(U[#D + 1])",
  UCLO = "$CLOSE $J",
  FNEW = "$A = closure($SD, { $CELLS }, E)",
  TNEW = "$A = new(nil, $SIZE)",
  TDUP = "$A = new($SD, $SIZE)",
  GGET = "$A = get(E, $SD)",
  GSET = "set(E, $SD, $A)",
  TGETV = "$A = get($B, $C, $N)",
  TGETS = "$A = get($B, $SC, $N)",
  TGETB = "$A = get($B, #C, $N)",
  TSETV = "set($B, $C, $A, $N)",
  TSETS = "set($B, $SC, $A, $N)",
  TSETB = "set($B, #C, $A, $N)",
  TSETM = "_ = $ND - 2 ^ 52 if M.n > 1 and _ + M.n > 3 then $A1 = new($A1, _ + M.n) end " -- as LuaJIT grows it
    .. "for i = 1, M.n do $A1[_ + i - 1] = M[i] end",
  CALL = "$TAKE($F($X))",
  CALLM = "$TAKE($F($X))",
  CALLT = "if keeps_line($A) then return results($F($X)) else return $F($X) end",
  ITERC = "$TAKE(callee($A3)($A2, $A1))",
  ITERL = "if $A ~= nil then $A1 = $A $J end",
  VARG = "$TAKE(...)",
  RET = "do return $RESULTS end",
  FORI = "$A, $LAST, $STEP = bounds($A, $LAST, $STEP) $I = $A if not ($GOES_ON) then $J end",
  FORL = "$A = $A + $STEP if $GOES_ON then $I = $A $J end",
  LOOP = "",
  JMP = "$J",
}
for kind, operand in pairs { V = "$D", S = "$SD", N = "$ND", P = "$PD" } do
  STATEMENTS["ISEQ" .. kind] = "if not equal($A, " .. operand .. ") then $O end"
  STATEMENTS["ISNE" .. kind] = "if equal($A, " .. operand .. ") then $O end"
  STATEMENTS["USET" .. kind] = "set_upvalue(U[#A + 1], " .. operand .. ")"
end
for op in ("ADD SUB MUL DIV MOD"):gmatch "%S+" do
  for kind, operands in pairs { VN = "$B, $NC", NV = "$NC, $B", VV = "$B, $C" } do
    STATEMENTS[op .. kind] = ("$A = operate('__%s', %s)"):format(op:lower(), operands)
  end
end
for alias, op in
  ("CALLMT=CALLT ITERN=ITERC ISNEXT=JMP RETM=RET RET0=RET RET1=RET"):gmatch "(%w+)=(%w+)"
do
  STATEMENTS[alias] = STATEMENTS[op]
end

local HOOKS = "get set callee operate concatenate length less at_most equal bounds new closure "
  .. "get_upvalue set_upvalue pack unpack keeps_line results"
local MOST_LOCALS = 100 -- further registers lie in a table
local IS_LOCAL, HAS_WIDE_FRAMES = 0x8000, 8 -- flags of an upvalue and of a dump

---@class Prototype
---@field info table from `jit.util.funcinfo`
---@field code { op: string, A: integer, B: integer, C: integer, D: integer, line: integer }[]
---@field captures integer[] where each upvalue comes from
---@field constants table<integer, any> as `jit.util.funck` numbers them, with a Prototype for a child
---@field gap integer registers between a function and its arguments
---@field make (fun(cells: table[], globals: table): function)?

---Reads a function's prototypes from its dump, which alone says what each closure captures.
---@param fn function
---@return Prototype
local function parse(fn)
  local dump, at = string.dump(fn, true), 5
  local function number()
    local value, scale = 0, 1
    repeat
      local byte = dump:byte(at)
      value, scale, at = value + byte % 128 * scale, scale * 128, at + 1
    until byte < 128
    return value
  end
  local gap = bit.band(number(), HAS_WIDE_FRAMES) ~= 0 and 1 or 0
  local function read(proto)
    local info, constants, captures = util.funcinfo(proto), {}, {}
    for i = -1, -info.gcconsts, -1 do -- children come first
      local constant = util.funck(proto, i)
      constants[i] = type(constant) == "proto" and read(constant) or constant
    end
    for i = 0, info.nconsts - 1 do
      constants[i] = util.funck(proto, i)
    end
    local past = number()
    past, at = past + at, at + 4
    local size = 4 * select(3, number(), number(), number())
    for i = 1, info.upvalues do
      local low, high = dump:byte(at + size + 2 * i - 2, at + size + 2 * i - 1)
      captures[i] = low + 256 * high
    end
    local code = {}
    for pc = 1, size / 4 do
      local op, a, c, b = dump:byte(at + 4 * pc - 4, at + 4 * pc - 1)
      local line = math.max(util.funcinfo(proto, pc).currentline, 1)
      code[pc] = { op = NAMES[op + 1], A = a, B = b, C = c, D = 256 * b + c, line = line }
    end
    at, info.proto = past, nil
    return { info = info, code = code, captures = captures, constants = constants, gap = gap }
  end
  return read(util.funcinfo(fn).proto)
end

---A function that is being written.
---@class Draft
---@field prototype Prototype
---@field is_captured table<integer, boolean> such a register is a cell, which closures share
---@field is_target table<integer, boolean> the instructions that need a label
---@field names table<integer, string> for a message: what each register was last loaded from
local Draft = {}
Draft.__index = Draft

---@param slot integer
---@return string
local function variable(slot) return (slot < MOST_LOCALS and "r%d" or "R[%d]"):format(slot) end

---@param first integer
---@param last integer?
---@param has_more boolean? the last call's results follow
---@return string
function Draft:registers(first, last, has_more)
  local list = {}
  for slot = first, last or first do
    list[#list + 1] = variable(slot) .. (self.is_captured[slot] and "[1]" or "")
  end
  list[#list + 1] = has_more and "unpack(M, 1, M.n)" or nil
  return table.concat(list, ", ")
end

---@param pc integer
---@return string
function Draft:jump(pc)
  self.is_target[pc] = true
  return "goto L" .. pc
end

---The text for each mark in a statement.
---@type table<string, fun(self: Draft, i: table, pc: integer): string>
local MARKS = {
  SC = function(_, i) return ("K[%d]"):format(-1 - i.C) end,
  SD = function(_, i) return ("K[%d]"):format(-1 - i.D) end,
  NC = function(_, i) return ("K[%d]"):format(i.C) end,
  ND = function(_, i) return ("K[%d]"):format(i.D) end,
  PD = function(_, i) return i.D == 0 and "nil" or tostring(i.D == 2) end,
  N = function(self, i) return self.names[i.B] or "nil" end,
  J = function(self, i, pc) return self:jump(pc + 1 + i.D - 0x8000) end,
  O = function(self, _, pc) return self:jump(pc + 2) end,
  SIZE = function(self, i, pc) -- of a constructor's list, which decides the length of one with gaps
    if i.op == "TNEW" then return tostring(math.max(i.D % 2048 - 1, 0)) end
    local code, size = self.prototype.code, #self.prototype.constants[-1 - i.D]
    for at = pc + 1, #code do
      local each = code[at]
      if each.op == "TSETB" and each.B == i.A then size = math.max(size, each.C) end
      if each.A == i.A and not each.op:find "^TSET" then break end
    end
    return tostring(size)
  end,
  SPAN = function(self, i) return self:registers(i.B, i.C) end,
  CLEARED = function(self, i) return self:registers(i.A, i.D) end,
  F = function(self, i) return ("callee(%s, %s)"):format(self:registers(i.A), self.names[i.A]) end,
  X = function(self, i)
    local before, has_more = i.A + self.prototype.gap, i.op:find "M" ~= nil
    return self:registers(before + 1, before + i.C - (has_more and 0 or 1), has_more)
  end,
  RESULTS = function(self, i)
    return self:registers(i.A, i.A + i.D - (i.op == "RETM" and 1 or 2), i.op == "RETM")
  end,
  TAKE = function(self, i)
    if i.B == 0 then return "M = pack" end
    return (i.B == 1 and "_" or self:registers(i.A, i.A + i.B - 2)) .. " = pass"
  end,
  GOES_ON = function(self, i)
    local at, last, step = self:registers(i.A), self:registers(i.A + 1), self:registers(i.A + 2)
    return ("%s >= 0 and %s <= %s or %s < 0 and %s >= %s"):format(step, at, last, step, at, last)
  end,
  CLOSE = function(self, i)
    local text = ""
    for slot in pairs(self.is_captured) do
      if slot >= i.A then
        text = ("%s%s = { %s } "):format(text, variable(slot), self:registers(slot))
      end
    end
    return text
  end,
  CELLS = function(self, i)
    local cells = {}
    for k, from in ipairs(self.prototype.constants[-1 - i.D].captures) do
      cells[k] = from >= IS_LOCAL and variable(from % 256) or ("U[%d]"):format(from + 1)
    end
    return table.concat(cells, ", ")
  end,
}
for mark, offset in pairs { A = 0, A1 = -1, A2 = -2, A3 = -3, LAST = 1, STEP = 2, I = 3 } do
  MARKS[mark] = function(self, i) return self:registers(i.A + offset) end
end
for mark in ("BCD"):gmatch "." do
  MARKS[mark] = function(self, i) return self:registers(i[mark]) end
end

---@param pc integer
---@return string
function Draft:statement(pc)
  local i, constants = self.prototype.code[pc], self.prototype.constants
  local text = assert(STATEMENTS[i.op], "compile does not know this LuaJIT's bytecode")
    :gsub("#(%u)", i)
    :gsub("%$([%u%d_]+)", function(mark) return MARKS[mark](self, i, pc) end)
    :gsub(" = pass%((.*)%)$", " = %1")
  local name = i.op == "GGET" and ("global '%s'"):format(constants[-1 - i.D])
    or i.op == "TGETS" and ("field '%s'"):format(constants[-1 - i.C])
  self.names[i.A] = name and ("%q"):format((name:gsub("%c", " "))) or nil
  return text .. ";"
end

---Statements stand on their own lines, and jump to the next where that is on another.
---@param prototype Prototype
---@return string
local function source_of(prototype)
  local code, info = prototype.code, prototype.info
  local self =
    setmetatable({ prototype = prototype, is_captured = {}, is_target = {}, names = {} }, Draft)
  for _, i in ipairs(code) do
    for _, from in ipairs(i.op == "FNEW" and prototype.constants[-1 - i.D].captures or {}) do
      if from >= IS_LOCAL then self.is_captured[from % 256] = true end
    end
  end
  local parameters, locals, start, statements = {}, { "R", "M", "_" }, self:jump(1), {}
  for slot = 0, math.min(info.stackslots, MOST_LOCALS) - 1 do
    table.insert(slot < info.params and parameters or locals, variable(slot))
  end
  parameters[#parameters + 1] = info.isvararg and "..." or nil
  for slot in pairs(self.is_captured) do
    start = ("%s = { %s } %s"):format(variable(slot), variable(slot), start)
  end
  for pc, i in ipairs(code) do
    local leaves = code[pc + 1] and code[pc + 1].line ~= i.line
    statements[pc] = (self:statement(pc) .. (leaves and self:jump(pc + 1) or "")):gsub("^;", "")
  end
  local lines = {
    ("local K, %s = ... return function(U, E) return function(%s) local %s = %s %s "):format(
      HOOKS:gsub(" ", ", "),
      table.concat(parameters, ", "),
      table.concat(locals, ", "),
      info.stackslots > MOST_LOCALS and "{}" or "nil",
      start
    ),
  }
  for pc, i in ipairs(code) do
    for line = #lines + 1, i.line do
      lines[line] = ""
    end
    local label = self.is_target[pc] and ("::L%d:: "):format(pc) or ""
    lines[i.line] = lines[i.line] .. label .. statements[pc] .. " "
  end
  return table.concat(lines, "\n") .. " end end"
end

local translate = {}

---@type table<any, Prototype>
local parsed = setmetatable({}, { __mode = "k" })

---@param fn function written in Lua
---@return Prototype
function translate.prototype(fn)
  local proto = util.funcinfo(fn).proto
  parsed[proto] = parsed[proto] or parse(fn)
  return parsed[proto]
end

---@param prototype Prototype
---@param hooks table<string, function> those in `HOOKS`; the same in every call
---@param cells table[] one for each upvalue. A twin's own are `{ value }`.
---@param globals table
---@return function? nil if Lua cannot hold so large a function
function translate.twin(prototype, hooks, cells, globals)
  if not prototype.make then
    local chunk, list = loadstring(source_of(prototype), prototype.info.source), {}
    if not chunk then return end
    for name in HOOKS:gmatch "%S+" do
      list[#list + 1] = hooks[name]
    end
    jit.off(chunk, true)
    prototype.make = chunk(prototype.constants, unpack(list))
  end
  return setfenv(prototype.make(cells, globals), globals)
end

return translate
