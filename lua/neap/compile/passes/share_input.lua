-- Makes one GEMM of several that share an input, if their weights lie one after another, as
-- `concatenate` and `roundings` leave them. It comes after `build`, when it is known how long each result is kept.
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local NEAR = 24 -- steps
local IS_LINEAR = { linear = true, scaled_linear = true }
local READS_ANY_ROWS = { attention = true, attention_backward = true }

---Where a result now lies.
---@alias Part { buffer: Buffer, first: integer, width: integer, pitch: integer }

---Whether a GEMM's result could be some columns of a wider one.
---@param uses table<Buffer, Use[]>
---@param s Step
---@return boolean
local function can_join(uses, s)
  local a, b, out = s.inputs[1], s.inputs[2], s.outputs[1]
  if not IS_LINEAR[s.op] or s.inputs[3] or s.accumulates or s.attrs[1] ~= 1 or #b.shape ~= 2 then
    return false
  end
  if
    not (
      (b.buffer.is_input or s.op == "scaled_linear")
      and view.count(b) < b.buffer.count
      and view.is_contiguous(b)
      and b.shape[1] % 64 == 0
    )
  then
    return false
  end
  for i, use in ipairs(uses[out.buffer]) do
    local takes_rows = READS_ANY_ROWS[use.step.kernel] and view.keeps_to_rows(use.view, b.shape[1])
    if
      i > 1
      and (
        use.writes
        or not (takes_rows or use.step.body and not use.step.culprit and not use.step.waits[1])
      )
    then
      return false
    end
  end
  return uses[out.buffer][1].step == s
    and view.is_private(out.buffer)
    and view.covers(out)
    and out.dtype == (s.op == "linear" and a.dtype or "bfloat16")
end

---The GEMMs from `at` on that share its input, by their weights' places.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param at integer
---@return Step[]
local function family_at(steps, uses, at)
  local a, weights, family, is_written = steps[at].inputs[1], steps[at].inputs[2].buffer, {}, false
  local function note(v, _, writes)
    is_written = is_written or writes and (v.buffer == a.buffer or v.buffer == weights)
  end
  for later = at, math.min(at + NEAR, #steps) do
    local s = steps[later]
    local shares = IS_LINEAR[s.op]
      and s.inputs[2].buffer == weights
      and view.are_same(s.inputs[1], a)
    family[#family + 1] = shares and not is_written and can_join(uses, s) and s or nil
    step.each_view(s, note)
  end
  table.sort(family, function(x, y) return x.inputs[2].offset < y.inputs[2].offset end)
  return family
end

---Whether one GEMM is better. No result must keep the others' memory in use, and a wide one is better
---off with an epilogue of its own, unless it is one of a pair.
---@param family Step[]
---@param uses table<Buffer, Use[]>
---@return boolean
local function pays(family, uses)
  local soonest, latest, is_pair =
    math.huge, 0, #family == 2 and family[1].inputs[2].shape[1] == family[2].inputs[2].shape[1]
  for i, s in ipairs(family) do
    local b, before, list = s.inputs[2], (family[i - 1] or s).inputs[2], uses[s.outputs[1].buffer]
    if
      i > 1 and b.offset ~= before.offset + view.count(before)
      or b.shape[1] > 2 * b.shape[2] and not is_pair
    then
      return false
    end
    soonest, latest = math.min(soonest, list[#list].at), math.max(latest, list[#list].at)
  end
  return #family > 1 and latest - soonest <= NEAR
end

---@param family Step[]
---@param uses table<Buffer, Use[]>
---@param parts table<Buffer, Part> gets its results
---@return Step
local function join(family, uses, parts)
  local first, pitch, done = family[1], 0, 0
  for _, s in ipairs(family) do
    pitch = pitch + s.inputs[2].shape[1]
  end
  local shape, b = { unpack(first.outputs[1].shape) }, first.inputs[2]
  shape[#shape] = pitch
  local out = view.new(first.device, first.outputs[1].dtype, shape)
  for _, s in ipairs(family) do
    local width, old = s.inputs[2].shape[1], s.outputs[1].buffer
    for _, use in ipairs(uses[old]) do
      if READS_ANY_ROWS[use.step.kernel] then
        step.lengthen_rows(use, width, pitch)
        use.view.buffer, use.view.offset = out.buffer, use.view.offset + done
      end
    end
    parts[old], done =
      { buffer = out.buffer, first = done, width = width, pitch = pitch }, done + width
  end
  first.lines = generated.standing_for(family).lines
  first.inputs[2], first.outputs[1] = view.of(b.buffer, { pitch, b.shape[2] }, b.offset), out
  local units = first.inputs[5]
  if units then first.inputs[5] = view.of(units.buffer, { pitch, 1 }, units.offset) end
  return first
end

---A generated step that loads the parts from where they now lie.
---@param s Step
---@param parts table<Buffer, Part>
---@return Step
local function reading(s, parts)
  local is_moved = false
  for _, v in ipairs(s.inputs) do
    is_moved = is_moved or parts[v.buffer] ~= nil
  end
  if not is_moved then return s end
  local k = kernel.new(s.body.rows, s.body.columns)
  k:include(assert(s.body), {}, function(v, at)
    local part = parts[v.buffer]
    if not part then return end
    local rows = index.scale(index.div(at, part.width), part.pitch)
    return k:load(
      part.buffer,
      v.dtype,
      index.add(rows, index.shift(index.mod(at, part.width), part.first))
    )
  end)
  return generated.step(k, { s })
end

---@param steps Step[]
---@return Step[]
return function(steps)
  local uses, parts, is_joined, result = step.uses_on_demand(steps), {}, {}, {}
  for at, s in ipairs(steps) do
    local family = not is_joined[s]
      and IS_LINEAR[s.op]
      and can_join(uses, s)
      and family_at(steps, uses, at)
    if family and pays(family, uses) then
      for _, member in ipairs(family) do
        is_joined[member] = true
      end
      result[#result + 1] = join(family, uses, parts)
    elseif not is_joined[s] then
      result[#result + 1] = s.body and reading(s, parts) or s
    end
  end
  return result
end
