-- Joins neighbouring steps that pass over the same elements into one GPU kernel: elementwise ops,
-- casts, dropout, norms both ways, rotary positions, and sums down columns.
local chain = require "neap.compile.chain"
local core = require "neap.core"
local flow_of = require "neap.compile.flow"
local step = require "neap.compile.step"
local view = require "neap.compile.view"
local write_kernel = require "neap.compile.source"

-- Steps further apart stay apart, so that no value is made long before it is needed.
local NEAR = 16

---@param members table<integer, Member>
---@param places integer[]
---@return Member[]
local function members_at(members, places)
  local list = {}
  for i, place in ipairs(places) do
    list[i] = members[place]
  end
  return list
end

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
  local first, second = members_at(members, a.places), members_at(members, b.places)
  for i = 1, #first == 1 and #first[1].list or 1 do
    for j = 1, (#first > 1 or chain.arrange(first[1], i)) and (#second == 1 and #second[1].list or 1) or 0 do
      local is_arranged = #second > 1 or chain.arrange(second[1], j)
      if
        is_arranged
        and share_elements(first, second)
        and chain.layout(members_at(members, places))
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

---Compiles every kernel of a GPU at once, each different source once.
---@param device string
---@param launches { step: Step, source: string }[]
local function compile_all(device, launches)
  local number_of, names, texts = {}, {}, { '#include "cuda/fused.cuh"' }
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

---@param steps Step[]
---@return Step[]
return function(steps)
  local uses = step.uses(steps)
  local flow, members = find_chains(steps, uses)
  local fused, launches = {}, {}
  for _, node in ipairs(flow:order()) do
    local made = { steps[node.places[1]] }
    local device = made[1].device
    if #node.places > 1 then
      local list = members_at(members, node.places)
      local source
      made, source = write_kernel(
        list,
        assert(chain.layout(list)),
        select(5, core.describe(device)),
        function(v)
          for _, use in ipairs(uses[v.buffer]) do
            if flow.nodes[use.at] ~= node and view.overlap(use.view, v) then return true end
          end
          return not view.is_private(v.buffer)
        end
      )
      launches[device] = launches[device] or {}
      table.insert(launches[device], { step = made[1], source = source })
    end
    for _, s in ipairs(made) do
      fused[#fused + 1] = s
    end
  end
  for device, list in pairs(launches) do
    compile_all(device, list)
  end
  return fused
end
