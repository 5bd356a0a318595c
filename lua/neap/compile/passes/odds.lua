-- Spares cross-entropy its pass over the logits, where a GEMM makes them and GEMMs take their gradient.
--
-- The first GEMM stores each class's odds, exp(logit - reference), and sums them by tile. A row's
-- reference is its target's logit, which one dot product gives beforehand. With minus the others' sum
-- in the target's place, a row of odds is its gradient but for one factor, and the GEMMs of backward
-- take that on their small operand or result. Where odds grow too long, the GEMM raises the row's
-- reference to its largest logit, and a second launch makes those bands of rows again.
local formula = require "neap.compile.ir.formula"
local simplify = require "neap.compile.passes.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local EACH_LOSS, MEAN_LOSS = 0, 1 -- see src/ops/variants.h
local LEAST_WIDENING = 8 -- classes for each feature; with fewer, the work on the features is no less

---A GEMM, its loss and that loss's gradient, and what the steps that replace them share.
---@class Head
---@field product Gemm
---@field loss Step
---@field backward Step
---@field users Use[] of the logits' gradient
---@field tile integer columns
---@field is_counted Term for each row, as are the next two
---@field total Term of the odds
---@field factor Term from odds to gradients
---@field weight Term|number of each row's loss
---@field odds View
local Head = {}
Head.__index = Head

---@param v View
---@return View with one row for each of the logits'
function Head:per_row(v) return view.of(v.buffer, { self.product.rows, 1 }, v.offset) end

