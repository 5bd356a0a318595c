-- Hooks on a tensor's gradient. The tape holds one function for a tensor, which runs them in turn.
local check = require "neap.base.check"
local core = require "neap.core"
local hooks = require "neap.base.hooks"
local levels = require "neap.base.levels"
local tracing = require "neap.base.tracing"

---For each of those functions, the table that holds its list.
---@type table<function, { list: HookList? }>
local owner_of = setmetatable({}, { __mode = "k" })

---@param x Tensor
---@return string
local function describe(x)
  return ("%s %s on %s"):format(x.dtype, check.shape_text(x.shape), x.device)
end

---@return fun(g: Tensor): Tensor
local function new_runner()
  local owner = {}
  local function run(g)
    if levels.are_open "transpose" then return g end -- it is no gradient, but a jvp's placeholder
    for _, entry in ipairs(owner.list or {}) do
      local new = entry[1](g)
      local found = check.is_tensor(new) and describe(new) or check.describe(new)
      if new ~= nil and found ~= describe(g) then
        check.fail("backward", "a hook gave %s for a gradient that is %s", found, describe(g))
      end
      g = new or g
    end
    return g
  end
  local function runner(g) return (tracing.current and tracing.current.followed(run) or run)(g) end
  owner_of[runner] = owner
  return runner
end

---A replay runs no Lua, so it could not change the hooks of a tensor that outlasts it.
---@param x Tensor
local function check_recording(x)
  if tracing.current and (select(2, core.hook(x)) or select(5, core.memory_of(x))) then
    tracing.current.refuse "it changes the hooks of a leaf, or of a tensor that was made outside"
  end
end

---@param x Tensor
---@param fn fun(g: Tensor): Tensor?
---@return HookHandle
return function(x, fn)
  if not x.requires_grad then check.fail("register_hook", "x does not require a gradient") end
  if core.is_repeating() then return { remove = function() end } end -- the first run has added it
  check_recording(x)
  local runner = core.hook(x) or new_runner()
  core.set_hook(x, runner)
  local owner, weak = owner_of[runner], setmetatable({ x }, { __mode = "v" })
  local handle = hooks.add(owner, "list", fn)
  local function remove()
    handle.remove()
    local tensor = weak[1]
    if owner.list or not core.layout(tensor) or core.hook(tensor) ~= runner then return end
    check_recording(tensor)
    core.set_hook(tensor, nil)
  end
  return { remove = remove }
end
