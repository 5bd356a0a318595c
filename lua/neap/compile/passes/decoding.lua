-- Has a decoding step of attention make its own queries, and the key and value that it appends,
-- where a generated kernel would make each head as one row: by a norm and a rotation, say.
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---The places among a step's inputs; see src/ops/attention.h.
local QUERY, KEYS, MASK, PAGES, NEW_KEY, NEW_VALUE = 1, 2, 5, 6, 7, 8
local MADE = { QUERY, NEW_KEY, NEW_VALUE }
local WIDEST = 256

---A kernel with a row for each head of each sequence, which stores that head in one or more pieces.
---@class HeadMaker
---@field body Kernel
---@field heads integer of a sequence
---@field shifts integer[] where in the head each of the stores starts
---@field sources Step[] whose work it does

---@class DecodingHole
---@field makers HeadMaker[] of the queries, and then of any new keys and values
---@field inputs View[] what they load, which follow the step's own inputs
---@field is_fixed table<Buffer, boolean> of those: no earlier step writes it
---@field is_early boolean no earlier step writes the cache, or says which of it is used

---@param x View [B, H, 1, D]
---@param k Kernel
---@return Index where the row's head starts, plus the column
local function place_in(x, k)
  local batch, head = index.div(k.row, x.shape[2]), index.mod(k.row, x.shape[2])
  local start = index.add(index.scale(batch, x.stride[1]), index.scale(head, x.stride[2]))
  return index.add(index.shift(start, x.offset), k.column)
end

---@param x View
---@return HeadMaker that only loads it
local function loader(x)
  local k = kernel.new(x.shape[1] * x.shape[2], x.shape[4])
  local at = place_in(x, k)
  k:store { buffer = x.buffer, dtype = x.dtype, index = at, value = k:load(x.buffer, x.dtype, at) }
  return { body = k, heads = x.shape[2], shifts = { 0 }, sources = {} }
end

---@param x View
---@param k Kernel
---@return integer[]? shifts if each store is to a stretch of the row's head of `x`
local function shifts_of(x, k)
  local start, shifts = place_in(x, k), {}
  for i, store in ipairs(k.stores) do
    shifts[i] = store.index.constant - start.constant
    if store.id or store.is_per_row or store.index.key ~= index.shift(start, shifts[i]).key then
      return
    end
  end
  return shifts
end

---The part of a kernel that stores to `x`, with a row for each head, sequence after sequence.
---@param x View
---@param body Kernel
---@return Kernel?
local function part_for(x, body)
  local part, batch, heads = kernel.new(body.rows, body.columns), x.shape[1], x.shape[2]
  part:include(body, {})
  local stores, columns = part.stores, body.rows * body.columns / (batch * heads)
  part.stores = {}
  for _, store in ipairs(stores) do
    if store.buffer == x.buffer then part:store(store) end
  end
  if body.span or columns % 1 ~= 0 or part:works_by_row() and body.columns ~= columns then
    return
  end
  part = part:reshaped(columns)
  if shifts_of(x, part) then return part end
  local turned = kernel.new(part.rows, columns)
  local head, sequence = index.mod(turned.row, heads), index.div(turned.row, heads)
  turned:include(part, { row = index.add(index.scale(head, batch), sequence) })
  return turned
end

---@param x View
---@param sources Step[] generated ones
---@return HeadMaker? if they fill each head of `x`, in stretches of one width
local function maker_from(x, sources)
  local k, is_filled = nil, {}
  for _, source in ipairs(sources) do
    local part = part_for(x, assert(source.body))
    if not part or k and k.columns ~= part.columns then return end
    k = k or kernel.new(part.rows, part.columns)
    k:include(part, {})
  end
  local shifts = k and shifts_of(x, k)
  if not (k and shifts) or #shifts * k.columns ~= x.shape[4] then return end
  for _, shift in ipairs(shifts) do
    is_filled[shift] = true
  end
  for shift = 0, x.shape[4] - 1, k.columns do
    if not is_filled[shift] then return end
  end
  return { body = k, heads = x.shape[2], shifts = shifts, sources = sources }
end

