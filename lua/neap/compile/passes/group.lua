-- Gathers nodes into groups that are one kernel each, and orders the groups. Every merge saves a
-- launch or a pass over memory, so all that are legal are made, between the nearest nodes
-- first and then the largest.
local hazards = require "neap.compile.ir.hazards"
local index = require "neap.compile.ir.index"
local relation = require "neap.compile.ir.relation"
local view = require "neap.compile.ir.view"

local gcd = index.gcd

---@class Link: Touch
---@field node Node
---@field access Access
---@field relation Relation? to the read that lists it

---What the nodes of a group, and the edges between them, ask of its axes.
---@class Demands
---@field rows integer the group's rows divide this; 0 for any
---@field unit integer its columns divide this; 0 for any
---@field exact_rows integer?
---@field span integer?
---@field bands integer?
---@field counts integer[]? of its nodes' elements
---@field size integer of its nodes
---@field reduces boolean?
---@field broadcasts boolean?
---@field checks string?
---@field writes_outside boolean?
---@field is_barrier boolean?

---@class Group
---@field nodes Node[] in their first order
---@field demands Demands
---@field place integer
---@field before table<Group, Demands>
---@field after table<Group, Demands>
---@field target Target?
---@field rows integer?
---@field columns integer? a node with longer rows is made in several pieces

local MOST_NODES, MOST_PIECES = 192, 8
local LONGEST_SEARCH = 96 -- groups, for a path round a merge
local LEAST_SHARED = 2 ^ 12 -- elements, for a shared read to be worth a merge
local WIDEST_FAN_OUT = 4 -- past this, a number is for a list of tensors, which should not share a block
local MUST_AGREE = { "exact_rows", "span", "bands", "checks" }
local BARRIER = { is_barrier = true }

---@param r Relation?
---@return Demands
local function demands_of_edge(r)
  if not r then return BARRIER end
  local exact_rows = r.is_broadcast and r.rows or nil
  return {
    rows = r.rows,
    unit = r.unit,
    exact_rows = exact_rows,
    broadcasts = r.is_broadcast,
    size = 0,
  }
end

---@param node Node
---@return Demands
local function demands_of(node)
  if node.is_opaque then return BARRIER end
  return {
    rows = node.count,
    unit = 0,
    exact_rows = node.width and node.count / node.width,
    span = node.span,
    bands = node.bands,
    counts = { node.count },
    size = 1,
    reduces = node.reduce ~= nil,
    checks = node.checks,
    writes_outside = view.is_outer(node.writes[1].view.buffer),
  }
end

---@param list integer[]
---@param n integer
---@return integer[] list itself, if it has `n`
local function with(list, n)
  for _, each in ipairs(list) do
    if each == n then return list end
  end
  return { n, unpack(list) }
end

---@param a Demands
---@param b Demands?
---@return Demands
local function joined(a, b)
  if not b or a.is_barrier or b.is_barrier then return b and BARRIER or a end
  local both = { rows = gcd(a.rows, b.rows), unit = gcd(a.unit, b.unit), size = a.size + b.size }
  for _, field in ipairs(MUST_AGREE) do
    if a[field] and b[field] and a[field] ~= b[field] then return BARRIER end
    both[field] = a[field] or b[field]
  end
  both.reduces, both.broadcasts = a.reduces or b.reduces, a.broadcasts or b.broadcasts
  both.writes_outside = a.writes_outside or b.writes_outside
  both.counts = a.counts or b.counts
  for _, count in ipairs(a.counts and b.counts or {}) do
    both.counts = with(both.counts, count)
  end
  return both
end

---The axes of a kernel that meets the demands, if there is one.
---@param d Demands
---@param target Target
---@return integer? rows
---@return integer? columns
local function axes_for(d, target)
  if d.is_barrier or d.size > MOST_NODES or d.broadcasts and not d.reduces then return end
  -- Without an error flag, a kernel that fails halfway would leave its work half done.
  if d.checks and d.writes_outside and not target.has_error_flag then return end
  local rows, columns, widest = d.exact_rows or d.rows, d.unit, 1
  if d.rows % rows ~= 0 then return end
  for _, count in ipairs(d.counts) do
    if count > rows or not d.reduces then
      columns, widest = gcd(columns, count / rows), math.max(widest, count / rows)
    end
  end
  columns = math.max(columns, 1)
  local pieces = widest / columns
  if
    pieces > (d.broadcasts and rows == 1 and 2 or MOST_PIECES)
    or d.reduces and d.span and widest > target.widest_held
  then
    return
  end
  return rows, columns
