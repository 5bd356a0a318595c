-- Registers gradient rules. A rule is a formula of ordinary ops, and the names of its parameters
-- say what it is given:
--
--   g                          the gradient of the op's output; gs lists those of several outputs
--   an input or output's name  that value, which the forward pass then saves
--   an attribute's name        its value
--   x_shape, x_dtype, x_device of input x, which is not saved for these
--   wanted                     for each input, whether its gradient is needed
--
-- The names are those of the op's record in src/ops. A result may be broadcast or of another float
-- dtype: the engine sums and casts it to match the input.
local core = require "neap.core"

local rule = {}

---How each op is differentiated.
---@type table<string, "formula"|"constant"|"last">
rule.kinds = {}

---@param formula function
---@param index integer
---@return string? ...
local function parameter_names(formula, index)
  if index > debug.getinfo(formula, "u").nparams then return end
  local name = assert(debug.getlocal(formula, index), "neap's Lua files cannot be stripped")
  return name, parameter_names(formula, index + 1)
end

---Gives an op a formula for each input in turn; false skips an input. Only those of inputs that
---need a gradient are run, and only their values are saved.
---@param op string
---@param ... function|false
function rule.each(op, ...)
  rule.kinds[op] = "formula"
  for input, formula in ipairs { ... } do
    if formula then core.set_rule(op, input, formula, parameter_names(formula, 1)) end
  end
end

---Gives an op one formula that returns the gradients of all its inputs.
---@param op string
---@param formula function
function rule.all(op, formula)
  rule.kinds[op] = "formula"
  core.set_rule(op, nil, formula, parameter_names(formula, 1))
end

---Marks fused backward steps, which have no rule: to differentiate one is an error.
---@param ops string apart by spaces
function rule.last(ops)
  for op in ops:gmatch "%S+" do
    rule.kinds[op] = "last"
  end
end

---Whether the gradients now being computed will be differentiated in turn.
---@return boolean
function rule.is_recorded() return (core.modes()) end

---The gradients of `plain(...)`, an op's composite form. Unlike a fused backward step's, they can
---be differentiated again.
---@param g Tensor
---@param wanted boolean[]
---@param plain fun(...: Tensor?): Tensor
---@param ... Tensor?
---@return Tensor? ...
function rule.through(g, wanted, plain, ...)
  local inputs, targets, count = { ... }, {}, select("#", ...)
  for i = 1, count do
    if wanted[i] then
      inputs[i] = inputs[i]:view(inputs[i].shape) -- tells apart two uses of one tensor
      targets[#targets + 1] = inputs[i]
    end
  end
  local found, grads = core.backward(plain(unpack(inputs, 1, count)), g, true, true, targets), {}
  for i = count, 1, -1 do
    if wanted[i] then grads[i] = table.remove(found) end
  end
  return unpack(grads, 1, count)
end

return rule
