-- Takes the pass over the logits out of a product that feeds cross-entropy, on Hopper in bfloat16.
--
-- A row of the logits' gradient is scale · terms, where a term is e^(logit - the target's logit),
-- the target's own is minus the sum of the others, and the scale is upstream / (1 + that sum). So
-- the product can write terms and add them up as it goes, and the scale can be applied to the small
-- side of each backward product. bfloat16 has the range for this, up to a loss of 48; a row past
-- that is made again in the plain way.
local product = require "neap.compile.product"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local TERMS = [[
Pack<N> terms;
EACH terms[i] = in.aim[1] - column == i ? 0 : exponential($LOGIT - in.aim[0]);
float sum = 0;
EACH sum += terms[i];
sums[k] = is_inside ? sum : 0;]]

local SUMS = [[
static_assert(AHEAD == 8);
const float sum = across_lanes(sums);
const Row row = first + threadIdx.x %% 32 / 4 * P::TEAMS;
if (row < end && threadIdx.x %% 4 == 0) %s[left / P::SPAN * %dLL + row] = sum;]]

---@class Head
---@field made Use the logits, by the product
---@field loss Use
---@field tail Tail
---@field forwards Step[] backward products that take the gradient as it is
---@field turned Step[] those that take it transposed

---Sorts a reader of the logits' gradient into the head's lists. False if it is of another kind.
---@param head Head
---@param use Use
---@return boolean
local function add_reader(head, use)
  local s, v, rows, classes = use.step, use.view, head.tail.layout.rows, head.tail.layout.width
  if
    s.kernel ~= "matmul"
    or use.writes
    or v ~= s.inputs[1]
    or s.inputs[3]
    or not view.covers(v)
  then
    return false
  end
  local other, turned = s.inputs[2], view.of(v.buffer, { classes, rows })
  turned.stride = { 1, classes }
  if #other.shape ~= 2 or other.buffer == v.buffer then return false end
  if s.op == "matmul" and view.are_alike(v, turned) then
    table.insert(head.turned, s)
    return true
  end
  table.insert(head.forwards, s)
  return view.is_contiguous(v) and v.shape[#v.shape] == classes and not s.accumulates
end

---@param uses table<Buffer, Use[]>
---@param loss Step
---@return Head?
local function find_head(uses, loss)
  local logits = loss.inputs[1]
  local list = uses[logits.buffer]
  local s = list[1].step
  local is_in_place = loss.outputs[2].buffer == logits.buffer and list[2].step == loss
  if
    not is_in_place
    or s.kernel ~= "matmul"
    or s.inputs[3]
    or not list[1].writes
    or loss.attrs[3] ~= 0
  then
    return
  end
  local a, b, is_down = product.operands(s)
  if not a or is_down or logits.dtype ~= "bfloat16" or not view.is_contiguous(logits) then
    return
  end
  local rows, classes = a.shape[1], b.shape[1]
  if
    classes ~= logits.shape[#logits.shape]
    or classes % 8 ~= 0
    or classes > 2 ^ 24
    or a.shape[2] % 8 ~= 0
  then
    return
  end
  if not view.covers(list[1].view) then return end
  for _, factor in ipairs { a, b } do
    for _, use in ipairs(uses[factor.buffer]) do
      if use.writes and use.at > list[1].at and use.at <= list[2].at then return end
    end
  end
  local layout = { rows = rows, width = classes }
  local tail = { step = s, members = {}, layout = layout, parts = 1, a = a, b = b, is_down = false }
  local head = { made = list[1], loss = list[2], tail = tail, forwards = {}, turned = {} }
  for i = 4, #list do
    if not add_reader(head, list[i]) then return end
  end
  return head
end

---@param head Head
---@param aims View
---@param sums View
---@return Step
local function terms_step(head, aims, sums)
  local steps = product.write(head.tail, function() return false end, function(w, logit)
    local pointer = w:parameter("char *", "written", logit.view)
    w:put("FIELDS", "Stored<float32, 2> aim;")
    w:put("FETCHES", "in.aim.load(%s, 2 * row);", w:parameter("const char *", "read", aims))
    w:put("BEFORE", "Pack<8> sums = {};")
    w:put("BODY", "%s", (TERMS:gsub("%$LOGIT", w:read(logit))))
    w:put(
      "BODY",
      "if (is_inside) Stored<bfloat16, N>(terms).store(%s, %s);",
      pointer,
      (w:place(logit))
    )
    w:put("BATCH", SUMS, w:parameter("float *", "written", sums), w.layout.rows)
    return "exp+sum"
  end)
  return steps[1]
end

---@param op string
---@param loss Step
---@param inputs View[]
---@param outputs View[]
---@return Step
local function end_step(op, loss, inputs, outputs)
  for _, list in ipairs { inputs, outputs } do
    for i, v in ipairs(list) do
      list[i] = view.copy(v)
    end
  end
  local s = {
    op = op,
    kernel = op,
    device = loss.device,
    compute = "float32",
    attrs = loss.attrs,
    numbers = {},
  }
  s.inputs, s.outputs = inputs, outputs
  return s
end

---@param head Head
---@param replaced table<Step, Step[]> gets what takes the place of each of the head's steps
local function rewrite(head, replaced)
  local loss, tail = head.loss.step, head.tail
  local device, rows, classes = loss.device, tail.layout.rows, tail.layout.width
  local aims, scales =
    view.new(device, "float32", { rows, 2 }), view.new(device, "float32", { rows, 1 })
  local sums = view.new(device, "float32", { math.ceil(classes / product.TILE), rows })
  local terms, targets, upstream = unpack(loss.inputs)
  local finish = end_step(
    "head_finish",
    loss,
    { terms, targets, tail.a, tail.b, upstream, aims, sums },
    { loss.outputs[1], scales }
  )
  finish.inputs[1].is_written = true
  replaced[head.made.step] = {}
  replaced[loss] = {
    end_step("head_aim", loss, { terms, targets, tail.a, tail.b }, { aims }),
    terms_step(head, aims, sums),
    finish,
  }
  for _, s in ipairs(head.turned) do
    local scaled = view.new(device, "bfloat16", s.inputs[2].shape)
    replaced[s] = { step.elementwise("mul", "float32", scaled, s.inputs[2], scales), s }
    s.inputs[2] = scaled
  end
  for _, s in ipairs(head.forwards) do
    local out = s.outputs[1]
    local shape = { unpack(out.shape) }
    shape[#shape] = 1
    s.outputs[1] = view.new(device, "float32", out.shape)
    replaced[s] =
      { s, step.elementwise("mul", "float32", out, s.outputs[1], view.of(scales.buffer, shape)) }
  end
end

---@param steps Step[]
---@return Step[]
return function(steps)
  local uses, replaced, result = step.uses(steps), {}, {}
  for _, s in ipairs(steps) do
    local head = s.op == "cross_entropy_both" and find_head(uses, s)
    if head and not replaced[head.made.step] then rewrite(head, replaced) end
  end
  for _, s in ipairs(steps) do
    for _, each in ipairs(replaced[s] or { s }) do
      result[#result + 1] = each
    end
  end
  return result
end
