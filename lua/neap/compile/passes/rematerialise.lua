-- Chooses what a kernel loads and what it computes again from earlier values, as a minimum cut
-- between the bytes that loads and stores move and the work of the arithmetic.
local dtype = require "neap.base.dtype"
local view = require "neap.compile.ir.view"

local MOST_CANDIDATES = 64
local STORE = 1.05 -- of a byte, against a load; a tie goes to computing
local KEEP = 0.25 -- of a byte that would otherwise be free by now
local ELEMENTS_A_THREAD = 8 -- share the work on a value that is broadcast
local COSTLIEST_BROADCAST = 0.5

---@alias Network table<any, { to: any[], room: table<any, number> }>

---@param network Network
---@param from any
---@param to any
---@param capacity number
local function connect(network, from, to, capacity)
  for _, ends in ipairs { { from, to }, { to, from } } do
    local vertex = network[ends[1]] or { to = {}, room = {} }
    if not vertex.room[ends[2]] then
      vertex.to[#vertex.to + 1], vertex.room[ends[2]] = ends[2], 0
    end
    network[ends[1]] = vertex
  end
  network[from].room[to] = math.max(network[from].room[to], capacity)
end

---The vertices on the source's side of the minimum cut that is nearest to it.
---@param network Network
---@return table<any, any>
local function source_side(network)
  while true do
    local came_from, queue = { source = "source" }, { "source" }
    for _, from in ipairs(queue) do
      for _, to in ipairs(network[from].to) do
        if not came_from[to] and network[from].room[to] > 1e-9 then
          came_from[to], queue[#queue + 1] = from, to
        end
      end
    end
    if not came_from.sink then return came_from end
    local flow, to = math.huge, "sink"
    while to ~= "source" do
      flow, to = math.min(flow, network[came_from[to]].room[to]), came_from[to]
    end
    to = "sink"
    while to ~= "source" do
      local from = came_from[to]
      network[from].room[to], network[to].room[from] = network[from].room[to] - flow, network[to].room[from] + flow
      to = from
    end
  end
end

---What the choice needs to know of the whole plan.
---@class Surroundings
---@field group_of table<Node, Group>
---@field consumers table<Node, integer> how many other groups read it
---@field is_kept table<Buffer, boolean> a later kernel reads it

---Whether `group` can make what a read sees by running its writer again.
---@param read Access
---@param group Group
---@param around Surroundings
---@return boolean
local function can_repeat(read, group, around)
  local link = read.sources[1]
  if #read.sources ~= 1 or not read.is_direct or not link.access.is_direct then return false end
  if not link.node.work or not view.covers(link.view) then return false end
  for _, input in ipairs(link.node.reads) do
    for _, writer in ipairs(input.overwriters) do
      if around.group_of[writer].place <= group.place then return false end
    end
  end
  return true
end

---@param read Access
---@param group Group
---@param around Surroundings
---@return number
local function price_of_load(read, group, around)
  local buffer, link = read.view.buffer, read.sources[1]
  local bytes = math.min(view.count(read.view), buffer.count) * dtype.size[read.view.dtype]
  local price = (around.is_kept[buffer] or not view.is_private(buffer)) and bytes or bytes * (1 + KEEP)
  if not link or link.node.is_stored or link.node.is_opaque then return price end
  local launch = link.node.work and #around.group_of[link.node].nodes < 8 and group.target.launch_price or 0
  return price + (bytes * STORE + launch) / (around.consumers[link.node] or 1)
end

---@param reads { access: Access, count: integer }[] the group's, from outside it; `count` is its reader's
---@param group Group
---@param around Surroundings
---@return table<Node, boolean> repeated
return function(reads, group, around)
  local network, wanted, candidates = {}, {}, {}
  for _, read in ipairs(reads) do
    read.by = "sink"
  end
  for i, read in ipairs(reads) do
    local access, link = read.access, read.access.sources[1]
    local made = #access.sources == 1 and link.access or access.view.buffer
    local is_new, node = not wanted[made], link and link.node
    wanted[made] = wanted[made] or {}
    connect(network, wanted[made], read.by, math.huge)
    local is_broadcast = link and link.access.count < read.count / ELEMENTS_A_THREAD
    local repeats = link
      and can_repeat(access, group, around)
      and i <= MOST_CANDIDATES + #group.nodes
      and (read.by == "sink" or access.count >= link.access.count)
      and not (is_broadcast and node.work > COSTLIEST_BROADCAST)
    if is_new then connect(network, made, wanted[made], price_of_load(access, group, around)) end
    local work = repeats and node.work * (is_broadcast and read.count / ELEMENTS_A_THREAD or read.count)
    connect(network, "source", made, work or math.huge)
    if is_new and repeats then
      candidates[#candidates + 1] = node
      for _, input in ipairs(node.reads) do
        reads[#reads + 1] = { access = input, count = read.count, by = made }
      end
    end
  end
  local is_loaded, repeated = candidates[1] and source_side(network), {}
  for _, node in ipairs(candidates) do
    repeated[node] = not is_loaded[node.writes[1]]
  end
  return repeated
end
