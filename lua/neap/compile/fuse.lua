-- Joins neighbouring steps that pass over the same elements into one GPU kernel: elementwise ops,
-- casts, dropout, norms both ways, rotary positions, writes at one id, and sums down columns. Such a
-- chain can also be the start of a vector's product, or on Hopper the end of a matrix product.
local chain = require "neap.compile.chain"
local flow_of = require "neap.compile.flow"
local launch = require "neap.cuda.launch"
local product = require "neap.compile.product"
local step = require "neap.compile.ir.step"
local vector = require "neap.compile.vector"
local view = require "neap.compile.ir.view"
local write_kernel = require "neap.compile.source"

-- Steps further apart stay apart, so that no value is made long before it is needed.
local NEAR = 16
local FEW_ELEMENTS = 2 ^ 16 -- a kernel over no more than these takes little more than its launch

---Whether a whole operand of one chain is, element for element, an operand of the other.
---@param first Member[]
---@param second Member[]
---@return boolean
local function share_elements(first, second)
  local keys = {}
  for side, members in ipairs { first, second } do
    for _, member in ipairs(members) do
      for _, operand in ipairs(member.list) do
        local v = not operand.is_apart and operand.view
        if v and view.count(v) == select(2, view.row_major(member.shape)) then
          keys[v.buffer] = keys[v.buffer] or {}
          if side == 2 and keys[v.buffer][operand.key] then return true end
          keys[v.buffer][operand.key] = side == 1
        end
      end
    end
  end
  return false
end

