-- Chooses what a kernel loads and what it computes again from earlier values, as a minimum cut
-- between the bytes that loads and stores move and the work of the arithmetic.
local dtype = require "neap.base.dtype"
local min_cut = require "neap.compile.passes.min_cut"
local view = require "neap.compile.ir.view"

local MOST_CANDIDATES = 48 -- reads, past the group's own
local STORE = 1.05 -- of a byte, against a load; a tie goes to computing
local KEEP = 0.25 -- of a byte that would otherwise be free by now
local ELEMENTS_A_THREAD = 8 -- share the work on a value that is broadcast
local COSTLIEST_BROADCAST = 0.5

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
  if not link.node.work or not link.covers then return false end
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
  local price = (around.is_kept[buffer] or not view.is_private(buffer)) and bytes
    or bytes * (1 + KEEP)
  if not link or link.node.is_stored or link.node.is_opaque then return price end
  local launch = link.node.work
      and #around.group_of[link.node].nodes < 8
      and group.target.launch_price
    or 0
  return price + (bytes * STORE + launch) / (around.consumers[link.node] or 1)
end

---A value has two vertices: on the sink's side, `wanted` means that the kernel uses it, and `made` that
---it computes it. Between the two lies the price of a load.
---@param reads { access: Access, count: integer, by: integer? }[] the group's, from outside it; `count` is its reader's
---@param group Group
---@param around Surroundings
---@return table<Node, boolean> repeated
return function(reads, group, around)
  local network, made, candidates, most = min_cut(), {}, {}, #reads + MOST_CANDIDATES
  for i, read in ipairs(reads) do
    local access, link = read.access, read.access.sources[1]
    local value = #access.sources == 1 and link.access or access.view.buffer
    local is_new, node = not made[value], link and link.node
    if is_new then
      made[value] = network:vertex()
      network:connect(made[value], network:vertex(), price_of_load(access, group, around))
    end
    network:connect(made[value] + 1, read.by or network.SINK, math.huge)
    local is_broadcast = link and link.access.count < read.count / ELEMENTS_A_THREAD
    local repeats = link
      and i <= most
      and can_repeat(access, group, around)
      and (not read.by or access.count >= link.access.count)
      and not (is_broadcast and node.work > COSTLIEST_BROADCAST)
    network:feed(
      made[value],
      repeats and node.work * read.count / (is_broadcast and ELEMENTS_A_THREAD or 1) or math.huge
    )
    if is_new and repeats then
      candidates[#candidates + 1] = node
      for _, input in ipairs(node.reads) do
        reads[#reads + 1] = { access = input, count = read.count, by = made[value] }
      end
    end
  end
  local repeated = {}
  if candidates[1] then network:cut() end
  for _, node in ipairs(candidates) do
    repeated[node] = not network:is_with_source(made[node.writes[1]])
  end
  return repeated
end