end

---@class Candidate
---@field from Node
---@field to Node
---@field demands Demands? besides those of the edges
---@field distance integer the opaque nodes between them
---@field size integer grows with the elements of the larger
---@field number integer

---@class Grouping
---@field group_of table<Node, Group>
---@field candidates Candidate[]
---@field fan_out table<Node, integer> the nodes over which its one number is broadcast
---@field opaque_before table<Node, integer>
local Grouping = {}
Grouping.__index = Grouping

---@param from Node
---@param to Node
---@param demands Demands?
function Grouping:propose(from, to, demands)
  local distance, number = self.opaque_before[to] - self.opaque_before[from], #self.candidates + 1
  if demands and distance > 0 then return end
  local size = math.floor(math.log(math.max(from.count, to.count), 4))
  self.fan_out[from] = (self.fan_out[from] or 0)
    + (from.writes[1].count == 1 and to.count > 1 and 1 or 0)
  self.candidates[number] =
    { from = from, to = to, demands = demands, distance = distance, size = size, number = number }
end

---@param from Node
---@param to Node
---@param r Relation?
function Grouping:add_edge(from, to, r)
  if from == to then return end
  local a, b = self.group_of[from], self.group_of[to]
  local edge = joined(demands_of_edge(r), a.after[b])
  a.after[b], b.before[a] = edge, edge
  if r then self:propose(from, to) end
end

---Finds the edges into a node.
---@param node Node
---@param history Hazards
---@param last_read table<Buffer, Link>
function Grouping:link(node, history, last_read)
  for _, read in ipairs(node.reads) do
    local touch, buffer = { view = read.view, node = node, access = read }, read.view.buffer
    read.sources, read.overwriters = {}, {}
    for i, write in ipairs(history:read(touch)) do
      local r = not write.hides and relation.between(write.access, read, true) or nil
      read.sources[i] = {
        view = write.view,
        node = write.node,
        access = write.access,
        relation = r,
        covers = write.covers,
      }
      self:add_edge(write.node, node, r)
    end
    -- Two nodes that read the same elements can share the pass over them.
    local other = read.is_direct
      and read.count == view.count(read.view)
      and read.count >= LEAST_SHARED
      and last_read[buffer]
    local r = other and relation.between(other.access, read)
    if other and r and r.unit == 0 then self:propose(other.node, node, demands_of_edge(r)) end
    if read.is_direct then last_read[buffer] = touch end
  end
  for _, write in ipairs(node.writes) do
    local touch = { view = write.view, node = node, access = write }
    for _, other in ipairs(history:write(touch)) do
      local is_exact = not (touch.hides or other.hides)
      self:add_edge(other.node, node, is_exact and relation.between(other.access, write) or nil)
      if not other.is_write then table.insert(other.access.overwriters, node) end
    end
    for _, hidden in ipairs(touch.hides or {}) do
      hidden.node.is_stored = true
    end
  end
end