---Looks for orders in which two nodes are one chain. Only a lone step can change its order.
---@param members table<integer, Member>
---@param a Node
---@param b Node
---@param places integer[] of both
---@return boolean
local function arrange_together(members, a, b, places)
  local first, second = step.pick(members, a.places), step.pick(members, b.places)
  for i = 1, #first == 1 and #first[1].list or 1 do
    local can_start = #first > 1 or chain.arrange(first[1], i)
    for j = 1, #second == 1 and #second[1].list or 1 do
      local is_arranged = can_start and (#second > 1 or chain.arrange(second[1], j))
      if
        is_arranged
        and share_elements(first, second)
        and chain.layout(step.pick(members, places))
      then
        return true
      end
    end
  end
  return false
end

---A written kernel cannot raise the alarm. So it takes a write at one id only if an earlier step has
---held that id to the same limit.
---@param steps Step[]
local function mark_checked(steps)
  local checked = {}
  for _, s in ipairs(steps) do
    local ids = s.inputs[1]
    local is_one = s.op == "scatter_" and ids.dtype == "int64" and view.count(ids) == 1
    if is_one and view.count(s.inputs[2]) > 0 then -- an empty write checks nothing
      local key = ("%d %d"):format(ids.offset, s.inputs[3].shape[s.attrs[1]])
      checked[ids.buffer] = checked[ids.buffer] or {}
      s.is_checked, checked[ids.buffer][key] = checked[ids.buffer][key], true
    end
    step.each_view(s, function(v, _, writes)
      if writes then checked[v.buffer] = nil end
    end)
  end
end

---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@return Flow
---@return table<integer, Member>
local function find_chains(steps, uses)
  local flow, members = flow_of(steps), {}
  for at, s in ipairs(steps) do
    members[at] = chain.member(s)
    for _, operand in ipairs(members[at] and members[at].list or {}) do
      for _, use in ipairs(operand.view and uses[operand.view.buffer] or {}) do
        local a, b = flow.nodes[use.at], flow.nodes[at]
        if use.at < at and members[use.at] and a ~= b and at - a.places[#a.places] <= NEAR then
          if arrange_together(members, a, b, flow.places(a, b)) then flow:join(a, b, at) end
        end
      end
    end
  end
  return flow, members
end

---The members of a node. A lone one goes in the order of its last operand.
---@param members table<integer, Member>
---@param node Node
---@return Member[]?
local function arranged(members, node)
  local list = step.pick(members, node.places)
  return (#list > 1 or chain.arrange(list[1], #list[1].list)) and list or nil
end

---How each node that is more than one chain is written.
---@alias Forms table<Node, fun(is_needed: fun(v: View): boolean): Step[]>

---Joins each matrix product that can take one to the first chain that reads its result.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param flow Flow
---@param members table<integer, Member>
---@param forms Forms
local function join_tails(steps, uses, flow, members, forms)
  for at, s in ipairs(steps) do
    local reader = s.kernel == "matmul" and uses[s.outputs[1].buffer][2]
    if reader and reader.at > at and reader.at - at <= NEAR and members[reader.at] then
      local node = flow.nodes[reader.at]
      local list = not forms[node] and arranged(members, node)
      local tail = list and product.tail(s, list)
      if tail and flow:join(node, flow.nodes[at], #steps) then
        forms[node] = function(is_needed) return product.write(tail, is_needed) end
      end
    end
  end
end

---Gives each product of a vector its own kernel, which starts with the chain that makes the vector.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param flow Flow
---@param members table<integer, Member>
---@param forms Forms
local function join_vectors(steps, uses, flow, members, forms)
  for at, s in ipairs(steps) do
    local made = vector.product(s)
    if made then
      local maker = uses[s.inputs[1].buffer][1]
      local is_near = maker.writes and maker.at < at and at - maker.at <= NEAR
      local node = flow.nodes[maker.at]
      local list = is_near and members[maker.at] and not forms[node] and arranged(members, node)
      if list and vector.can_start(made, list) and flow:join(flow.nodes[at], node, #steps) then
        made.members = list
      end
      forms[flow.nodes[at]] = function(is_needed) return vector.write(made, is_needed) end
    end
  end
end

---@param a Node
---@param b Node
---@return boolean
local function are_siblings(a, b)
  if a.after[b] or b.after[a] then return false end
  for node in pairs(a.before) do
    if b.before[node] then return true end
  end
  return false
end

---Has small chains that wait for the same step share a launch.
---@param flow Flow
---@param members table<integer, Member>
---@param forms Forms
local function join_siblings(flow, members, forms)
  local bundles = {}
  for _, node in ipairs(flow:order()) do
    local list = members[node.places[1]] and not forms[node] and arranged(members, node)
    local layout = list and chain.layout(list)
    if layout and layout.rows * layout.width <= FEW_ELEMENTS then
      local last, own = bundles[#bundles], { members = list, layout = layout }
      if
        last
        and node.places[#node.places] - last.node.places[1] <= NEAR
        and last[1].layout.team == layout.team
        and last[1].members[1].step.device == members[node.places[1]].step.device
        and last.parameters + layout.parameters <= launch.MOST_ARGUMENTS
        and are_siblings(last.node, node)
        and flow:join(last.node, node, #flow.nodes)
      then
        last[#last + 1], last.parameters = own, last.parameters + layout.parameters
        forms[last.node] = function(is_needed) return write_kernel(last, is_needed) end
      else
        bundles[#bundles + 1] = { own, node = node, parameters = layout.parameters }
      end
    end
  end
end

---@param steps Step[]
---@return Step[]
return function(steps)
  local uses = step.uses(steps)
  for buffer, list in pairs(uses) do
    buffer.is_fixed = true
    for _, use in ipairs(list) do
      buffer.is_fixed = buffer.is_fixed and not use.writes
    end
  end
  mark_checked(steps)
  local flow, members = find_chains(steps, uses)
  local forms, fused = {}, {}
  join_tails(steps, uses, flow, members, forms)
  join_vectors(steps, uses, flow, members, forms)
  join_siblings(flow, members, forms)
  for _, node in ipairs(flow:order()) do
    local made = { steps[node.places[1]] }
    if forms[node] then
      made = forms[node](flow:escapes(node, uses))
    elseif #node.places > 1 then
      local list = step.pick(members, node.places)
      local only = { members = list, layout = assert(chain.layout(list)) }
      made = write_kernel({ only }, flow:escapes(node, uses))
    end
    for _, s in ipairs(made) do
      fused[#fused + 1] = s
    end
  end
  return fused
end
