-- Deterministic automata over code points, for strings, numbers and JSON's three words.
-- From any node the end can be reached, so a model that follows one is never stuck.
local utf8 = require "neap.base.utf8"

local dfa = {}

dfa.LAST = 0x10FFFF

---@class neap.DfaNode
---@field [integer] { low: integer, high: integer, to: neap.DfaNode } its edges, in order
---@field is_final boolean
---@field id integer

local count = 0

---@param is_final boolean
---@return neap.DfaNode
local function new_node(is_final)
  count = count + 1
  return { is_final = is_final, id = count }
end

dfa.ANY = new_node(true)
dfa.ANY[1] = { low = 0, high = dfa.LAST, to = dfa.ANY }

---@param text string of UTF-8
---@return integer[]
function dfa.codes(text)
  local codes = {}
  for character in text:gmatch(utf8.CHARACTER) do
    local code = character:byte() % (#character == 1 and 128 or 2 ^ (7 - #character))
    for i = 2, #character do
      code = code * 64 + character:byte(i) % 64
    end
    codes[#codes + 1] = code
  end
  return codes
end

---@param text string
---@return neap.DfaNode start of an automaton that takes only this text
function dfa.literal(text)
  local codes, node = dfa.codes(text), new_node(true)
  for i = #codes, 1, -1 do
    local before = new_node(false)
    before[1], node = { low = codes[i], high = codes[i], to = node }, before
  end
  return node
end

---@param node neap.DfaNode
---@param low integer
---@param high integer
---@return { low: integer, high: integer, to: neap.DfaNode }? edge the first that meets the range
function dfa.edge(node, low, high)
  for i = 1, #node do
    if node[i].high >= low then return node[i].low <= high and node[i] or nil end
  end
  return nil
end

---@param start neap.DfaNode
---@param text string
---@return boolean
function dfa.accepts(start, text)
  local node = start
  for _, code in ipairs(dfa.codes(text)) do
    local edge = dfa.edge(node, code, code)
    if not edge then return false end
    node = edge.to
  end
  return node.is_final
end

---Drops the edges that lead to no end, and joins neighbours that lead to the same node.
---@param nodes neap.DfaNode[]
---@return neap.DfaNode? start the first, unless it leads to no end either
local function prune(nodes)
  local sources, is_live, live = {}, {}, {}
  for _, node in ipairs(nodes) do
    for _, edge in ipairs(node) do
      sources[edge.to] = sources[edge.to] or {}
      sources[edge.to][node] = true
    end
    live[#live + 1], is_live[node] = node.is_final and node or nil, node.is_final
  end
  for _, node in ipairs(live) do
    for source in pairs(sources[node] or {}) do
      live[#live + 1], is_live[source] = not is_live[source] and source or nil, true
    end
  end
  for _, node in ipairs(live) do
    local kept = 0
    for i = 1, #node do
      local edge, last = node[i], node[kept]
      node[i] = nil
      if last and last.to == edge.to and last.high + 1 == edge.low then
        last.high = edge.high
      elseif is_live[edge.to] then
        kept = kept + 1
        node[kept] = edge
      end
    end
  end
  return is_live[nodes[1]] and nodes[1] or nil
end

---Explores a machine whose states are tables with a `key`, equal for equal states, and `is_final`.
---@param start table
---@param ranges integer[][] the lowest and highest of each run of code points that act alike, in order
---@param step fun(state: table, code: integer): table?
---@param spend fun(work: integer)
---@return neap.DfaNode? start nil if it takes nothing
function dfa.build(start, ranges, step, spend)
  local states, nodes = { start }, { new_node(start.is_final) }
  local node_of = { [start.key] = nodes[1] }
  for i, state in ipairs(states) do
    spend(#ranges)
    for _, range in ipairs(ranges) do
      local after = step(state, range[1])
      if after and not node_of[after.key] then
        states[#states + 1], nodes[#nodes + 1] = after, new_node(after.is_final)
        node_of[after.key] = nodes[#nodes]
      end
      if after then
        table.insert(nodes[i], { low = range[1], high = range[2], to = node_of[after.key] })
      end
    end
  end
  return prune(nodes)
end

return dfa
