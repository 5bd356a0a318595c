-- What follows the ids in a call of a language model, and how it reaches the attention layers.
local capacity = require "neap.nn.capacity"
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local module = require "neap.nn.module"
local neap = require "neap.ops"

local pass = {}

local OPTIONS = { mask = { "tensor" }, positions = { "tensor" }, documents = { "tensor" } }

---@param name string of the model
---@param option string
---@param x Tensor
---@param ids Tensor
---@return Tensor x with the shape of the ids
local function for_each_token(name, option, x, ids)
  if option == "mask" and x.dtype ~= "bool" then
    check.fail(name, "the mask is %s; it must be bool, and false at padding", x.dtype)
  elseif option ~= "mask" and not dtype.is_integer(x.dtype) then
    check.fail(name, "the %s are %s; they must be integers", option, x.dtype)
  end
  local shape, wanted = check.shape_text(x.shape), check.shape_text(ids.shape)
  if shape ~= wanted and not (x.ndim <= ids.ndim and x.ndim > 0 and x:numel() == x:size(-1)) then
    check.fail(name, "%s has shape %s, and the ids have %s", option, shape, wanted)
  elseif x:size(-1) ~= ids:size(-1) then
    check.fail(name, "%s has %d tokens, and the ids have %d", option, x:size(-1), ids:size(-1))
  end
  return x:to(ids.device):expand(ids.shape)
end

---@param mask Tensor? [..., T]
---@param documents Tensor? [..., T]
---@return Tensor visible [..., 1, T or 1, T]
---@return Tensor positions [..., T], which count the tokens that each may see up to itself
local function visibility(mask, documents)
  local visible = mask and mask:unsqueeze(-2)
  if documents then
    local same = documents:unsqueeze(-1):eq(documents:unsqueeze(-2))
    visible = visible and same:logical_and(visible) or same
  end
  local counts = documents and neap.tril(visible):sum(-1) or neap.cumsum(mask, -1)
  return neap.unsqueeze(visible, -3), counts:clamp(1)
end

---Makes the reader of a model's arguments.
---@param name string
---@return fun(ids: Tensor, given: table|Tensor?, ...): neap.Pass?
function pass.reader(name)
  local read_options = check.options(name, OPTIONS)
  return function(ids, given, ...)
    for i = 1, select("#", ...) do
      if select(i, ...) ~= nil then check.fail(name, "argument %d is one too many", i + 2) end
    end
    local around, fitted = context.get(), {}
    for option, x in pairs(read_options(check.is_tensor(given) and { mask = given } or given)) do
      fitted[option] = for_each_token(name, option, x, check.argument(name, "ids", "tensor", ids))
    end
    if around and around.attend then
      if next(fitted) then check.fail("generate", "a forward with options needs cache = false") end
      return around
    end
    if not next(fitted) then return nil end
    local mask, positions
    if fitted.mask or fitted.documents then
      mask, positions = visibility(fitted.mask, fitted.documents)
    end
    -- Under `recompute` they are needed again after the call has freed its temporaries.
    positions = core.pin(core.share(fitted.positions or positions))
    return { attended = 0, mask = mask and core.pin(mask), positions = positions }
  end
end

---Calls a block or an attention layer, and raises if it has no way to use the mask.
---@param what string the part, for a message
---@param part any
---@param x Tensor
---@param mask Tensor?
---@return Tensor
function pass.call_masked(what, part, x, mask)
  if not mask or module.stock_name(part) == "Identity" then return (part(x)) end
  if capacity(part) > 0 then return (part(x, mask)) end
  local current = context.get() ---@type neap.Pass?
  local before = current and current.attended
  x = part(x)
  if not (current and current.mask == mask and current.attended > before) then
    check.fail(what, "it would ignore the mask; give its forward the arguments (x, mask)")
  end
  return x
end

return pass
