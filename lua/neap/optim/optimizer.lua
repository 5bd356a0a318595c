-- What all optimizers share: parameter groups, state, and saving it.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"
local replicas = require "neap.optim.replicas"
local settings = require "neap.base.settings"
local tracing = require "neap.base.tracing"

---A group's options are its own, or else the optimizer's.
---@class ParameterGroup
---@field params Tensor[]
---@field [string] any

---@class Optimizer
---@field lr number
---@field lr_scale number multiplies every group's rate
---@field groups ParameterGroup[]
---@field [string] any
local Optimizer = {}

---@class Method
---@field name string
---@field options table<string, any> see `check.options`
---@field slots string[] the tensors kept for each parameter; "step" is a count
---@field optional_slots? fun(group: table): table<string, boolean> more, and whether a group needs each
---@field needs_whole? boolean it cannot update some rows of a parameter without the others
---@field check? fun(group: ParameterGroup)
---@field methods? table<string, function> in place of `update`, for one that is not a formula a parameter
---@field update? fun(group: ParameterGroup, entries: Entry[], rate: fun(device: string): Tensor)

---A parameter that has a gradient, or this rank's part of one.
---@class Entry
---@field parameter Tensor
---@field weight Tensor
---@field grad Tensor
---@field state table<string, Tensor> its slots, and for a half-precision weight, `master`

---@class Internals
---@field method Method
---@field states table<Tensor, table<string, Tensor>>
---@field rates table<integer, table<string, { value: number, tensor: Tensor }>> by group and device

local INTERNALS = {} -- a key
local RATES = { lr = true, lr_scale = true }

---What some optimizer takes, here or in another engine.
local ANY_OPTIONS = "betas eps momentum dampening nesterov centered ns_steps ns_coefficients "
  .. "adjust_lr_fn amsgrad maximize lr_decay learning_rate_decay learning_rates weight_decays "
  .. "clipnorm clipvalue global_clipnorm use_ema decoupled_weight_decay"

---A `__newindex` that refuses what is meant for an option and would not reach it.
---@param method Method
---@param ... string the fields that are no options
---@return fun(owner: table, key: any, value: any)
local function field_setter(method, ...)
  local known = { title = method.name, names = {}, absent = ANY_OPTIONS }
  for _, name in ipairs { ... } do
    known.names[name] = true
  end
  for name in pairs(method.options) do
    known.names[name] = true
  end
  return function(owner, key, value)
    if key == "lr_scale" and value ~= nil and not known.names[key] then
      check.fail(method.name, "a group has no lr_scale; assign its lr, or the optimizer's lr_scale")
    end
    settings.check(known, owner, key, value)
    rawset(owner, key, value)
  end
end

---@param opt Optimizer
---@return Internals
local function internals_of(opt)
  local own = type(opt) == "table" and getmetatable(opt) and getmetatable(opt)[INTERNALS]
  return own or check.fail("optimizer", "call its methods with a colon, as in opt:step()")
end

---@param method Method
---@param group table
---@return table<string, boolean> every slot but `master`, and whether the group needs it
local function slots_for(method, group)
  local slots = method.optional_slots and method.optional_slots(group) or {}
  for _, slot in ipairs(method.slots) do
    slots[slot] = true
  end
  return slots
end

---@param slot string
---@param weight Tensor
---@return integer[] shape
---@return string dtype
local function layout_of(slot, weight)
  if slot == "step" then return {}, "float64" end
  return weight.shape, dtype.compute(weight.dtype)
end

---@param slot string
---@param weight Tensor
---@param source Tensor? of its values; zeros otherwise
---@return Tensor
local function new_slot(slot, weight, source)
  local shape, wide = layout_of(slot, weight)
  local x = neap.zeros(shape, { dtype = wide, device = weight.device })
  return core.pin(source and x:copy_(source:detach()) or x)
end

