-- Joins neighbouring steps that pass over the same elements into one GPU kernel: elementwise ops,
-- casts, dropout, norms both ways, rotary positions, and sums down columns. On Hopper, such a
-- chain can also be the end of a matrix product.
local chain = require "neap.compile.chain"
local core = require "neap.core"
local flow_of = require "neap.compile.flow"
local product = require "neap.compile.product"
local step = require "neap.compile.step"
local view = require "neap.compile.view"
local write_kernel = require "neap.compile.source"

-- Steps further apart stay apart, so that no value is made long before it is needed.
local NEAR = 16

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
    for j = 1, (#first > 1 or chain.arrange(first[1], i)) and (#second == 1 and #second[1].list or 1) or 0 do
      local is_arranged = #second > 1 or chain.arrange(second[1], j)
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

---Compiles a GPU's kernels of one kind together, each different source once.
---@param device string
---@param header string
---@param launches { step: Step, source: string }[]
local function compile_all(device, header, launches)
  local number_of, names, texts = {}, {}, { ('#include "cuda/%s.cuh"'):format(header) }
  for _, each in ipairs(launches) do
    if not number_of[each.source] then
      names[#names + 1] = "fused_" .. #names + 1
      texts[#texts + 1] = 'extern "C" __global__ void ' .. each.source:gsub("NAME", names[#names])
      number_of[each.source] = #names
    end
  end
  local functions = core.compile(device, table.concat(texts, "\n"), names)
  for _, each in ipairs(launches) do
    each.step.attrs[1] = functions[number_of[each.source]]
  end
end

---Joins each matrix product that can take one to the first chain that reads its result.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param flow Flow
---@param members table<integer, Member>
---@return table<Node, Tail>
local function find_tails(steps, uses, flow, members)
  local tails = {}
  for at, s in ipairs(steps) do
    local reader = s.kernel == "matmul" and uses[s.outputs[1].buffer][2]
    local node = reader
      and reader.at > at
      and reader.at - at <= NEAR
      and members[reader.at]
      and flow.nodes[reader.at]
    if node and not tails[node] then
      local list = step.pick(members, node.places)
      local tail = (#list > 1 or chain.arrange(list[1], #list[1].list)) and product.tail(s, list)
      if tail and flow:join(node, flow.nodes[at], #steps) then tails[node] = tail end
    end
  end
  return tails
end

---@param steps Step[]
---@return Step[]
return function(steps)
  local uses = step.uses(steps)
  local flow, members = find_chains(steps, uses)
  local tails, fused, launches = find_tails(steps, uses, flow, members), {}, {}
  for _, node in ipairs(flow:order()) do
    local is_needed = flow:escapes(node, uses)
    local made = { steps[node.places[1]] }
    if #node.places > 1 then
      local device = made[1].device
      local source
      if tails[node] then
        made, source = product.write(tails[node], is_needed)
      else
        local list = step.pick(members, node.places)
        made, source = write_kernel(list, assert(chain.layout(list)), is_needed)
      end
      local batch = device .. (tails[node] and " product" or " fused")
      launches[batch] = launches[batch] or {}
      table.insert(launches[batch], { step = made[1], source = source })
    end
    for _, s in ipairs(made) do
      fused[#fused + 1] = s
    end
  end
  for batch, list in pairs(launches) do
    local device, header = batch:match "(%S+) (%S+)"
    compile_all(device, header, list)
  end
  return fused
end
