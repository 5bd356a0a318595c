-- LSTM and GRU. A sequence is [T, N, C]. A state has parts of [L, N, H], where L counts a pass for
-- each layer and direction. Parameters have PyTorch's names and layout, so its checkpoints load.
local check = require "neap.base.check"
local core = require "neap.core"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"

---@class neap.nn.recurrent
local M = {}

---@class Cell
---@field gates integer
---@field parts integer of its state; the first is its output
---@field only_adds boolean? it uses its two shares only as their sum
---@field step fun(from_input: Tensor, from_state: Tensor, state: Tensor[]): Tensor[]

---@type Cell
local LSTM = {
  gates = 4,
  parts = 2,
  only_adds = true,
  step = function(from_input, from_state, state)
    local input, forget, candidate, output = (from_input + from_state):chunk(4, 2)
    local memory = forget:sigmoid() * state[2] + input:sigmoid() * candidate:tanh()
    return { output:sigmoid() * memory:tanh(), memory }
  end,
}

---@type Cell
local GRU = {
  gates = 3,
  parts = 1,
  step = function(from_input, from_state, state)
    local x_reset, x_update, x_new = from_input:chunk(3, 2)
    local h_reset, h_update, h_new = from_state:chunk(3, 2)
    local new = (x_new + (x_reset + h_reset):sigmoid() * h_new):tanh()
    return { new + (x_update + h_update):sigmoid() * (state[1] - new) }
  end,
}

---How the names of one pass's parameters end.
---@param depth integer
---@param direction integer 2 runs backward
---@return string
local function suffix(depth, direction)
  return "_l" .. depth - 1 .. (direction == 2 and "_reverse" or "")
end

---@param self Module
---@param cell Cell
---@param options table<string, any>
local function add_parameters(self, cell, options)
  local rows, bound = cell.gates * self.hidden_size, 1 / math.sqrt(self.hidden_size)
  for depth = 1, self.num_layers do
    local width = depth == 1 and self.input_size or self.directions * self.hidden_size
    for direction = 1, self.directions do
      local pass = suffix(depth, direction)
      self["weight_ih" .. pass] = layer.uniform({ rows, width }, bound, options)
      self["weight_hh" .. pass] = layer.uniform({ rows, self.hidden_size }, bound, options)
      if options.bias then
        self["bias_ih" .. pass] = layer.uniform({ rows }, bound, options)
        self["bias_hh" .. pass] = layer.uniform({ rows }, bound, options)
      end
    end
  end
end

---Runs one layer in one direction. The input's share of every step is one GEMM.
---@param self Module
---@param cell Cell
---@param x Tensor
---@param state Tensor[] parts of [N, H]
---@param depth integer
---@param direction integer
---@return Tensor outputs
---@return Tensor[] state
local function run_pass(self, cell, x, state, depth, direction)
  local pass, outputs = suffix(depth, direction), {}
  local weight, bias, first_bias =
    self["weight_hh" .. pass], self["bias_hh" .. pass], self["bias_ih" .. pass]
  if cell.only_adds and bias and first_bias then
    first_bias, bias = first_bias + bias, nil
  end
  local inputs = neap.linear(x, self["weight_ih" .. pass], first_bias):unbind()
  for i = 1, #inputs do
    local t = direction == 1 and i or #inputs + 1 - i
    state = core.keep(core.mark(), cell.step(inputs[t], neap.linear(state[1], weight, bias), state))
    outputs[t] = state[1]
  end
  return neap.stack(outputs), state
end