---The groups that can be reached from `start`, and lie between it and `goal`.
---@param start Group
---@param goal Group
---@param direction "before"|"after"
---@return Group[]? found none if a path through them may reach `goal`
local function reached(start, goal, direction)
  local found, is_found, sign = { [0] = start }, {}, direction == "after" and 1 or -1
  for i = 0, LONGEST_SEARCH do
    if not found[i] then return found end
    if i > 0 and found[i][direction][goal] then return end
    for other in pairs(found[i][direction]) do
      if not is_found[other] and (goal.place - other.place) * sign > 0 then
        found[#found + 1], is_found[other] = other, true
      end
    end
  end
end

---@param a Group
---@param b Group
---@return boolean
local function is_earlier(a, b) return a.place < b.place end

---Moves the groups between two others out of their way, as Pearce and Kelly's algorithm does.
---@param a Group
---@param b Group the later
---@return integer? place for the two together; none if something must run between them
local function make_room(a, b)
  local later = reached(a, b, "after")
  if not later or #later == 0 then return later and b.place end
  local earlier = reached(b, a, "before")
  if not earlier or #earlier == 0 then return earlier and a.place end
  local places = { a.place, b.place }
  for _, list in ipairs { earlier, later } do
    table.sort(list, is_earlier)
    for _, group in ipairs(list) do
      places[#places + 1] = group.place
    end
  end
  table.sort(places)
  for i, group in ipairs(earlier) do
    group.place = places[i]
  end
  for i, group in ipairs(later) do
    group.place = places[#earlier + 2 + i]
  end
  return places[#earlier + 1]
end

---@param kept Group
---@param gone Group
function Grouping:absorb(kept, gone)
  kept.after[gone], kept.before[gone] = nil, nil
  for forward, backward in pairs { after = "before", before = "after" } do
    for other, edge in pairs(gone[forward]) do
      if other ~= kept then
        edge = joined(edge, kept[forward][other])
        kept[forward][other], other[backward][kept], other[backward][gone] = edge, edge, nil
      end
    end
  end
  for _, node in ipairs(gone.nodes) do
    kept.nodes[#kept.nodes + 1], self.group_of[node] = node, kept
  end
end

---@param candidate Candidate
---@return boolean? is_settled
function Grouping:try(candidate)
  local a, b = self.group_of[candidate.from], self.group_of[candidate.to]
  if a == b or a.target ~= b.target or self.fan_out[candidate.from] > WIDEST_FAN_OUT then
    return true
  end
  if b.place < a.place then
    a, b = b, a
  end
  local demands = joined(joined(joined(a.demands, a.after[b]), b.demands), candidate.demands)
  local place = axes_for(demands, a.target) and make_room(a, b)
  if not place then return end
  local kept = #a.nodes >= #b.nodes and a or b
  self:absorb(kept, kept == a and b or a)
  kept.demands, kept.place = demands, place
  return true
end

---@param a Candidate
---@param b Candidate
---@return boolean
local function comes_first(a, b)
  if a.distance ~= b.distance then return a.distance < b.distance end
  if a.size ~= b.size then return a.size > b.size end
  if (a.demands == nil) ~= (b.demands == nil) then return a.demands == nil end
  return a.number < b.number
end

---A merge can clear the way for one that failed, so those get another try before smaller ones.
function Grouping:merge()
  local candidates, failed = self.candidates, {}
  table.sort(candidates, comes_first)
  for i, candidate in ipairs(candidates) do
    failed[#failed + 1] = not self:try(candidate) and candidate or nil
    local next = candidates[i + 1] or {}
    for _ = 1, (next.distance ~= candidate.distance or next.size ~= candidate.size) and 2 or 0 do
      local left = {}
      for _, again in ipairs(failed) do
        left[#left + 1] = not self:try(again) and again or nil
      end
      failed = left
    end
    if next.distance ~= candidate.distance then failed = {} end
  end
end

---@param nodes Node[]
---@param target_of fun(s: Step): Target?
---@return Group[] groups in an order in which they can run
---@return table<Node, Group>
return function(nodes, target_of)
  local self =
    setmetatable({ group_of = {}, candidates = {}, opaque_before = {}, fan_out = {} }, Grouping)
  local history, last_read, opaque, place_of = hazards(), {}, 0, {}
  for place, node in ipairs(nodes) do
    local target = not node.is_opaque and target_of(node.step) or nil
    self.group_of[node] = {
      nodes = { node },
      demands = demands_of(node),
      place = place,
      before = {},
      after = {},
      target = target,
    }
    opaque = opaque + (node.is_opaque and 1 or 0)
    self.opaque_before[node], place_of[node] = opaque, place
    self:link(node, history, last_read)
  end
  self:merge()
  local groups = {}
  for _, node in ipairs(nodes) do
    local group = self.group_of[node]
    if group.nodes[1] == node then groups[#groups + 1] = group end
  end
  for _, group in ipairs(groups) do
    table.sort(group.nodes, function(a, b) return place_of[a] < place_of[b] end)
    local first = group.nodes[1]
    if #group.nodes > 1 then
      group.rows, group.columns = axes_for(group.demands, group.target)
    else
      group.rows, group.columns = first.count / (first.width or 1), first.width or 1
    end
  end
  table.sort(groups, is_earlier)
  return groups, self.group_of
end
