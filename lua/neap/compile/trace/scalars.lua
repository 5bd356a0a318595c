-- Gives a primitive a tensor of no dimensions in place of a number that varies. Each call fills it.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local follow = require "neap.compile.trace.follow"
local formulas = require "neap.compile.trace.formulas"
local neap = require "neap.ops"
local symbols = require "neap.compile.trace.symbols"
local tracing = require "neap.base.tracing"

local ops, in_place = core.ops, core.in_place
local lower, peek = follow.lower, symbols.peek

---@class Scalar
---@field symbol Symbol|number
---@field tensor Tensor
---@field last number? what it holds

local MOST_ELEMENTS = 16 -- that vary in a list given to `neap.tensor`

---The ops that round a number as their tensors' elements are.
local COMPARES = { eq = true, ne = true, lt = true, le = true, gt = true, ge = true }
local STORES = { where = true, maximum = true, minimum = true, clamp = true }
---Those that can take any number beside integers.
local COUNTS = { add = true, sub = true, mul = true, div = true }

---@param value any
---@return boolean
local function varies(value) return symbols.varies(value) and type(value.value) == "number" end

---@param number number
---@return boolean
local function is_whole(number) return number % 1 == 0 and math.abs(number) < 2 ^ 63 end

---The dtype in which `name` would use the number, beside tensors of `kind`.
---@param graph Graph
---@param name string
---@param kind string
---@param symbol Symbol
---@param device string
---@return string?
local function dtype_for(graph, name, kind, symbol, device)
  if dtype.is_complex(kind) then return dtype.real(kind) end
  if dtype.is_float(kind) then
    return (COMPARES[name] or STORES[name]) and kind or dtype.compute(kind)
  elseif not (COUNTS[name] or (COMPARES[name] or STORES[name]) and kind ~= "bool") then
    return
  elseif graph:decide(is_whole, symbol) then
    return STORES[name] and kind or "int64"
  end
  return COMPARES[name] and dtype.widest(device) or "float32"
end

---@param graph Graph
---@param scalar fun(symbol: Symbol, kind: string, device: string): Tensor
---@param name string
---@param op function
---@return function
local function elementwise(graph, scalar, name, op)
  return function(...)
    local given, like, kind, has_input = follow.pack(...), nil, nil, false
    for i = 1, given.n do
      if check.is_tensor(given[i]) then
        like = given[i]
        if name ~= "where" or i > 1 then
          kind = (kind or like.dtype) == like.dtype and like.dtype or "bool"
        end
      end
    end
    kind = kind or "float32"
    for i = op == in_place[name] and 2 or 1, like and given.n or 0 do
      local chosen = varies(given[i])
        and dtype_for(graph, name, kind, given[i], assert(like).device)
      if chosen then
        given[i], has_input = scalar(given[i], chosen, assert(like).device), true
      end
    end
    local result = op(lower(unpack(given, 1, given.n)))
    local is_widened = has_input
      and result.dtype ~= kind
      and result.dtype ~= "bool"
      and kind ~= "bool"
    is_widened = is_widened and dtype.is_float(result.dtype) == dtype.is_float(kind)
    return is_widened and result:to(kind) or result
  end
end

---A slice at a place that varies is an input, if the tensor is one that the function was given.
---@param state State
---@param op function
---@return function
local function slicer(state, op)
  local function slice(...)
    local ok, part = pcall(op, ...)
    return ok and core.pin(part) or nil
  end
  return function(x, ...)
    local source = state:origin(x) or state.origins[x] and x
    local moves = varies((select(2, ...))) and source and not x.requires_grad
    local part = moves and slice(symbols.peek_all(source, ...))
    if not part then return op(lower(x, ...)) end
    return state:input(state.graph:add(part, slice, source, ...))
  end
end

