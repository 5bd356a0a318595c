-- Copying each of N rows to K places, and adding those up again. `owners` [N K] has the row at each
-- place, and `places` [N, K] the places of each row. Each op is the other's gradient, so neither
-- needs a scatter.
local core = require "neap.core"

local routing = {}

---@alias Route fun(x: Tensor, owners: Tensor, places: Tensor): Tensor

---@param transpose "spread"|"collect"
---@param move Route
---@return Route
local function route(transpose, move)
  local function backward(g, _, saved) return routing[transpose](g, saved[2], saved[3]) end
  return function(x, owners, places)
    local moved = move(x:detach(), owners, places)
    if not (x.requires_grad and core.modes()) then return moved end
    return core.ops.custom(moved, { x, owners, places }, core.closure(backward))
  end
end

routing.spread = route("collect", function(x, owners) return x[owners] end)
routing.collect = route("spread", function(x, _, places) return x[places]:sum(2) end)

return routing