---A parameter's state, made if need be, and following the parameter if it has been moved or cast.
---@param states table<Tensor, table<string, Tensor>>
---@param weight Tensor
---@param part Tensor of it, which this rank updates
---@param slots table<string, boolean> those that it needs
---@return table<string, Tensor>
local function state_of(states, weight, part, slots)
  local state, place = states[weight], weight.device .. weight.dtype
  if not state or getmetatable(state).place ~= place then
    local old = state or {}
    state = setmetatable({}, { place = place })
    for slot, x in pairs(old) do
      if slot ~= "master" then state[slot] = new_slot(slot, part, x) end
    end
    if dtype.is_half[weight.dtype] then
      state.master = new_slot("master", part, old.master or part)
    end
    states[weight] = state
  end
  for slot, is_needed in pairs(slots) do
    if is_needed and not state[slot] then state[slot] = new_slot(slot, part) end
  end
  return state
end

---The learning rate as a tensor, which is rewritten when the number changes.
---@param rates table<string, { value: number, tensor: Tensor }>
---@param lr number
---@param device string
---@return Tensor
local function rate_on(rates, lr, device)
  rates[device] = rates[device] or { tensor = core.pin(core.ops.empty("float64", device)) }
  local rate = rates[device]
  if rate.value ~= lr then rate.tensor:fill_(lr) end
  rate.value = lr
  return rate.tensor
end

---@param method Method
---@param group ParameterGroup
local function check_group(method, group)
  for key, spec in pairs(method.options) do
    local kind = type(spec) == "table" and spec[1] or type(spec)
    if group[key] ~= nil or type(spec) ~= "table" or spec[2] ~= nil then
      check.argument(method.name, key, kind, group[key])
    end
  end
  if method.check then method.check(group) end
end

---Makes a plain table in `opt.groups` a group.
---@param opt Optimizer
---@param group table a list of tensors under `params`, and options
local function adopt(opt, group)
  local method, options = internals_of(opt).method, {}
  for key, value in pairs(group) do
    if key ~= "params" then options[key] = value end
  end
  check.options(method.name, method.options)(options)
  setmetatable(group, { __index = opt, __newindex = field_setter(method, "params") })
  tracing.varying[group] = RATES
end

