-- Joins GEMMs and the generated kernels beside them, where a template has a hole for such a kernel.
local dtype = require "neap.base.dtype"
local gemm = require "neap.compile.codegen.gemm"
local gemv = require "neap.compile.codegen.gemv"
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local step = require "neap.compile.ir.step"
local thin_gemm = require "neap.compile.codegen.thin_gemm"
local view = require "neap.compile.ir.view"

-- cuBLASLt is faster with a large weight that can neither be read early nor be found in the cache.
local LARGEST_LATE, FEW_USES = 2 ^ 20, 4

---Steps are known by their first places, and some have since moved to another's.
---@class Joining
---@field steps Step[]
---@field uses table<Buffer, Use[]>
---@field needs integer[][]
---@field needed_by integer[][]
---@field place integer[]
---@field joined table<integer, Step|false> what runs at a place now
---@field last_write table<Buffer, integer> before the step in hand
---@field thin_at table<integer, { at: integer, b: View }> the thin GEMM that runs at a place now
local Joining = {}
Joining.__index = Joining

---Where two steps can run as one, if nothing has to come between them.
---@param first integer
---@param second integer
---@return integer?
function Joining:meeting_place(first, second)
  if self.joined[first] ~= nil or self.joined[second] ~= nil then return end
  local can_hoist, can_sink = true, true
  for _, need in ipairs(self.needs[second]) do
    can_hoist = can_hoist and self.place[need] <= first
  end
  for _, user in ipairs(self.needed_by[first]) do
    can_sink = can_sink and self.place[user] >= second
  end
  return can_hoist and first or can_sink and second or nil
end

---Whether a buffer is for these two steps alone.
---@param buffer Buffer
---@param first integer
---@param second integer
---@return boolean
function Joining:is_only_for(buffer, first, second)
  for _, use in ipairs(self.uses[buffer]) do
    if use.at ~= first and use.at ~= second then return false end
  end
  return view.is_private(buffer)
end