---@param v View of the logits or their gradient
---@param columns integer
---@return boolean
local function has_rows(v, columns)
  return view.covers(v) and view.is_contiguous(v) and v.shape[#v.shape] == columns
end

---Which operand of a GEMM can take the factors of the gradient's rows, with 0 for its result.
---@param use Use
---@param g Gemm
---@return integer?
local function side_for(use, g)
  local s, v = use.step, use.view
  local a, b = s.inputs[1], s.inputs[2]
  if s.op ~= "matmul" or s.inputs[3] or s.accumulates or #b.shape ~= 2 or a.buffer == b.buffer then
    return
  end
  if v == a and has_rows(a, g.columns) then return view.is_contiguous(s.outputs[1]) and 0 or nil end
  if v == b and has_rows(b, g.columns) then return #a.shape == 2 and 1 or nil end
  local is_transposed = #a.shape == 2 and a.shape[1] == g.columns and a.stride[1] == 1
  return v == a and view.covers(a) and is_transposed and 2 or nil
end

---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param loss Step
---@param target Target
---@return Head?
local function head_of(steps, uses, loss, target)
  local logits, stats = uses[loss.inputs[1].buffer], uses[loss.outputs[2].buffer]
  if #logits ~= 3 or #stats ~= 2 or not view.is_private(loss.outputs[2].buffer) then return end
  local maker, backward = logits[1].step, logits[3].step
  if maker.kernel ~= "matmul" or not simplify.is_written_once(logits) then return end
  if backward.op ~= "cross_entropy_backward" or stats[2].step ~= backward then return end
  local gemm = require "neap.compile.codegen.gemm"
  local g, gradient = gemm.of(maker, target), uses[backward.outputs[1].buffer]
  if not g or g.is_down or g.columns % 8 ~= 0 or g.columns < LEAST_WIDENING * g.depth then
    return
  end
  for _, use in ipairs { logits[1], logits[2], logits[3], gradient[1] } do
    if not has_rows(use.view, g.columns) then return end
  end
  if
    not (simplify.is_written_once(gradient) and step.can_wait(steps, logits[1].at, logits[2].at))
  then
    return
  end
  local users = {}
  for i = 2, #gradient do -- a sum, for a bias, gets the gradient made as it reads
    if side_for(gradient[i], g) then
      users[#users + 1] = gradient[i]
    elseif gradient[i].step.op ~= "sum" then
      return
    end
  end
  local head = { product = g, loss = loss, backward = backward, users = users, tile = gemm.TILE }
  return users[1] and setmetatable(head, Head)
end

---The logit of each row's target, rounded as the GEMM's are.
---@param f Expansion
---@param ids View
---@return Term
function Head:own_logits(f, ids)
  local g, bias = self.product, self.product.step.inputs[3]
  local function rows_of(matrix) -- with the loss's name, for the error of a bad target
    local out = f:new(matrix.dtype, { g.rows, matrix.shape[2] })
    local s = step.elementwise(self.loss.op, f.compute, out, view.of(ids.buffer), matrix)
    s.kernel = "embedding"
    return f:add(s)
  end
  local sum = f:reduce("sum", rows_of(g.b) * g.a)
  if bias then sum = sum + rows_of(view.of(bias.buffer, { g.columns, 1 }, bias.offset)) end
  return f:cast(sum, g.a.dtype)
end

---Adds the GEMM and its repairs. Each `odds` step has the GEMM's three inputs, each row's reference and
---target (from 0), and two that it writes: the raised references, and the bands to repair. It gives the
---odds, with 0 for the target, and their sums.
---@param f Expansion
---@param own View
---@param targets View
---@return Term references
---@return Term others the sum of each row's odds
function Head:add_gemms(f, own, targets)
  local g, bias = self.product, self.product.step.inputs[3]
  local sums = f:new("float32", { g.rows, math.ceil(g.columns / self.tile) })
  local raised = f:cast(own, "float32")
  local bands = f:as("int64"):set(f:new("int32", { math.ceil(g.rows / self.tile) + 1 }), 0)
  self.odds = f:new(g.a.dtype, { g.rows, g.columns })
  for _, from in ipairs { own, raised } do
    local s =
      step.elementwise("linear", f.compute, self.odds, g.a, g.b, 0, from, targets, raised, bands)
    s.kernel, s.attrs, s.accumulates = "odds", { 1 }, from == raised
    s.inputs[3], s.outputs[2] = bias and view.copy(bias), view.copy(sums)
    s.inputs[6].is_written, s.inputs[7].is_written = true, true
    f:add(s)
  end
  return raised, f:reduce("sum", sums)
end

---@param f Expansion
function Head:add_loss(f)
  local whole, ignore, reduction = f:as "int64", self.loss.attrs[1], self.loss.attrs[2]
  local given, out = self:per_row(self.loss.inputs[2]), self.loss.outputs[1]
  local function counted() -- made for each reader, as one of them sums all the rows
    local is_counted = f:new("bool", given.shape)
    return ignore % 1 == 0 and whole:into(is_counted, "ne", given, ignore)
      or whole:set(is_counted, 1)
  end
  self.weight = reduction == MEAN_LOSS and 1 / f:op("maximum", f:total(counted()), 1) or 1
  self.is_counted = f:operand(counted())
  local ids = whole:op("where", self.is_counted, given, 1)
  -- Against an infinite reference, a row that is ignored has no odds at all.
  local own = f:op("where", self.is_counted, self:own_logits(f, ids), math.huge)
  local references, others = self:add_gemms(f, own, whole:op("sub", ids, 1))
  local gap = references - own
  self.total = others + f:op("exp", 0 - gap)
  local sound_ids = whole:op("minimum", whole:op("maximum", ids, 1), self.product.columns)
  local patch = f:cast(0 - others, self.odds.dtype)
  local scatter = step.elementwise("scatter_", f.compute, self.odds, sound_ids, patch, self.odds)
  scatter.kernel, scatter.attrs, scatter.inputs[3].is_written = "scatter", { 2 }, true
  f:add(scatter)
  scatter.outputs = {}
  local losses = f:op("where", self.is_counted, gap + f:op("log", self.total), 0)
  if reduction == EACH_LOSS then
    f:set(self:per_row(out), losses)
  else
    f:set(out, f:total(losses) * self.weight)
  end
end

---@param f Expansion
function Head:add_backward(f)
  local upstream, is_each = self.backward.inputs[4], self.loss.attrs[2] == EACH_LOSS
  local g = f:operand(is_each and self:per_row(upstream) or upstream) * self.weight
  if is_each then self.is_counted = f:op("logical_and", self.is_counted, g) end
  self.factor = f:op("where", self.is_counted, g / self.total, 0)
  local gradient = view.of(self.backward.outputs[1].buffer, self.odds.shape)
  f:into(gradient, "where", self.is_counted, f:op("mul", self.odds, self.factor), 0)
end

---Has a GEMM take the odds in place of the gradient.
---@param f Expansion
---@param use Use
function Head:add_user(f, use)
  local s, side, rows = use.step, assert(side_for(use, self.product)), self.product.rows
  use.view.buffer = self.odds.buffer
  if side == 0 then
    local out = s.outputs[1]
    s.outputs[1] = f:new("float32", out.shape)
    table.insert(f.steps, s)
    local shape = { rows, out.shape[#out.shape] }
    local scaled = f:op("mul", view.of(s.outputs[1].buffer, shape), self.factor)
    f:into(view.of(out.buffer, shape, out.offset), "where", self.is_counted, scaled, 0)
  else
    local x = s.inputs[side]
    local scaled = f:new(x.dtype, x.shape)
    scaled.stride = view.in_order(x.shape, view.order(x.stride))
    f:into(scaled, "mul", x, view.of(self.factor.buffer, side == 1 and { 1, rows } or { rows, 1 }))
    s.inputs[side] = scaled
    table.insert(f.steps, s)
  end
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  local uses, result, replace = step.uses_on_demand(steps), {}, {}
  for _, s in ipairs(steps) do
    local is_plain = s.op == "cross_entropy" and s.inputs[1].dtype == "bfloat16" and s.attrs[3] == 0
    local target = is_plain and target_of(s)
    local head = target and target.capability and head_of(steps, uses, s, target)
    if head and target_of(head.product.step) and target_of(head.backward) then
      replace[s] = function() head:add_loss(formula(result, s)) end
      replace[head.backward] = function() head:add_backward(formula(result, head.backward)) end
      for _, use in ipairs(head.users) do
        replace[use.step] = function() head:add_user(formula(result, head.backward), use) end
      end
    end
  end
  if not next(replace) then return steps end
  for _, s in ipairs(steps) do
    if replace[s] then
      replace[s]()
    else
      result[#result + 1] = s
    end
  end
  return simplify.prune(result)
end
