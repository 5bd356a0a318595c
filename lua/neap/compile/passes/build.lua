-- Makes a kernel of each group. It goes from the last group to the first, so that a value is stored
-- only if a later kernel chose to load it.
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local relation = require "neap.compile.ir.relation"
local rematerialise = require "neap.compile.passes.rematerialise"
local view = require "neap.compile.ir.view"

---@class Builder
---@field group Group
---@field around Surroundings
---@field kernel Kernel
---@field repeated table<Access, boolean>
---@field made table<Node, table<string, Value>>
---@field used Node[] in the order in which they were made
---@field waits View[]
local Builder = {}
Builder.__index = Builder

---Notes that a read goes to memory.
---@param read Access
---@param group Group
---@param around Surroundings
local function keep(read, group, around)
  around.is_kept[read.view.buffer] = true
  for _, link in ipairs(read.sources) do
    if around.group_of[link.node] ~= group then link.node.is_stored = true end
  end
end

---@param read Access
---@param flat Index
---@return Value
function Builder:read(read, flat)
  local is_repeated = self.repeated[rematerialise.value_of(read)]
  for _, link in ipairs(read.sources) do
    local is_inside, at, straddles = self.around.group_of[link.node] == self.group, nil, false
    if is_inside or is_repeated and read.sources[2] then
      at, straddles = relation.source(link.relation, link.access, read, flat)
    elseif is_repeated then
      at = relation.source_in_whole(link.access, read, flat)
    end
    if at then
      link.node.is_repeated = link.node.is_repeated or not is_inside
      return self:value(link.node, at)
    end
    assert(not (straddles and is_inside), "a unit straddles two writes")
    if straddles then break end
  end
  keep(read, self.group, self.around)
  local v = read.view
  return self.kernel:load(v.buffer, v.dtype, index.along(read.walk, v.offset, flat))
end

---@param node Node
---@param flat Index
---@return Value
---@return Value? id
function Builder:element(node, flat)
  local operands = {}
  for _, read in ipairs(node.reads) do
    if read.is_direct then
      operands[#operands + 1] = self:read(read, flat)
    else
      keep(read, self.group, self.around)
      if node.waits then table.insert(self.waits, read.view) end
    end
  end
  if not self.made[node] then
    self.made[node], self.used[#self.used + 1] = {}, node
  end
  return node.make(self.kernel, flat, unpack(operands))
end

---The flat indices at which one column of one row meets `count` elements: one for each piece.
---@param count integer
---@return Index[]
function Builder:pieces(count)
  local k, pieces = self.kernel, {}
  local width = count / k.rows
  if width < k.columns then return { k.row } end
  local first = index.add(index.scale(k.row, width), k.column)
  for i = 1, width / k.columns do
    pieces[i] = index.shift(first, (i - 1) * k.columns)
  end
  return pieces
end

---What a node writes at `flat`, rounded as memory would have it.
---@param node Node
---@param flat Index
---@return Value
function Builder:value(node, flat)
  local k, value = self.kernel, self.made[node] and self.made[node][flat.key]
  if value then return value end
  if node.reduce then
    for _, piece in ipairs(self:pieces(node.count)) do
      local term = self:element(node, piece)
      value = value and k:apply(node.reduce, term.type, value, term) or term
    end
    value = node.finish(k, k:reduce(node.reduce, value))
  else
    value = self:element(node, flat)
  end
  value = k:cast(value, node.writes[1].view.dtype)
  self.made[node][flat.key] = value
  return value
end

---@param node Node
function Builder:store(node)
  local k, write = self.kernel, node.writes[1]
  for i, flat in ipairs(self:pieces(node.fold and node.count or write.count)) do
    local store = { buffer = write.view.buffer, dtype = write.view.dtype, fold = node.fold }
    if node.fold then
      store.value, store.stride = self:element(node, flat), node.width
      store.index, k.span, k.bands =
        index.shift(k.column, (i - 1) * k.columns), node.span, node.bands
    else
      store.index = index.along(write.walk, write.view.offset, flat)
      store.is_per_row, store.stride = write.count < k.rows * k.columns, node.stride
      if node.stride then
        store.value, store.id = self:element(node, flat)
      else
        store.value = self:value(node, flat)
      end
    end
    k:store(store)
  end
end

---The reads from outside a group that its stores depend on.
---@param group Group
---@param around Surroundings
---@return { access: Access, count: integer }[]
local function outside_reads(group, around)
  local is_live, reads = {}, {}
  for i = #group.nodes, 1, -1 do
    local node = group.nodes[i]
    for _, read in ipairs((node.is_stored or is_live[node]) and node.reads or {}) do
      local is_inside = false
      for _, link in ipairs(read.sources) do
        is_live[link.node], is_inside = true, is_inside or around.group_of[link.node] == group
      end
      if not is_inside then reads[#reads + 1] = { access = read, count = node.count } end
    end
  end
  return reads
end

---@param group Group
---@param around Surroundings
---@return Step? step none if nothing needs the group
local function build(group, around)
  local self =
    setmetatable({ group = group, around = around, made = {}, used = {}, waits = {} }, Builder)
  self.kernel = kernel.new(group.rows, group.columns)
  self.repeated = rematerialise.choose(outside_reads(group, around), group, around)
  for _, node in ipairs(group.nodes) do
    if node.is_stored then self:store(node) end
  end
  if not self.used[1] then return end
  local sources = {}
  for i, node in ipairs(self.used) do
    sources[i] = node.step
  end
  local s = generated.step(self.kernel, sources, self.waits)
  -- An op's own kernel needs no compiling, but may differ in the last bit from one that repeats it.
  local first = self.used[1]
  s.alone = #self.used == 1 and first.is_whole and not first.is_repeated and first.step or nil
  return s
end

---@param groups Group[]
---@param group_of table<Node, Group>
---@return Surroundings
local function surroundings(groups, group_of)
  local around, last_reader = { group_of = group_of, consumers = {}, is_kept = {} }, {}
  for _, group in ipairs(groups) do
    for _, node in ipairs(group.nodes) do
      node.is_stored = node.is_stored
        or node.writes[1] and not view.is_private(node.writes[1].view.buffer)
      for _, read in ipairs(node.reads) do
        for _, link in ipairs(read.sources) do
          local from = link.node
          from.is_stored = from.is_stored or node.is_opaque
          if group_of[from] ~= group and last_reader[from] ~= group then
            around.consumers[from], last_reader[from] = (around.consumers[from] or 0) + 1, group
          end
        end
      end
    end
  end
  return around
end

---@param groups Group[]
---@param group_of table<Node, Group>
---@return Step[]
return function(groups, group_of)
  local around, backwards, steps = surroundings(groups, group_of), {}, {}
  for i = #groups, 1, -1 do
    local group, first = groups[i], groups[i].nodes[1]
    for _, read in ipairs(first.is_opaque and first.reads or {}) do
      keep(read, group, around)
    end
    backwards[#backwards + 1] = first.is_opaque and first.step or build(group, around)
  end
  for i = #backwards, 1, -1 do
    steps[#steps + 1] = backwards[i]
  end
  return steps
end