---The step of a template. The buffer `inside` never reaches memory.
---@param product Step
---@param k Kernel
---@param parts Step[] what it means
---@param inside Buffer?
---@return Step
local function joined_step(product, k, parts, inside)
  local s, own = generated.standing_for(parts), generated.step(k, parts)
  for _, v in ipairs(own.inputs) do
    s.inputs[#s.inputs + 1] = v.buffer ~= inside and v or nil
  end
  step.each_view(product, function(v, _, writes)
    local operand = v.buffer ~= inside and view.copy(v) or nil
    if operand then
      s.inputs[#s.inputs + 1], operand.is_written = operand, writes
    end
  end)
  for _, part in ipairs(parts) do
    for _, v in ipairs(part.waits or {}) do
      s.inputs[#s.inputs + 1] = view.copy(v)
    end
  end
  local out, a = product.outputs[1], product.inputs[1]
  local depth = a.shape[#a.shape]
  s.parts, s.culprit, s.inside, s.operations =
    parts, own.culprit, inside, 2 * view.count(out) * depth
  s.bytes = own.bytes + (view.count(a) - view.count(out)) * dtype.size[a.dtype]
  for i = 2, product.kernel == "matmul" and 2 or #product.inputs do
    local v = product.inputs[i]
    s.bytes = s.bytes + (v and view.count(v) * dtype.size[v.dtype] or 0)
  end
  s.name = step.gemm_name(product, s.name:sub(1, 36))
  return s
end

---@param s Step
---@param first integer
---@param second integer
---@param at integer
function Joining:replace(s, first, second, at)
  self.joined[first], self.joined[second], self.place[first], self.place[second] =
    false, false, at, at
  self.joined[at] = s
end

---@param s Step
---@param k Kernel
---@return boolean
local function writes_an_input(s, k)
  for _, store in ipairs(k.stores) do
    for _, input in ipairs(s.inputs) do
      if input and input.buffer == store.buffer then return true end
    end
  end
  return false
end

---Joins a GEMM and the first reader of its result that `fit` makes an epilogue of.
---@param at integer
---@param g Gemm
---@param fit fun(g: any, k: Kernel, reader: integer): Kernel?
---@return Step? joined with no section yet
---@return Kernel? epilogue which also stores the result, if others need that
function Joining:add_epilogue(at, g, fit)
  local out = g.step.outputs[1]
  for _, use in ipairs(view.covers(out) and self.uses[out.buffer] or {}) do
    local body = use.at > at and use.step.body
    local place = body and not writes_an_input(g.step, body) and self:meeting_place(at, use.at)
    local k = body and place and fit(g, body, use.at)
    if k and place then
      local whole, is_inside =
        kernel.new(k.rows, k.columns), self:is_only_for(out.buffer, at, use.at)
      whole:include(k, {})
      for first = 0, is_inside and -1 or g.columns - k.columns, k.columns do
        local where = index.add(index.scale(k.row, g.columns), index.shift(k.column, first))
        local value = whole:load(out.buffer, out.dtype, where)
        whole:store { buffer = out.buffer, dtype = out.dtype, index = where, value = value }
      end
      local s = joined_step(g.step, whole, { g.step, use.step }, is_inside and out.buffer or nil)
      self:replace(s, at, use.at, place)
      return s, whole
    end
  end
end

---Whether a thin GEMM's matrix has its values before the step can start: no earlier step writes it,
---or the step follows another such GEMM that has waited for the last write.
---@param at integer
---@param b View
---@return boolean
function Joining:is_settled(at, b)
  local written = self.last_write[b.buffer]
  for _, need in ipairs(written and self.needs[at] or {}) do
    local earlier = self.thin_at[self.place[need]]
    if earlier and written < earlier.at and view.are_same(earlier.b, b) then return true end
  end
  return not written
end

---@param at integer
---@param g ThinGemm
function Joining:add_thin_gemm(at, g)
  local is_settled, recurs = self:is_settled(at, g.b), #self.uses[g.b.buffer] > FEW_USES
  if not (is_settled or recurs) and view.count(g.b) > LARGEST_LATE then return end
  -- Of several GEMMs that a kernel reads, the last is the one that the next step waits for.
  local s, k = self:add_epilogue(at, g, function(_, body, reader)
    for _, need in ipairs(self.needs[reader]) do
      if need > at and self.steps[need].kernel == "matmul" then return end
    end
    return thin_gemm.epilogue(g, body)
  end)
  if not (s and k) then return end
  s.section = thin_gemm.section(g, s, k, is_settled)
  self.thin_at[self.place[at]] = { at = at, b = g.b }
end

---@param at integer
---@param g Gemv
---@return GemvHoles
function Joining:add_prologue(at, g)
  local x, first, k, place = g.step.inputs[1], at, nil, nil
  for _, need in ipairs(self.needs[at]) do
    local body = not k and self.steps[need].body
    place = body and self:meeting_place(need, at) or k and place
    if body and place then
      k, first = gemv.prologue(g, body), need
    end
  end
  local whole = kernel.new(g.rows, g.depth)
  local where, is_inside =
    gemv.place_of_vector(g, whole), k and self:is_only_for(x.buffer, first, at)
  whole:store {
    buffer = x.buffer,
    dtype = x.dtype,
    index = where,
    value = whole:load(x.buffer, x.dtype, where),
  }
  if k then whole:include(k, {}) end
  local s = joined_step(
    g.step,
    whole,
    { k and self.steps[first] or g.step, k and g.step },
    is_inside and x.buffer or nil
  )
  if not k then s.inputs[1].is_written = nil end
  g.has_prologue = k ~= nil
  self:replace(s, k and first or at, at, k and place or at)
  return { step = s, prologue = whole, keeps_vector = k ~= nil and not is_inside }
end

---The only reader of a GEMV's result as its epilogue, if it can run where the GEMV now does.
---@param at integer
---@param g Gemv
---@param s Step the GEMV with its prologue
---@return Step? after
---@return Gemv?
function Joining:find_gemv_epilogue(at, g, s)
  local out, uses = g.step.outputs[1], self.uses[g.step.outputs[1].buffer]
  local user = uses[#uses]
  if user.at == at or not user.step.body or self.joined[user.at] ~= nil then return end
  if not (view.covers(out) and self:is_only_for(out.buffer, at, user.at)) then return end
  for _, need in ipairs(self.needs[user.at]) do
    if self.place[need] > self.place[at] then return end
  end
  local k, joined = gemv.epilogue(g, user.step.body, s)
  if not k then return end
  self.joined[user.at], self.place[user.at] = false, self.place[at]
  return generated.step(k, { user.step }, user.step.waits), joined
end

---@param at integer
---@param g Gemv
---@param is_fixed fun(buffer: Buffer): boolean
function Joining:add_gemv(at, g, is_fixed)
  local holes, out = self:add_prologue(at, g), g.step.outputs[1]
  local s, after, joined = holes.step, self:find_gemv_epilogue(at, g, holes.step)
  if after then
    s, holes.after = generated.bundle { s, after }, after
    local inputs = s.inputs
    s.inputs, s.inside, s.operations = {}, out.buffer, holes.step.operations
    for _, v in ipairs(inputs) do
      s.inputs[#s.inputs + 1] = v.buffer ~= out.buffer and v or nil
    end
    s.name, self.joined[self.place[at]] = step.gemm_name(g.step, s.name:sub(1, 36)), s
  end
  s.section = gemv.section(joined or g, holes, is_fixed)
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  local self = setmetatable({ steps = steps, needed_by = {}, place = {}, joined = {} }, Joining)
  self.uses, self.needs = step.uses(steps), step.dependencies(steps)
  self.last_write, self.thin_at = {}, {}
  local is_written, result = {}, {}
  for at, s in ipairs(steps) do
    self.place[at], self.needed_by[at] = at, {}
    for _, need in ipairs(self.needs[at]) do
      table.insert(self.needed_by[need], at)
    end
    step.each_view(
      s,
      function(v, _, writes) is_written[v.buffer] = is_written[v.buffer] or writes end
    )
  end
  local function is_fixed(buffer) return not is_written[buffer] end
  local few_rows, later = {}, nil
  for at = #steps, 1, -1 do
    local s = steps[at]
    local target = (s.kernel == "matmul" or s.kernel == "quantized_linear") and target_of(s)
    few_rows[at] = target and gemv.of(s, target)
    if few_rows[at] then
      few_rows[at].next, later = later, few_rows[at]
    end
  end
  for at, s in ipairs(steps) do
    local target = s.kernel == "matmul" and not few_rows[at] and target_of(s)
    local thin = target and thin_gemm.of(s, target)
    local large = target and gemm.of(s, target)
    if few_rows[at] then self:add_gemv(at, few_rows[at], is_fixed) end
    if thin then self:add_thin_gemm(at, thin) end
    if target and large then
      local joined, k = self:add_epilogue(at, large, gemm.epilogue)
      if joined and k then joined.section = gemm.section(large, joined, k, target) end
    end
    step.each_view(s, function(v, _, writes)
      if writes then self.last_write[v.buffer] = at end
    end)
  end
  for at, s in ipairs(steps) do
    result[#result + 1] = self.joined[at] == nil and s or self.joined[at] or nil
  end
  return result
end
