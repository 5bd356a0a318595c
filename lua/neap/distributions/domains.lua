-- The sets in which parameters and values lie.
local core = require "neap.core"

---@class Domain
---@field text string
---@field holds fun(x: Tensor, p: Parameters?): Tensor a mask with the dimensions of `x`
---@field dims integer? how many last dimensions one member has
---@field takes? fun(x: number): boolean the same test of a number
---@field is_wide boolean? only NaN lies outside it

local domains = {}

local HUGE, KEEP = math.huge, { keepdim = true }

---@param text string
---@param low number
---@param high number
---@param is_whole boolean?
---@return Domain
local function range(text, low, high, is_whole)
  return {
    text = text,
    takes = function(x) return x >= low and x <= high and not (is_whole and x % 1 ~= 0) end,
    holds = function(x)
      local is_inside = x:ge(low):logical_and(x:le(high))
      return is_whole and is_inside:logical_and((x - x:floor()):eq(0)) or is_inside
    end,
    is_wide = low == -HUGE,
  }
end

domains.real = range("a number", -HUGE, HUGE)
domains.amount = range("0 or more", 0, HUGE)
domains.share = range("from 0 to 1", 0, 1)
domains.count = range("a whole number, 0 or more", 0, HUGE, true)
domains.bit = range("0 or 1", 0, 1, true)

---@type Domain
domains.positive = {
  text = "above 0",
  takes = function(x) return x > 0 end,
  holds = function(x) return x:gt(0) end,
}

---@type Domain
domains.chance = {
  text = "above 0 and at most 1",
  takes = function(x) return x > 0 and x <= 1 end,
  holds = function(x) return x:gt(0):logical_and(x:le(1)) end,
}

---Vectors of members.
---@param domain Domain
---@return Domain
function domains.vector(domain)
  return {
    text = domain.text,
    dims = 1,
    is_wide = domain.is_wide,
    holds = function(x) return domain.holds(x):all(-1, KEEP) end,
  }
end

---@type Domain
domains.weights = {
  text = "0 or more, with a finite sum above 0 in each row",
  dims = 1,
  holds = function(x)
    local sum = x:sum(-1, KEEP)
    return x:ge(0):all(-1, KEEP):logical_and(sum:gt(0)):logical_and(sum:isfinite())
  end,
}

---@type Domain
domains.scores = {
  text = "below infinity, with a finite one in each row",
  dims = 1,
  is_wide = true,
  holds = function(x) return x:max(-1, KEEP):isfinite() end,
}

---Vectors of `domain` that add up to `total(p)`, within `slack(p)`.
---@param domain Domain
---@param total fun(p: Parameters): Tensor|number
---@param slack fun(p: Parameters): number
---@return Domain
function domains.adding_up(domain, total, slack)
  return {
    text = domain.text,
    dims = 1,
    holds = function(x, p)
      ---@cast p Parameters
      local is_whole = core.ops.le((x:sum(-1, KEEP) - total(p)):abs(), slack(p))
      return domain.holds(x):all(-1, KEEP):logical_and(is_whole)
    end,
  }
end

return domains
