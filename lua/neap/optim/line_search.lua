-- Finds a step that meets the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and
-- Wright's Numerical Optimization, with cubic interpolation.

---The function at one step along a direction.
---@class LinePoint
---@field t number
---@field loss number
---@field slope number
---@field gradient Tensor

local DECREASE, CURVATURE, LEAST_MOVE = 1e-4, 0.9, 1e-9

---Where the cubic through two points is least, within bounds; or their middle, if it has no minimum.
---@param a LinePoint
---@param b LinePoint
---@param low number
---@param high number
---@return number
local function cubic_minimum(a, b, low, high)
  if a.t > b.t then return cubic_minimum(b, a, low, high) end
  local bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
  local root = math.sqrt(bend * bend - a.slope * b.slope)
  local t = b.t - (b.t - a.t) * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root))
  return t == t and math.min(math.max(t, low), high) or (low + high) / 2
end

---A loss of NaN has not fallen.
---@param start LinePoint
---@param point LinePoint
---@return boolean
local function has_fallen(start, point)
  return point.loss <= start.loss + DECREASE * point.t * start.slope
end

---@param start LinePoint
---@param point LinePoint
---@return boolean
local function is_flat(start, point) return math.abs(point.slope) <= -CURVATURE * start.slope end

---@param a LinePoint
---@param b LinePoint
---@return LinePoint lower
---@return LinePoint higher
local function by_loss(a, b)
  if b.loss < a.loss then return b, a end
  return a, b
end

---Narrows a bracket that holds such a step.
---@param at fun(t: number): LinePoint
---@param start LinePoint
---@param best LinePoint
---@param other LinePoint
---@param tries integer
---@param reach number
---@return LinePoint
local function zoom(at, start, best, other, tries, reach)
  local was_near = false
  for _ = 1, tries do
    local low, high = math.min(best.t, other.t), math.max(best.t, other.t)
    if (high - low) * reach < LEAST_MOVE then break end
    -- A trial may come near an end once, but not twice in a row, or the bracket would barely shrink.
    local t, margin = cubic_minimum(best, other, low, high), (high - low) / 10
    local is_near = math.min(high - t, t - low) < margin
    if is_near and (was_near or t <= low or t >= high) then
      t, is_near = high - t < t - low and high - margin or low + margin, false
    end
    was_near = is_near
    local point = at(t)
    if not has_fallen(start, point) or point.loss >= best.loss then
      best, other = by_loss(best, point)
    elseif is_flat(start, point) then
      return point
    else
      best, other = point, point.slope * (other.t - best.t) >= 0 and best or other
    end
  end
  return best
end

---@param at fun(t: number): LinePoint
---@param start LinePoint at a step of 0
---@param t number the first step to try
---@param tries integer how many more to try, at most
---@param reach number the largest element of the direction
---@return LinePoint
return function(at, start, t, tries, reach)
  local before, point = start, at(t)
  for tried = 0, tries - 1 do
    local is_past = not has_fallen(start, point) or (tried > 1 and point.loss >= before.loss)
    if not is_past and is_flat(start, point) then return point end
    if is_past or point.slope >= 0 then
      local best, other = by_loss(before, point)
      return zoom(at, start, best, other, tries - tried, reach)
    end
    t = cubic_minimum(before, point, point.t + (point.t - before.t) / 100, 10 * point.t)
    before, point = point, at(t)
  end
  return (by_loss(start, point))
end
