-- Modules: objects that own tensors and other modules.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local fields = require "neap.base.fields"
local modules = require "neap.base.modules"
local settings = require "neap.base.settings"
local surplus = require "neap.nn.surplus"
local tracing = require "neap.base.tracing"

local keys_of = modules.keys_of

---The keys under which a module keeps its hooks. They are no names, so a search passes them by.
local BEFORE, AFTER = {}, {}

---@return table
local function paths() return require "neap.nn.paths" end

local M = {}

---@class Module
---@field training boolean
---@field init function
---@field forward function
---@field [string] any
---@overload fun(...): any
local Module = { training = true }

---@type table<Tensor, boolean>
local is_parameter = setmetatable({}, { __mode = "k" })

M.is_module = modules.is_module

---@param module Module
---@return string the name of its class
function M.name(module) return getmetatable(module).__name end

---The class's name, if this is one of the library's modules and runs the `forward` that it came with.
---@param value any
---@return string?
function M.stock_name(value)
  local own = M.is_module(value) and getmetatable(value).own_forward
  return own and own == value.forward and M.name(value) or nil
end

---@param value any
---@return boolean
function M.has_hooks(value)
  return M.is_module(value) and (rawget(value, BEFORE) or rawget(value, AFTER)) ~= nil
end

---The same as `stock_name`, if also no hook runs. Only then may other code stand in for a call.
---@param value any
---@return string?
function M.bare_name(value) return not M.has_hooks(value) and M.stock_name(value) or nil end

---@param receiver any of a method
---@return Module
local function checked(receiver)
  if not M.is_module(receiver) then
    check.fail("module", "call its methods with a colon, as in model:eval()")
  end
  return receiver
end

---Marks a tensor as something to train. The result shares its memory.
---@param x Tensor
---@return Tensor
function M.parameter(x)
  local parameter = core.pin(check.argument("parameter", "x", "tensor", x):detach())
  parameter.requires_grad = true
  is_parameter[parameter] = true
  if core.is_contiguous(parameter) then absent.note_made(parameter) end -- or it may be uninitialised
  return parameter
end

---@param entries { [1]: string, [2]: any }[]
---@return any[]
local function without_names(entries)
  for i, entry in ipairs(entries) do
    entries[i] = entry[2]
  end
  return entries
end

---@param value any
---@return boolean?
local function is_trained(value) return is_parameter[value] end

---A list of `{ name, tensor }`, in the order of assignment, with shared parameters once.
---@return { [1]: string, [2]: Tensor }[]
function Module:named_parameters()
  return tracing.search(paths().distinct, checked(self), is_trained)
end

---The same for the tensors that are not parameters.
---@param module Module
---@return { [1]: string, [2]: Tensor }[]
function M.named_buffers(module)
  return paths().distinct(module, function(x) return check.is_tensor(x) and not is_parameter[x] end)
end

---@return Tensor[]
function Module:parameters() return without_names(checked(self):named_parameters()) end

---A list of `{ name, module }`: this one, named "", and all those under it, with shared ones once.
---@return { [1]: string, [2]: Module }[]
function Module:named_modules()
  local list = tracing.search(paths().distinct, checked(self), M.is_module)
  table.insert(list, 1, { "", self })
  return list
end

---@return Module[]
function Module:modules() return without_names(Module.named_modules(self)) end

---@param ... string a name, as `named_modules` gives
---@return Module
function Module:get_submodule(...) return paths().get(checked(self), ...) end

---Replaces the module with this name. Unless `strict`, it may also add one to an owner that exists.
---@param ... string|Module|{ strict: boolean? } the name, the module and options
function Module:set_submodule(...) paths().set(checked(self), ...) end

---@alias Registering fun(self: Module, hook: function, options: { prepend: boolean? }?): HookHandle

---@param name string of a method that adds a hook
---@param key table
---@return Registering
local function registering(name, key)
  local read = check.signature(name, "hook:callable", { prepend = false })
  return function(self, ...)
    checked(self)
    local hook, options = read(...)
    return require("neap.base.hooks").add(self, key, hook, options.prepend)
  end
end

---`hook(module, arguments)` comes before each `forward`, and may give other arguments.
---@type Registering
Module.register_forward_pre_hook = registering("register_forward_pre_hook", BEFORE)

---`hook(module, arguments, ...)` gets the results of each `forward`, and may give others.
---@type Registering
Module.register_forward_hook = registering("register_forward_hook", AFTER)

---Every parameter and buffer by name. The tensors share the module's memory.
---@return table<string, Tensor>
function Module:state_dict()
  local state = {}
  paths().walk(checked(self), function(name, value)
    if check.is_tensor(value) then state[name] = value:detach() end
    for part, blocks in pairs(check.is_quantized(value) and value:state_dict() or {}) do
      state[name .. "." .. part] = blocks
    end
  end)
  return state
end

local read_load = check.signature("load_state_dict", "state:table", { strict = true })

