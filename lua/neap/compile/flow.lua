-- The order that steps must keep, as a graph whose nodes can be joined.
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---@class Node
---@field places integer[] of its steps, rising
---@field before table<Node, boolean>
---@field after table<Node, boolean>

---@class Flow
---@field nodes Node[] for each step's place, the node that holds it
local Flow = {}
Flow.__index = Flow

---Whether a path leads from `a` to `b` by way of another node.
---@param a Node
---@param b Node
---@param latest integer no step past this place has been joined to an earlier one
---@return boolean
local function has_detour(a, b, latest)
  local pending, seen = { a }, {}
  while #pending > 0 do
    local node = table.remove(pending)
    if node ~= a and node.after[b] then return true end
    for later in pairs(node.after) do
      if later ~= b and not seen[later] and later.places[1] <= latest then
        pending[#pending + 1], seen[later] = later, true
      end
    end
  end
  return false
end

---@param a Node
---@param b Node
---@return integer[]
function Flow.places(a, b)
  local places = { unpack(a.places) }
  for _, place in ipairs(b.places) do
    places[#places + 1] = place
  end
  table.sort(places)
  return places
end

---Makes `b` part of `a`, unless something must run between them. Joins must be tried in the order
---of their latest steps.
---@param a Node
---@param b Node
---@param latest integer
---@return boolean
function Flow:join(a, b, latest)
  if has_detour(a, b, latest) or has_detour(b, a, latest) then return false end
  for node in pairs(b.before) do
    node.after[b], node.after[a], a.before[node] = nil, true, true
  end
  for node in pairs(b.after) do
    node.before[b], node.before[a], a.after[node] = nil, true, true
  end
  a.before[a], a.after[a], a.before[b], a.after[b] = nil, nil, nil, nil
  a.places = Flow.places(a, b)
  for _, place in ipairs(b.places) do
    self.nodes[place] = a
  end
  return true
end

---Gives the test of whether anything outside `node` can see a view.
---@param node Node
---@param uses table<Buffer, Use[]>
---@return fun(v: View): boolean
function Flow:escapes(node, uses)
  return function(v)
    for _, use in ipairs(uses[v.buffer]) do
      if self.nodes[use.at] ~= node and view.overlap(use.view, v) then return true end
    end
    return not view.is_private(v.buffer)
  end
end

---The nodes in an order that can run: each where its last step was, or sooner if it is needed.
---@return Node[]
function Flow:order()
  local order, done = {}, {}
  local function take(node)
    if done[node] then return end
    done[node] = true
    local needed = {}
    for earlier in pairs(node.before) do
      needed[#needed + 1] = earlier
    end
    table.sort(needed, function(a, b) return a.places[1] < b.places[1] end)
    for _, earlier in ipairs(needed) do
      take(earlier)
    end
    order[#order + 1] = node
  end
  for place, node in ipairs(self.nodes) do
    if node.places[#node.places] == place then take(node) end
  end
  return order
end

---@param steps Step[]
---@return Flow
return function(steps)
  local nodes = {}
  for place = 1, #steps do
    nodes[place] = { places = { place }, before = {}, after = {} }
  end
  step.each_hazard(steps, function(earlier, later)
    nodes[earlier].after[nodes[later]], nodes[later].before[nodes[earlier]] = true, true
  end)
  return setmetatable({ nodes = nodes }, Flow)
end
