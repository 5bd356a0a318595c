-- RNN, GRU and LSTM. Shapes are in T steps, N sequences and H hidden units.
local common = require "neap.onnx.operators.common"
local core = require "neap.core"
local neap = require "neap.ops"

local ACTIVATIONS = {
  relu = neap.relu,
  tanh = neap.tanh,
  sigmoid = neap.sigmoid,
  softplus = neap.softplus,
  softsign = function(x) return x / (x:abs() + 1) end,
}

---One direction of a layer.
---@class neap.OnnxCell
---@field r Tensor [gates · H, H]
---@field bias Tensor? that of `r`
---@field peepholes Tensor[]?
---@field act (fun(x: Tensor, is_state: boolean?): Tensor)[]
---@field is_reset_late boolean

---Each has its default activations, and a step from the input's share of the gates and the state.
---@type table<string, { act: string[], step: fun(cell: neap.OnnxCell, x: Tensor, h: Tensor, c: Tensor): ... }>
local KINDS = {
  RNN = {
    act = { "tanh" },
    step = function(cell, x, h) return cell.act[1](x + h:linear(cell.r, cell.bias)) end,
  },
  GRU = {
    act = { "sigmoid", "tanh" },
    step = function(cell, x, h)
      local width = h:size(2)
      local function through(y, first, count)
        return y:linear(
          cell.r:narrow(1, first, count),
          cell.bias and cell.bias:narrow(1, first, count)
        )
      end
      local keep, reset =
        cell.act[1](x:narrow(2, 1, 2 * width) + through(h, 1, 2 * width)):chunk(2, 2)
      local recalled = cell.is_reset_late and reset * through(h, 2 * width + 1, width)
        or through(reset * h, 2 * width + 1, width)
      return (1 - keep) * cell.act[2](x:narrow(2, 2 * width + 1, width) + recalled) + keep * h
    end,
  },
  LSTM = {
    act = { "sigmoid", "tanh", "tanh" },
    step = function(cell, x, h, c)
      local input, output, forget, new = (x + h:linear(cell.r, cell.bias)):chunk(4, 2)
      local function gate(sum, i)
        return cell.act[1](cell.peepholes and sum + cell.peepholes[i] * c or sum)
      end
      c = gate(forget, 3) * c + gate(input, 1) * cell.act[2](new)
      return gate(output, 2) * cell.act[3](c, true), c
    end,
  },
}

---@param a table
---@param defaults string[]
---@param side integer
---@return function[] each takes a tensor, and true if that is no gate's sum and so is not clipped
local function activations_of(a, defaults, side)
  local list = {}
  for i, default in ipairs(defaults) do
    local fn =
      ACTIVATIONS[a.activations and a.activations[(side - 1) * #defaults + i]:lower() or default]
    list[i] = function(x, is_state)
      return fn(a.clip and not is_state and x:clamp(-a.clip, a.clip) or x)
    end
  end
  return list
end

---@param step function
---@param cell neap.OnnxCell
---@param x Tensor [N, gates · H]
---@param is_live Tensor? [N, 1]
---@param h Tensor
---@param c Tensor?
---@return Tensor output
---@return Tensor h
---@return Tensor? c
local function advance(step, cell, x, is_live, h, c)
  local new_h, new_c = step(cell, x, h, c)
  if not is_live then return new_h, new_h, new_c end
  return is_live:where(new_h, 0), is_live:where(new_h, h), c and new_c and is_live:where(new_c, c)
end

---@param step function
---@param cell neap.OnnxCell
---@param sums Tensor [T, N, gates · H]
---@param lengths Tensor? [N]
---@param is_reversed boolean
---@param h Tensor
---@param c Tensor?
---@return Tensor outputs [T, N, H]
---@return Tensor h
---@return Tensor? c
local function sweep(step, cell, sums, lengths, is_reversed, h, c)
  local steps, outputs = sums:unbind(1), {}
  for k = 1, #steps do
    local t = is_reversed and #steps + 1 - k or k
    local is_live = lengths and lengths:ge(t):unsqueeze(2)
    outputs[k], h, c = core.keep(core.mark(), advance(step, cell, steps[t], is_live, h, c))
  end
  local y = neap.stack(outputs, 1)
  return is_reversed and y:flip(1) or y, h, c
end

---@param kind table
---@return function
local function layer(kind)
  return function(a, x, w, r, bias, lengths, first_h, first_c, peepholes)
    local function turned(y) return y and a.layout == 1 and y:transpose(1, 2) or y end
    x, first_h, first_c = turned(x), turned(first_h), turned(first_c)
    local zeros = neap.zeros({ x:size(2), r:size(3) }, common.beside(x))
    local ys, hs, cs = {}, {}, {}
    for side = 1, a.direction == "bidirectional" and 2 or 1 do
      local cell = { r = r[side], act = activations_of(a, kind.act, side) }
      cell.peepholes = peepholes and { peepholes[side]:chunk(3) }
      cell.is_reset_late = (a.linear_before_reset or 0) ~= 0
      local input_bias
      if bias then
        input_bias, cell.bias = bias[side]:chunk(2)
      end
      local h, c = first_h and first_h[side] or zeros, first_c and first_c[side] or zeros
      local sums, is_reversed = x:linear(w[side], input_bias), side == 2 or a.direction == "reverse"
      ys[side], hs[side], cs[side] = sweep(kind.step, cell, sums, lengths, is_reversed, h, c)
    end
    local y = neap.stack(ys, 2)
    y = a.layout == 1 and y:permute(3, 1, 2, 4) or y
    local function last(states) -- an empty sequence ends in zeros, as in ONNX Runtime
      local all = neap.stack(states, 1)
      return turned(lengths and all:masked_fill(lengths:eq(0):unsqueeze(2), 0) or all)
    end
    return y, last(hs), cs[1] and last(cs)
  end
end

for name, kind in pairs(KINDS) do
  local function refuse(a)
    for _, activation in ipairs(a.activations or {}) do
      if not ACTIVATIONS[activation:lower()] then
        return ("the activation %s is not supported"):format(activation)
      end
    end
    local needed = #kind.act * (a.direction == "bidirectional" and 2 or 1)
    return a.activations and #a.activations < needed and ("it needs %d activations"):format(needed)
  end
  local rest = name == "LSTM" and "c? peepholes? -> 3" or "-> 2"
  common.op(name, 7, "x w r bias? lengths? h? " .. rest, {
    activations = "strings?",
    activation_alpha = "list?", -- no activation that is supported takes these two
    activation_beta = "list?",
    clip = "number?",
    direction = { "forward", "reverse", "bidirectional" },
    hidden_size = "number?",
    layout = { 0, 1 },
    input_forget = name == "LSTM" and { 0 } or nil,
    linear_before_reset = name == "GRU" and 0 or nil,
  }, layer(kind), { refuse = refuse })
end
