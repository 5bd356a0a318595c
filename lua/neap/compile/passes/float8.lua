-- Generated CUDA has no float8, and a GEMM takes float8 operands by casting them to bfloat16. So a
-- float8_e4m3 tensor that is only ever cast back is held in bfloat16 instead, and rounded by
-- arithmetic, which fuses with its neighbours. The values are the same.
local formula = require "neap.compile.ir.formula"
local simplify = require "neap.compile.passes.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local SPLITTER = 2 ^ 20 + 1 -- Veltkamp's, which leaves 4 of a float32's 24 bits
local LEAST, LEAST_NORMAL = 2 ^ -9, 2 ^ -6
local LAST_IN_RANGE = 464 -- what rounds to 448; past it is NaN

---@param f Expansion
---@param out View
---@param x Term
local function round(f, out, x)
  local size, lifted = f:op("abs", x), x * SPLITTER
  local normal = f:op("where", f:op("le", size, LAST_IN_RANGE), lifted - (lifted - x), 0 / 0)
  local subnormal = f:op("round", x * (1 / LEAST)) * LEAST
  f:into(out, "where", f:op("lt", size, LEAST_NORMAL), subnormal, normal)
end

---@param uses Use[] of a buffer
---@return boolean
local function is_only_cast_back(uses)
  for i, use in ipairs(uses) do
    local s = use.step
    local other = step.is_copy(s) and (i == 1 and s.inputs[1] or s.outputs[1])
    if not other or use.view.dtype ~= "float8_e4m3" or other.dtype:find "^float8" then
      return false
    end
  end
  return uses[1].step.compute == "float32" and simplify.is_written_once(uses)
end

---Whether the readers of a copy's output could read its input's buffer in the same places.
---@param uses table<Buffer, Use[]>
---@param copy Step
---@return boolean
local function is_needless(uses, copy)
  local from, to = copy.inputs[1], copy.outputs[1]
  return from.dtype == to.dtype
    and view.covers(from)
    and view.are_alike(from, to)
    and simplify.is_written_once(uses[to.buffer])
end

---@param uses table<Buffer, Use[]>
---@param buffer Buffer
---@param gone table<Step, boolean> gets the casts that are no longer needed
local function widen(uses, buffer, gone)
  local wide = view.new(buffer.device, "bfloat16", { buffer.count }).buffer
  for _, use in ipairs(uses[buffer]) do
    use.view.buffer, use.view.dtype = wide, "bfloat16"
    if use.reads and is_needless(uses, use.step) then
      step.move_uses(uses[use.step.outputs[1].buffer], wide)
      gone[use.step] = true
    end
  end
end

---@param steps Step[]
---@param target_of fun(device: string): Target
---@return Step[]
return function(steps, target_of)
  local uses, gone, result = step.uses_on_demand(steps), {}, {}
  for _, s in ipairs(steps) do
    local out = s.outputs[1]
    local is_rounding = out
      and out.dtype == "float8_e4m3"
      and step.is_copy(s)
      and view.count(out) > 0
    if
      is_rounding
      and target_of(s.device).takes_formulas
      and is_only_cast_back(uses[out.buffer])
    then
      widen(uses, out.buffer, gone)
      local f = formula(result, s)
      round(f, out, f:operand(s.inputs[1]))
    elseif not gone[s] then
      result[#result + 1] = s
    end
  end
  return result
end