---The first state of each pass, as parts of [N, H].
---@param self Module
---@param cell Cell
---@param given Tensor|Tensor[]|nil
---@param samples integer? nil for a lone sequence
---@return Tensor[][]
local function first_states(self, cell, given, samples)
  local name, passes, width = module.name(self), self.num_layers * self.directions, self.hidden_size
  local shape = samples and { passes, samples, width } or { passes, width }
  local parts, states = cell.parts == 1 and { given } or given or {}, {}
  if given and cell.parts > 1 and (type(given) ~= "table" or #given ~= cell.parts) then
    check.fail(name, "the state must be { h, c }, not %s", check.describe(given))
  end
  for p = 1, cell.parts do
    local part = given and check.argument(name, "the state", "tensor", parts[p])
      or neap.zeros(shape, layer.placed(self.weight_hh_l0))
    local found, wanted = check.shape_text(part.shape), check.shape_text(shape)
    if found ~= wanted then
      check.fail(name, "the state has shape %s; it must be %s", found, wanted)
    end
    for pass, slice in ipairs(part:reshape(passes, samples or 1, width):unbind()) do
      states[pass] = states[pass] or {}
      states[pass][p] = slice
    end
  end
  return states
end

---Runs every pass, and leaves the last state of each in `states`.
---@param self Module
---@param cell Cell
---@param x Tensor
---@param states Tensor[][]
---@return Tensor
local function run_layers(self, cell, x, states)
  for depth = 1, self.num_layers do
    if depth > 1 and self.training then x = x:dropout(self.dropout) end
    local outputs = {}
    for direction = 1, self.directions do
      local pass = (depth - 1) * self.directions + direction
      outputs[direction], states[pass] =
        core.keep(core.mark(), run_pass(self, cell, x, states[pass], depth, direction))
    end
    x = #outputs == 1 and outputs[1] or neap.cat(outputs, 3)
  end
  return x
end

---@param self Module
---@param cell Cell
---@param x Tensor
---@param given Tensor|Tensor[]|nil
---@return Tensor outputs
---@return Tensor|Tensor[] state
local function forward(self, cell, x, given)
  local shape = check.argument(module.name(self), "x", "tensor", x).shape
  local is_lone, swaps = #shape == 2, #shape == 3 and self.batch_first
  if
    not (is_lone or #shape == 3)
    or shape[#shape] ~= self.input_size
    or x:size(swaps and 2 or 1) == 0
  then
    local format = "x has shape %s; it must be [%s, C] or [T, C], with C = %d and T above 0"
    local order = self.batch_first and "N, T" or "T, N"
    check.fail(module.name(self), format, check.shape_text(shape), order, self.input_size)
  end
  x = is_lone and x:unsqueeze(2) or swaps and x:transpose(1, 2) or x
  local states, last = first_states(self, cell, given, not is_lone and x:size(2) or nil), {}
  local y = run_layers(self, cell, x, states)
  for p = 1, cell.parts do
    local slices = {}
    for pass, state in ipairs(states) do
      slices[pass] = is_lone and state[p]:squeeze(1) or state[p]
    end
    last[p] = neap.stack(slices)
  end
  return is_lone and y:squeeze(2) or swaps and y:transpose(1, 2):contiguous() or y,
    cell.parts == 1 and last[1] or last
end

---@param name string
---@param cell Cell
---@return Module
local function recurrent(name, cell)
  return layer.class(name, "inputs:size hidden:size", {
    num_layers = { "size", 1 },
    bias = true,
    batch_first = false,
    dropout = { "share", 0 },
    bidirectional = false,
  }, function(self, inputs, hidden, options)
    self.input_size, self.hidden_size, self.num_layers = inputs, hidden, options.num_layers
    self.batch_first, self.dropout = options.batch_first, options.dropout
    self.directions = options.bidirectional and 2 or 1
    add_parameters(self, cell, options)
  end, function(self, x, state, ...)
    if next { ... } then check.fail(name, "argument 3 is one too many") end
    return forward(self, cell, x, state)
  end)
end

---Takes a sequence and perhaps `{ h, c }`. Returns every step's output, and the last `{ h, c }`.
M.LSTM = recurrent("LSTM", LSTM)

---Takes a sequence and perhaps `h`. Returns every step's output, and the last `h`.
M.GRU = recurrent("GRU", GRU)

return M
