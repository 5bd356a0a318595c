-- What follows the ids in a call of a language model, and how it reaches the attention layers.
local capacity = require "neap.nn.capacity"
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local module = require "neap.nn.module"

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

---Under `recompute` a pass is needed again, after the call has freed its temporaries.
---@param x Tensor?
---@return Tensor?
local function lasting(x) return x and core.pin(core.share(x)) end

---The options of a call, each with a value for every token.
---@param name string of the model
---@param read_options fun(given: table?): table<string, Tensor>
---@param ids Tensor
---@param given table|Tensor|nil a tensor is the mask
---@param ... nil
---@return table<string, Tensor>
function pass.fit(name, read_options, ids, given, ...)
  for i = 1, select("#", ...) do
    if select(i, ...) ~= nil then check.fail(name, "argument %d is one too many", i + 2) end
  end
  local fitted = {}
  for option, x in pairs(read_options(check.is_tensor(given) and { mask = given } or given)) do
    fitted[option] = for_each_token(name, option, x, check.argument(name, "ids", "tensor", ids))
  end
  return fitted
end

---@param mask Tensor? [..., T]
---@return neap.Pass? that hides the padding from every attention layer
function pass.masked(mask)
  return mask and { attended = 0, mask = lasting(mask:unsqueeze(-2):unsqueeze(-2)) }
end

---Makes the reader of a language model's arguments.
---@param name string
---@return fun(ids: Tensor, given: table|Tensor?, ...): neap.Pass?
function pass.reader(name)
  local read_options = check.options(name, OPTIONS)
  return function(...)
    local around, fitted = context.get(), pass.fit(name, read_options, ...)
    if around and around.attend then
      if next(fitted) then check.fail("generate", "a forward with options needs cache = false") end
      return around
    end
    if not next(fitted) then return nil end
    local mask, documents = fitted.mask, fitted.documents
    documents = documents and documents:to "int64"
    return {
      attended = 0,
      mask = lasting(mask and mask:unsqueeze(-2):unsqueeze(-2)),
      documents = lasting(documents),
      positions = lasting(fitted.positions or require("neap.nn.masks").positions(mask, documents)),
      angles = {},
    }
  end
end

---The library's layers read the documents from the pass. A user's own gets them in its mask.
---@param current neap.Pass
---@param mask Tensor?
---@return Tensor
local function with_documents(current, mask)
  local masks = require "neap.nn.masks"
  current.written_out = current.written_out
    or core.pin(masks.write_out(current.mask, current.documents))
  return masks.both(mask ~= current.mask and mask or nil, current.written_out) --[[@as Tensor]]
end

---Calls a block or an attention layer, and raises if it has no way to use the mask or the documents.
---@param what string the part, for a message
---@param part any
---@param x Tensor
---@param mask Tensor?
---@return Tensor
function pass.call_masked(what, part, x, mask)
  local current, stock = context.get(), module.stock_name(part) ---@type neap.Pass?, string?
  local packed = current and current.documents and current
  mask = mask or current and current.mask -- which a wrapper or a hook need not pass on
  if not (mask or packed) or stock == "Identity" then return (part(x)) end
  if stock == "Block" or stock == "PostNormBlock" or stock == "SelfAttention" then
    return (part(x, mask))
  end
  if capacity(part) > 0 then return (part(x, packed and with_documents(packed, mask) or mask)) end
  local before = current and current.attended
  x = part(x)
  local is_own = current and (mask == current.mask or mask == current.written_out)
  if not (current and is_own and current.attended > before) then
    check.fail(what, "it would ignore the mask; give its forward the arguments (x, mask)")
  end
  return x
end

return pass