---Copies in the values of a `state_dict`. If any shape differs, or any name, nothing is changed.
---With `strict = false` names may differ, and it gives the missing and the unexpected ones.
---@param ... table<string, Tensor>|{ strict: boolean? }
---@return Module|string[] self or missing
---@return string[]? unexpected
function Module:load_state_dict(...)
  local own, state, options = checked(self):state_dict(), read_load(...)
  local missing, unexpected = {}, {}
  for name in pairs(state) do
    if not own[name] and options.strict then
      check.fail("load_state_dict", "the module has no %s", check.describe(name))
    end
    unexpected[name] = not own[name] or nil
  end
  for name, x in pairs(own) do
    if state[name] == nil and not options.strict then
      missing[name], own[name] = true, nil
    else
      local given = check.argument("load_state_dict", name, "tensor", state[name])
      local shape, wanted = check.shape_text(given.shape), check.shape_text(x.shape)
      if shape ~= wanted then
        check.fail("load_state_dict", "%s has shape %s; it must be %s", name, shape, wanted)
      end
    end
  end
  for _, name in ipairs(check.sorted_keys(own)) do -- ranks must read sharded tensors in one order
    own[name]:copy_(state[name]:detach())
  end
  if options.strict then return self end
  return check.sorted_keys(missing), check.sorted_keys(unexpected)
end

---@param x Tensor
---@param target string
local function move(x, target)
  local is_device = check.names_device(target)
  local source = x:detach()
  if dtype.is_complex(x.dtype) and not is_device then target = dtype.complex(target) end
  if
    absent.sharded(x)
    and (is_device and core.describe(target) ~= x.device or not is_device and target ~= x.dtype)
  then
    check.fail(
      "to",
      "a sharded parameter cannot be moved or cast; give its layer a device and a dtype"
    )
  end
  local moved = (is_device or dtype.has_gradient(x.dtype)) and source:to(target) or source
  if moved == source then return end
  local grad = x.grad
  moved.requires_grad = x.requires_grad
  moved.grad = grad and grad:to(target)
  if x.requires_grad then core.set_hook(moved, (core.hook(x))) end
  core.set_data(x, moved)
  if absent.shares[x] then absent.shares[x]:follow(x) end
end

---Moves every tensor to a device, or casts the float ones to a dtype, in place.
---@param ... string
---@return self
function Module:to(...)
  checked(self)
  for i = 1, math.max(select("#", ...), 1) do
    local target = check.argument("to", "the target", "string", (select(i, ...)))
    paths().replace(self, check.is_quantized, function(weight) return weight:to(target) end)
    if not dtype.has_gradient(core.ops.empty(nil, nil, 0):to(target).dtype) then
      check.fail("to", "a module's dtype must be a float, not %s", target)
    end
    for _, entry in ipairs(paths().distinct(self, check.is_tensor)) do
      core.keep(core.mark(), move(entry[2], target))
    end
  end
  return self
end

---Sets `training` here and in every module below.
---@param training boolean? true by default
---@return self
function Module:train(training)
  if training ~= nil then check.argument("train", "training", "boolean", training) end
  for _, module in ipairs(checked(self):modules()) do
    module.training = training ~= false
  end
  return self
end

---@return self
function Module:eval() return checked(self):train(false) end

---Drops the gradients of all parameters.
function Module:zero_grad()
  for _, parameter in ipairs(checked(self):parameters()) do
    parameter.grad = nil
  end
end

---@param module Module
---@return string name of its class
---@return { [1]: string, [2]: any }[] parts the tensors and modules directly under it
local function parts_of(module)
  local parts = {}
  paths().walk(module, function(name, value) parts[#parts + 1] = { name, value } end, true)
  return M.name(module), parts
end

---@type table<Module, Settings>
local settings_of = setmetatable({}, { __mode = "k" })

---From now on, a new field that looks like a slip for one of those so far is an error.
---@param module Module of the library's
---@param lacking string see `absent` in `Settings`
function M.guard_settings(module, lacking)
  settings_of[module] = { title = M.name(module), names = { training = true }, absent = lacking }
  for _, key in ipairs(keys_of[module]) do
    settings_of[module].names[key] = true
  end
end

---The `forward` that a class is made with stores no tensor, so a call frees what it made and did not
---return. Any other may be a user's, and all that it makes is spared, even by the layers round it.
---@param name string
---@param own_forward function?
---@return Module
local function new_class(name, own_forward)
  local class = { forward = own_forward }
  local instance = {
    own_forward = own_forward,
    __index = class,
    __name = name,
    __tostring = function(self) return require "neap.nn.tree"(self, parts_of) end,
    __newindex = function(self, key, value)
      local known = self.forward == own_forward and settings_of[self]
      if known then settings.check(known, self, key, value) end
      table.insert(keys_of[self], key)
      rawset(self, key, value)
    end,
    __call = function(self, ...)
      local forward = self.forward
      if not forward then check.fail(name, "the module has no forward method") end
      fields.note(self)
      local before, after = rawget(self, BEFORE), rawget(self, AFTER)
      if before or after then
        local hooked = require "neap.nn.hooked"
        return surplus.note(core.spare(core.mark(), hooked(self, before, after, ...)))
      end
      local finish = forward == own_forward and core.keep or core.spare
      return surplus.note(finish(core.mark(), forward(self, ...)))
    end,
  }
  return setmetatable(class, {
    __index = Module,
    __call = function(_, ...)
      local self = setmetatable({}, instance)
      modules.add(self)
      if self.init then self:init(...) end
      return self
    end,
  }) --[[@as Module]]
end

core.set_locator(function() return require "neap.nn.running"() end)

---Makes a class of modules. Give it `init` and `forward`; calling the class makes a module, and
---calling a module runs `forward`.
---@param name string
---@return Module
function M.class(name) return new_class(check.argument("module", "the name", "string", name)) end

---A class of the library's, whose calls free their temporaries.
---@param name string
---@param forward function which must store no tensor
---@return Module
function M.builtin(name, forward) return new_class(name, forward) end

return M
