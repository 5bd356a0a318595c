-- Chooses what a kernel loads and what it computes again from earlier values, as a minimum cut
-- between the bytes that loads and stores move and the work of the arithmetic.
local dtype = require "neap.base.dtype"
local min_cut = require "neap.compile.passes.min_cut"
local view = require "neap.compile.ir.view"

local rematerialise = {}

local MOST_CANDIDATES = 48 -- reads, past the group's own
local MOST_WRITES = 4 -- that make up one value, as in `cat`
local STORE = 1.05 -- of a byte, against a load; a tie goes to computing
local KEEP = 0.25 -- of a byte that would otherwise be free by now
local ELEMENTS_A_THREAD = 8 -- share the work on a value that is broadcast along rows
local COSTLIEST_BROADCAST = 0.5

---What the choice needs to know of the whole plan.
---@class Surroundings
---@field group_of table<Node, Group>
---@field consumers table<Node, integer> how many other groups read it
---@field is_kept table<Buffer, boolean> a later kernel reads it

---Whether each column of `group` would know which of a buffer's several writes it sees.
---@param r Relation?
---@param group Group
---@return boolean
local function lines_up(r, group)
  return r ~= nil
    and not r.is_broadcast
    and r.unit % group.columns == 0
    and r.rows % group.rows == 0
end

---What it costs for each element to make what a read sees by running its writers again, if `group` can.
---@param read Access
---@param group Group
---@param around Surroundings
---@return number?
local function work_to_repeat(read, group, around)
  local work = read.is_direct and #read.sources <= MOST_WRITES and read.sources[1] and 0 or nil
  for _, link in ipairs(work and read.sources or {}) do
    local fits = link.covers and link.access.is_direct
    if read.sources[2] then fits = lines_up(link.relation, group) end
    if not (fits and link.node.work) or around.group_of[link.node] == group then return end
    for _, input in ipairs(link.node.reads) do
      for _, writer in ipairs(input.overwriters) do
        if around.group_of[writer].place <= group.place then return end
      end
    end
    work = math.max(work or 0, link.node.work)
  end
  return work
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

---What stands for the value that a read sees: its one write, or else the read itself.
---@param read Access
---@return Access|Buffer
function rematerialise.value_of(read)
  return read.sources[2] and read or read.sources[1] and read.sources[1].access or read.view.buffer
end

---A value has two vertices: on the sink's side, `wanted` means that the kernel uses it, and `made` that
---it computes it. Between the two lies the price of a load.
---@param reads { access: Access, count: integer, by: integer? }[] the group's, from outside it; `count` is its reader's
---@param group Group
---@param around Surroundings
---@return table<Access, boolean> repeated by `rematerialise.value_of`
function rematerialise.choose(reads, group, around)
  local network, made, candidates, most = min_cut(), {}, {}, #reads + MOST_CANDIDATES
  for i, read in ipairs(reads) do
    local access = read.access
    local value = rematerialise.value_of(access)
    local work = (i <= most or candidates[value]) and work_to_repeat(access, group, around)
    local link, vertices = access.sources[1], made[value] or {}
    local part = link and link.node.work and 0 or access.view.offset -- slices of a leaf are priced apart
    local is_new = not vertices[part]
    if is_new then
      made[value], vertices[part] = vertices, network:vertex()
      network:connect(vertices[part], network:vertex(), price_of_load(access, group, around))
    end
    network:connect(vertices[part] + 1, read.by or network.SINK, math.huge)
    local is_broadcast, last =
      work and value.count < read.count / ELEMENTS_A_THREAD, access.walk[#access.walk]
    if
      work
      and (read.by and access.count < value.count or is_broadcast and work > COSTLIEST_BROADCAST)
    then
      work = nil
    end
    local is_shared = is_broadcast and (not last or last.stride == 0)
    local times = read.count / (is_shared and ELEMENTS_A_THREAD or 1)
    network:feed(vertices[part], work and work * times * group.target.work_price or math.huge)
    for _, source in ipairs(is_new and work and access.sources or {}) do
      candidates[value] = vertices[part]
      for _, input in ipairs(source.node.reads) do
        local count = access.sources[2] and read.count * source.access.count / access.count
          or read.count
        reads[#reads + 1] = { access = input, count = count, by = vertices[part] }
      end
    end
  end
  if next(candidates) then network:cut() end
  for value, vertex in pairs(candidates) do
    candidates[value] = not network:is_with_source(vertex)
  end
  return candidates
end

return rematerialise