---The parameters that the groups have now, which a user may have added to.
---@param opt Optimizer
---@return Tensor[]
local function params_of(opt)
  local name, params, seen = internals_of(opt).method.name, {}, {}
  for _, group in ipairs(opt.groups) do
    if not getmetatable(check.argument(name, "a group", "table", group)) then adopt(opt, group) end
    for _, weight in ipairs(check.argument(name, "params", "tensors", group.params)) do
      params[#params + 1] = weight
      if not weight.is_leaf or not dtype.has_gradient(weight.dtype) then
        check.fail(name, "parameter %d is not a float leaf; make it with nn.parameter", #params)
      elseif seen[weight] then
        check.fail(name, "parameters %d and %d are the same tensor", seen[weight], #params)
      end
      seen[weight] = #params
    end
  end
  return params
end

---@param opt Optimizer
local function check_groups(opt)
  params_of(opt)
  for _, group in ipairs(opt.groups) do
    check_group(internals_of(opt).method, group)
    replicas.of(opt).check(group.params)
  end
end

---Gives a group's learning rate on a device.
---@param opt Optimizer
---@param g integer
---@param group ParameterGroup
---@return fun(device: string): Tensor
local function rate_reader(opt, g, group)
  local own = internals_of(opt)
  local lr = group.lr * check.argument(own.method.name, "lr_scale", "amount", opt.lr_scale)
  if tracing.current then
    return function(device) return tracing.scalar(lr, device) end
  end
  own.rates[g] = own.rates[g] or {}
  return function(device) return rate_on(own.rates[g], lr, device) end
end

---The two parts of a complex parameter are updated as two real ones.
---@param method Method
---@param entry Entry
---@return Entry
local function as_real(method, entry)
  if not dtype.is_complex(entry.weight.dtype) then return entry end
  if method.needs_whole then check.fail(method.name, "not defined for complex parameters") end
  local state = {}
  for slot, x in pairs(entry.state) do
    state[slot] = slot == "step" and x or x:view_as_real()
  end
  return { weight = entry.weight:view_as_real(), grad = entry.grad:view_as_real(), state = state }
end

---@param opt Optimizer
---@param weight Tensor
---@param x Tensor of its shape
---@return Tensor part that this rank updates
local function part_of(opt, weight, x)
  return absent.part(weight, x) or replicas.of(opt).part(weight, x)
end

---@param opt Optimizer
---@param weight Tensor
---@param slot string
---@param part Tensor of that
---@return Tensor copy of the whole slot, which for a sharded weight is sharded too, on the CPU
local function whole_of(opt, weight, slot, part)
  if not absent.sharded(weight) then return replicas.of(opt).whole(weight, part) end
  local copy = part:to "cpu"
  return (assert(absent.whole(weight, rawequal(copy, part) and part:clone() or copy, slot)))
end

---@param opt Optimizer
local function step(opt)
  local own, ranks, updated = internals_of(opt), replicas.of(opt), {}
  check_groups(opt)
  for g, group in ipairs(opt.groups) do
    local entries, slots = {}, slots_for(own.method, group)
    for _, weight in ipairs(group.params) do
      local holder = absent.holder(weight)
      local grad = holder.grad
      if grad then
        local part = part_of(opt, weight, weight)
        local state = core.untraced(state_of, own.states, weight, part, slots)
        grad = rawequal(holder, weight) and ranks.part(weight, grad) or grad
        local entry = { parameter = weight, weight = part, grad = grad, state = state }
        entries[#entries + 1] = as_real(own.method, entry)
        updated[#updated + 1] = weight
      end
    end
    own.method.update(group, entries, rate_reader(opt, g, group))
  end
  ranks.finish(updated)
end

---Updates every parameter that has a gradient.
---@param surplus nil
function Optimizer:step(surplus)
  internals_of(self)
  if surplus ~= nil then
    check.fail("step", "it takes no argument; call backward first, and assign opt.lr for a rate")
  end
  core.keep(core.mark(), neap.no_grad(step, self))
end

---Drops the gradients.
function Optimizer:zero_grad()
  internals_of(self)
  for _, group in ipairs(self.groups) do
    for _, weight in ipairs(group.params) do
      weight.grad = nil
    end
  end
end

---A copy of the state, as tensors named like "3.exp_avg" after each parameter's position, and the
---learning rates as "lr", "lr_scale" and "groups.2.lr".
---@return table<string, Tensor>
function Optimizer:state_dict()
  local own, saved = internals_of(self), {}
  for i, weight in ipairs(params_of(self)) do
    local state = own.states[weight] or {}
    for _, slot in ipairs(check.sorted_keys(state)) do
      local x = state[slot]
      saved[i .. "." .. slot] = slot == "step" and x:clone() or whole_of(self, weight, slot, x)
    end
  end
  saved.lr = neap.tensor(self.lr, { dtype = "float64" })
  saved.lr_scale = neap.tensor(self.lr_scale, { dtype = "float64" })
  for g, group in ipairs(self.groups) do
    local lr = rawget(group, "lr")
    saved["groups." .. g .. ".lr"] = lr and neap.tensor(lr, { dtype = "float64" })
  end
  return saved
end

---Sorts a saved state by parameter, and raises if any of it does not fit.
---@param opt Optimizer
---@param saved table<string, Tensor>
---@return table<Tensor, table<string, Tensor>> states
---@return table<table, number> rates by owner
local function sort_saved(opt, saved)
  local own, name, states, rates = internals_of(opt), "load_state_dict", {}, {}
  local params = params_of(opt)
  for key, x in pairs(check.argument(name, "the state", "table", saved)) do
    check.argument(name, tostring(key), "tensor", x)
    local owner = key == "lr" and opt
      or opt.groups[tonumber(tostring(key):match "^groups%.(%d+)%.lr$")]
    local position, slot = tostring(key):match "^(%d+)%.(.+)$"
    local weight = params[tonumber(position)]
    local is_slot = weight and (slot == "master" or slots_for(own.method, opt)[slot] ~= nil)
    if not owner and not is_slot and key ~= "lr_scale" then
      check.fail(name, "this optimizer has no %s", check.describe(key))
    end
    local wanted = check.shape_text(is_slot and layout_of(slot, weight) or {})
    local given = check.shape_text(x.shape)
    if given ~= wanted then
      check.fail(name, "%s has shape %s; it must be %s", key, given, wanted)
    end
    if owner then
      rates[owner] = x:item()
    elseif is_slot then
      states[weight] = states[weight] or {}
      states[weight][slot] = x
    end
  end
  for i, weight in ipairs(params) do
    for _, slot in ipairs(states[weight] and own.method.slots or {}) do
      if not states[weight][slot] then check.fail(name, "the state lacks '%d.%s'", i, slot) end
    end
  end
  return states, rates
end

---Takes up a `state_dict`. If it does not fit, nothing is changed.
---@param saved table<string, Tensor>
function Optimizer:load_state_dict(saved)
  local own = internals_of(self)
  local states, rates = sort_saved(self, saved)
  for owner, lr in pairs(rates) do
    owner.lr = lr
  end
  self.lr_scale, own.states = saved.lr_scale and saved.lr_scale:item() or 1, {}
  for _, weight in ipairs(params_of(self)) do
    local state = states[weight]
    for _, slot in ipairs(check.sorted_keys(state or {})) do -- in one order, as each may be gathered
      if slot ~= "step" then state[slot] = part_of(self, weight, state[slot]) end
    end
    own.states[weight] = state and setmetatable(state, {})
    if state then state_of(own.states, weight, part_of(self, weight, weight), {}) end
  end
end

---A class whose own methods each get a checked optimizer, their argument, and the usual method.
---@param methods table<string, function>
---@return table
local function overridden(methods)
  local class = setmetatable({}, { __index = Optimizer })
  for name, own in pairs(methods) do
    class[name] = function(opt, argument)
      check_groups(opt)
      return own(opt, argument, Optimizer[name])
    end
  end
  return class
end

---Makes the constructor of a kind of optimizer.
---@param method Method
---@return fun(parameters: Tensor[]|ParameterGroup[], options: table?): Optimizer
return function(method)
  local spec = { lr_scale = { "amount", 1 } }
  for key, option in pairs(method.options) do
    spec[key] = option
  end
  local read = check.signature(method.name, "parameters:table", spec)
  local set_field = field_setter(method, "groups", "lr_scale")
  local class = method.methods and overridden(method.methods) or Optimizer
  return function(...)
    local parameters, options = read(...)
    local own = { method = method, states = {}, rates = {} }
    local meta = { __index = class, __newindex = set_field, [INTERNALS] = own }
    local opt = setmetatable({ groups = {} }, meta)
    for key, value in pairs(options) do
      local is_default_list = type(value) == "table" and value == spec[key][2]
      opt[key] = is_default_list and { unpack(value) } or value
    end
    local is_grouped = type(parameters[1]) == "table"
    for g, given in ipairs(is_grouped and parameters or { { params = parameters } }) do
      local group = {}
      for key, value in pairs(check.argument(method.name, "a group", "table", given)) do
        group[key] = value
      end
      local params = check.argument(method.name, "params", "tensors", given.params)
      opt.groups[g], group.params = group, table.move(params, 1, #params, 1, {})
    end
    check_groups(opt)
    if #params_of(opt) == 0 then check.fail(method.name, "got no parameters") end
    tracing.optimizers[opt], tracing.varying[opt] = method, RATES
    return opt
  end
end
