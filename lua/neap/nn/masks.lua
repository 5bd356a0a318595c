-- Which tokens see each other, and where each stands in its document.
local neap = require "neap.ops"

local masks = {}

---@param mask Tensor? bool, or numbers to add
---@param visible Tensor? bool
---@return Tensor?
function masks.both(mask, visible)
  if not (mask and visible) or mask == visible then return mask or visible end
  return mask.dtype == "bool" and mask:logical_and(visible) or visible:where(mask, -math.huge)
end

---The tokens of the same document, up to each and with it, that are not padding. A document need not
---be in one piece, so a stable sort brings its tokens together.
---@param mask Tensor? [..., T]
---@param documents Tensor? [..., T]
---@return Tensor positions [..., T], at least 1
function masks.positions(mask, documents)
  if not documents then return neap.cumsum(mask, -1):clamp(1) end
  local sorted, order = documents:sort(-1)
  local counted = mask and mask:gather(-1, order):to "int64" or neap.ones_like(order)
  local totals, is_first = counted:cumsum(-1), sorted:ne(sorted:roll(1, -1))
  local numbers, zeros = is_first:cumsum(-1):clamp(1), neap.zeros_like(order)
  local before = zeros:scatter_add(-1, numbers, (totals - counted) * is_first):gather(-1, numbers)
  return zeros:scatter(-1, order, totals - before):clamp(1)
end

---@param mask Tensor? [..., 1, 1, T]
---@param documents Tensor [..., T]
---@return Tensor visible [..., 1, T, T]
function masks.write_out(mask, documents)
  local same = documents:unsqueeze(-1):eq(documents:unsqueeze(-2)):unsqueeze(-3)
  return mask and same:logical_and(mask) or same
end

return masks