---Adds models of the primitives.
---@param state State
---@param models table<function, function>
---@return Scalar[] filled as they are called
return function(state, models)
  local scalars, known = {}, {}
  local function scalar(symbol, kind, device)
    known[symbol] = known[symbol] or {}
    if not known[symbol][kind .. device] then
      local tensor = core.pin(core.untraced(ops.empty, kind, device))
      scalars[#scalars + 1] = { symbol = symbol, tensor = tensor }
      known[symbol][kind .. device] = tensor
    end
    return known[symbol][kind .. device]
  end
  for name, op in pairs(in_place) do
    models[op] = elementwise(state.graph, scalar, name, op)
    models[ops[name]] = elementwise(state.graph, scalar, name, ops[name])
  end
  local function fill(x, value, ...)
    if varies(value) and check.is_tensor(x) then value = scalar(value, x.dtype, x.device) end
    return in_place.copy(lower(x, value, ...))
  end
  models[in_place.copy] = fill
  models[tracing.scalar] = function(value, device) return scalar(value, "float64", device) end
  models[ops.full] = function(value, ...)
    if not varies(value) then return ops.full(lower(value, ...)) end
    return fill(ops.empty(lower(...)), value)
  end
  models[core.from_table] = function(data, kind)
    if varies(data) then return fill(ops.empty(lower(kind, "cpu")), data) end
    local list, moving = follow.new(), {}
    for i, value in follow.next, type(peek(data)) == "table" and data or list do
      moving[#moving + 1] = varies(value) and { i, value } or nil
      list[i] = varies(value) and value.value or value
    end
    if #moving == 0 or #moving > MOST_ELEMENTS then return core.from_table(lower(data, kind)) end
    local x = core.from_table(lower(list, kind))
    for _, each in ipairs(moving) do
      fill(x[each[1]], each[2])
    end
    return x
  end
  models[ops.dropout] = function(x, key, chance, draw, p)
    if varies(p) then
      chance, p = scalar(p, "float64", x.device), 0
    end
    return ops.dropout(lower(x, key, chance, draw, p))
  end
  local function operate(event, a, b) return follow.operate("__" .. event, a, b) end
  models[ops.ramp] = function(first, step, kind, ...)
    if not (varies(first) or varies(step)) then return ops.ramp(lower(first, step, kind, ...)) end
    local steps = ops.ramp(0, 1, "float64", lower(...))
    if dtype.widest(steps.device) ~= "float64" then
      steps = steps:to(dtype.is_float(peek(kind)) and dtype.compute(peek(kind)) or "int64")
    end
    return operate("add", operate("mul", steps, step), first):to(kind)
  end
  -- The loss is linear in its smoothing.
  models[ops.cross_entropy] = function(logits, targets, ignore, reduction, smoothing)
    local function loss(s) return ops.cross_entropy(lower(logits, targets, ignore, reduction, s)) end
    if not varies(smoothing) then return loss(smoothing) end
    if not follow.less(0, smoothing) then return loss(0) end
    local sharp = operate("mul", loss(0), operate("sub", 1, smoothing))
    return sharp + operate("mul", loss(1), smoothing)
  end
  -- A scale moves to the first operand, unless that would be rounded to half precision.
  local function can_scale(x, scale)
    local is_wide = check.is_tensor(x) and (x.dtype == "float32" or x.dtype == "float64")
    return varies(scale) and is_wide and not select(2, core.modes())
  end
  models[ops.linear] = function(x, weight, bias, scale, ...)
    if can_scale(x, scale) then
      x, scale = operate("mul", x, scale), 1
    end
    return ops.linear(lower(x, weight, bias, scale, ...))
  end
  local function with(options, name, value)
    local copy = follow.new()
    for key, each in follow.next, options do
      copy[key] = key == name and value or each
    end
    return copy
  end
  -- These take a tensor for an option. For attention, that is as fast only with one query.
  local function with_tensor(options, name, kind, x)
    local value = type(peek(options)) == "table" and state:read(options, name)
    if not varies(value) or not check.is_tensor(x) then return options end
    if kind == "int64" and not state.graph:decide(is_whole, value) then return options end
    return with(options, name, scalar(value, kind or dtype.widest(x.device), x.device))
  end
  models[neap.rope] = function(x, options, ...)
    return follow.plain(neap.rope)(x, with_tensor(options, "offset", nil, x), ...)
  end
  models[neap.attention] = function(q, k, v, options, ...)
    local scale = type(peek(options)) == "table" and state:read(options, "scale")
    if can_scale(q, scale) then
      q, options = operate("mul", q, scale), with(options, "scale", 1)
    end
    local is_step = check.is_tensor(q) and q.ndim > 1 and q:size(-2) == 1
    if is_step and type(peek(options)) == "table" and not state:read(options, "mask") then
      options = with_tensor(options, "length", "int64", q)
    end
    return follow.plain(neap.attention)(q, k, v, options, ...)
  end
  models[ops.select], models[ops.narrow] = slicer(state, ops.select), slicer(state, ops.narrow)
  for name, formula in pairs(formulas) do
    models[ops[name]] = function(...)
      for i = 1, select("#", ...) do
        if varies((select(i, ...))) then return follow.callee(formula)(...) end
      end
      return ops[name](lower(...))
    end
  end
  return scalars
end