---Whether no step after `from`, up to `to`, changes what the kernel at `from` loads.
---@param steps Step[]
---@param from integer
---@param to integer
---@return boolean
local function can_wait(steps, from, to)
  local loads = {}
  for _, v in ipairs(assert(steps[from].body):live()) do
    loads[#loads + 1] = v.buffer and view.of(v.buffer)
  end
  local span = table.move(steps, from, to, 1, {})
  span[1] = { inputs = loads }
  return step.can_wait(span, 1, #span + 1)
end

---The generated steps that write an input of the step at `at`, if nothing else uses it, and they
---can wait until then.
---@param steps Step[]
---@param uses Use[] of its buffer
---@param at integer
---@return Step[]?
local function sources_of(steps, uses, at)
  local sources, buffer = {}, uses[1].view.buffer
  if uses[#uses].at ~= at or not view.is_private(buffer) then return end
  for i = 1, #uses - 1 do
    local use = uses[i]
    if not (use.writes and use.step.body) or use.step.waits[1] then return end
    if not can_wait(steps, use.at, at) then return end
    sources[i] = use.step
  end
  return sources
end

---@param s Step
---@param makers table<integer, HeadMaker> by input
---@param parts Step[] that they come from
---@return Step
local function with_hole(s, makers, parts)
  parts[#parts + 1] = s
  local joined, hole, loads = generated.standing_for(parts), { makers = {} }, {}
  joined.op, joined.kernel, joined.compute, joined.bytes = s.op, s.kernel, s.compute, nil
  joined.attrs, joined.outputs[1] = { unpack(s.attrs) }, view.copy(s.outputs[1])
  joined.parts, joined.decoding, joined.passed = parts, hole, {}
  for i, v in ipairs(s.inputs) do
    joined.inputs[i] = v and view.copy(v)
    if v then joined.inputs[i].is_written = v.is_written end
  end
  local operands = joined.inputs --[[@as (View|false)[] ]]
  for _, i in ipairs(MADE) do
    local x = s.inputs[i]
    if not x then break end
    local maker = makers[i] or loader(x)
    joined.passed[#joined.passed + 1] = makers[i] and x.buffer
    operands[i], hole.makers[#hole.makers + 1] = false, maker
    for _, v in ipairs(maker.body:live()) do
      if v.buffer and not loads[v.buffer] then
        loads[v.buffer], loads[#loads + 1] = true, view.of(v.buffer)
      end
    end
  end
  hole.inputs = loads
  table.move(loads, 1, #loads, #joined.inputs + 1, joined.inputs)
  return joined
end

---@param s Step with a hole
---@param uses table<Buffer, Use[]>
---@param at integer
local function find_fixed(s, uses, at)
  local hole = assert(s.decoding)
  local function is_fixed(v)
    for _, use in ipairs(v and uses[v.buffer] or {}) do
      if use.writes and use.at < at then return false end
    end
    return true
  end
  hole.is_fixed, hole.is_early = {}, true
  for i = KEYS, hole.makers[2] and PAGES or MASK do
    hole.is_early = hole.is_early and is_fixed(s.inputs[i])
  end
  for _, v in ipairs(hole.inputs) do
    hole.is_fixed[v.buffer] = is_fixed(v)
  end
end

---Whether the steps of some makers write only what those make, and load none of it.
---@param makers table<integer, HeadMaker>
---@return boolean
local function are_closed(makers)
  local is_made = {}
  for _, maker in pairs(makers) do
    is_made[maker.body.stores[1].buffer] = true
  end
  for _, maker in pairs(makers) do
    for _, source in ipairs(maker.sources) do
      for _, each in ipairs(assert(source.body):indexed()) do
        if each.buffer and (each.value ~= nil) ~= (is_made[each.buffer] == true) then
          return false
        end
      end
    end
  end
  return true
end

---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param at integer
---@return Step
local function join(steps, uses, at)
  local s, makers, parts, is_part = steps[at], {}, {}, {}
  for _, i in ipairs(MADE) do
    local sources = s.inputs[i] and sources_of(steps, uses[s.inputs[i].buffer], at)
    makers[i] = sources and maker_from(s.inputs[i], sources) or nil
  end
  makers = are_closed(makers) and makers or {}
  for _, i in ipairs(MADE) do
    for _, source in ipairs(makers[i] and makers[i].sources or {}) do
      parts[#parts + 1], is_part[source] = not is_part[source] and source or nil, true
    end
  end
  local joined = with_hole(s, makers, parts)
  find_fixed(joined, uses, at)
  return joined
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  local uses, gone, all = step.uses_on_demand(steps), {}, {}
  for at, s in ipairs(steps) do
    local target = s.kernel == "attention_step" and s.compute == "float32" and target_of(s)
    local width = target and target.capability and s.outputs[1].shape[4]
    local fits = width and width % 8 == 0 and width <= WIDEST and width == s.inputs[QUERY].shape[4]
    all[at] = fits and join(steps, uses, at) or s
    for _, part in ipairs(fits and all[at].parts or {}) do
      gone[part] = true
    end
  end
  return step.without(all, gone)
end
