-- One sample of one op in one dtype, with its inputs drawn.
local Array = require "spec.support.array"
local dtypes = require "spec.support.dtypes"
local input = require "spec.support.input"
local layout = require "spec.support.layout"
local neap = require "neap"

local Case = {}
Case.__index = Case

local INPUT_SEED, CALL_SEED, WEIGHT_SEED = 1, 2, 3

-- Copies arguments, with fn(stand-in) for each stand-in. Keys go in order, since `fn` may draw.
local function substitute(value, fn)
  if input.is_input(value) then return fn(value) end
  if type(value) ~= "table" then return value end
  local keys, copy = {}, {}
  for key in pairs(value) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b) return tostring(a) < tostring(b) end)
  for _, key in ipairs(keys) do
    copy[key] = substitute(value[key], fn)
  end
  return copy
end

local function show(value)
  if input.is_input(value) then
    local parts = { value.text, value.dtype }
    parts[#parts + 1] = value.layout
    return table.concat(parts, " ")
  end
  if type(value) ~= "table" then return tostring(value) end
  local parts = {}
  for key, entry in pairs(value) do
    parts[#parts + 1] = (type(key) == "string" and key .. "=" or "") .. show(entry)
  end
  return "{" .. table.concat(parts, ", ", 1, math.min(#parts, 8)) .. "}"
end

function Case.new(op, sample, dtype)
  local self = setmetatable({ op = op, sample = sample, dtype = dtype }, Case)
  self.count, self.inputs, self.drawn = table.maxn(sample), {}, {}
  self.derivatives = math.min(sample.derivatives or 2, op.derivatives)
  self.slack = sample.slack or op.slack or 1
  self.call = op.call or neap[op.name]
  neap.seed(INPUT_SEED)
  self:arguments(function(i, stand_in)
    self.inputs[i], self.drawn[i] = stand_in, stand_in.draw(dtype)
  end)
  return self
end

-- Iterates over the cases of some samples: in all their dtypes, or those that `wanted` names.
function Case.each(op, samples, wanted)
  local queue, allowed, at = {}, {}, 0
  for _, dtype in ipairs(dtypes.list(wanted or "")) do
    allowed[dtype] = true
  end
  for _, sample in ipairs(samples) do
    for _, dtype in ipairs(dtypes.list(sample.dtypes or op.dtypes or "float")) do
      if not wanted or allowed[dtype] then queue[#queue + 1] = { sample, dtype } end
    end
  end
  return function()
    at = at + 1
    return queue[at] and Case.new(op, unpack(queue[at]))
  end
end

function Case:__tostring()
  local parts = {}
  for i = 1, self.count do
    parts[i] = show(self.sample[i])
  end
  return ("%s(%s) in %s"):format(self.op.name, table.concat(parts, ", "), self.dtype)
end

function Case:layouts(default) return self.sample.layouts or self.op.layouts or default end

-- The sample's arguments, with fn(i, stand-in) for its ith tensor.
function Case:arguments(fn, device)
  local seen, arguments = 0, {}
  for i = 1, self.count do
    arguments[i] = substitute(self.sample[i], function(stand_in)
      seen = seen + 1
      return fn(seen, stand_in)
    end)
    if input.is_options(self.sample[i]) then
      arguments[i].dtype, arguments[i].device = self.dtype, device
    end
  end
  return unpack(arguments, 1, self.count)
end

-- The arguments as a reference takes them.
function Case:plain_arguments()
  return self:arguments(function(i) return Array.from_tensor(self.drawn[i]) end)
end

-- A copy of the case with some fields changed.
function Case:with(changes)
  for key, value in pairs(self) do
    if changes[key] == nil then changes[key] = value end
  end
  return setmetatable(changes, Case)
end

-- The same case with its floats made float64.
function Case:widened()
  local drawn = {}
  for i, x in ipairs(self.drawn) do
    drawn[i] = dtypes.is_float(x.dtype) and x:to "float64" or x
  end
  return self:with { dtype = "float64", drawn = drawn }
end

-- The op's in-place form and its result, if it has one and the result fits the first argument.
function Case:in_place()
  local call, x = neap[self.op.name .. "_"], input.is_input(self.sample[1]) and self.drawn[1]
  if not (call and x) or self.op.verify then return end -- `normal_` takes no tensor of means
  local y = self:apply(self:tensors("cpu", "contiguous"), "cpu")[1]
  if y.dtype == x.dtype and y.ndim == x.ndim and y:numel() == x:numel() then return call, y end
end

-- Fresh copies of the inputs; with `tracked`, also those of them that now require a gradient.
function Case:tensors(device, layout_name, tracked)
  local tensors, leaves = {}, {}
  for i, x in ipairs(self.drawn) do
    tensors[i] = layout.place(x, self.inputs[i].layout or layout_name, device)
    if tracked and dtypes.is_float(x.dtype) and not self.inputs[i].constant then
      tensors[i].requires_grad = true
      leaves[#leaves + 1] = tensors[i]
    end
  end
  return tensors, leaves
end

-- Calls the op, always with the same random numbers, and lists its results.
function Case:apply(tensors, device)
  neap.seed(CALL_SEED)
  local results = { self.call(self:arguments(function(i) return tensors[i] end, device)) }
  return type(results[1]) == "table" and results[1] or results
end

-- An upstream gradient for `y`, on the CPU, whose values every float dtype holds exactly.
function Case.weights(y)
  neap.seed(WEIGHT_SEED)
  return neap.rand(y.shape, { dtype = "bfloat16" }):to(y.dtype):mul_(2):sub_(0.5)
end

-- Lists the results, and then the gradient of each with respect to each input, as { name, tensor }.
function Case:run(device, layout_name)
  local tensors, leaves = self:tensors(device, layout_name, self.derivatives > 0)
  local results, found = self:apply(tensors, device), {}
  for i, y in ipairs(results) do
    found[i] = { "result " .. i, y:detach() }
  end
  for i, y in ipairs(results) do
    if y.requires_grad then
      local upstream = layout.place(Case.weights(y), layout_name, device)
      local grads = neap.gradients(y, leaves, { upstream = upstream, retain_graph = true })
      for j, grad in ipairs(grads) do
        local name = ("the gradient of result %d for input %d"):format(i, j)
        found[#found + 1] = { name, grad, is_gradient = true }
      end
    end
  end
  return found
end

return Case
