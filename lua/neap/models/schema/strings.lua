-- The automaton of the strings that match some patterns and formats, and have a length in bounds.
local dfa = require "neap.models.schema.dfa"
local parse = require "neap.models.schema.regex"

local strings = {}

local YEAR = [[([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])]]
local FOURTH = [[(0[48]|[2468][048]|[13579][26])]]
local DAY = [[((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)]]
local DATE = ([[(%s-%s|(\d\d%s|%s00)-02-29)]]):format(YEAR, DAY, FOURTH, FOURTH)
local MINUTE = [[([01]\d|2[0-3]):[0-5]\d]]
local TIME = ([[%s:[0-5]\d(\.\d{1,9})?(Z|[+-]%s)]]):format(MINUTE, MINUTE)
local BYTE = [[(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)]]
local HEX = "[0-9a-fA-F]"

strings.FORMATS = {
  date = DATE,
  time = TIME,
  ["date-time"] = DATE .. "T" .. TIME,
  uuid = ("%s{8}(-%s{4}){3}-%s{12}"):format(HEX, HEX, HEX),
  ipv4 = ([[(%s\.){3}%s]]):format(BYTE, BYTE),
}

---@class neap.NfaNode
---@field [integer] neap.NfaNode what may follow it
---@field id integer
---@field set neap.CodeSet? of which it reads a character
---@field anchor string? "^" or "$", which must hold to pass it
---@field is_end boolean?

---Thompson's construction, from the end backwards.
---@param regex neap.Regex
---@param after neap.NfaNode
---@param new fun(node: table): neap.NfaNode
---@return neap.NfaNode start
local function link(regex, after, new)
  local kind, start = regex.kind, new { after }
  if kind == "sequence" then
    for i = #regex, 1, -1 do
      start = link(regex[i], start, new)
    end
  elseif kind == "choice" then
    for i, branch in ipairs(regex) do
      start[i] = link(branch, after, new)
    end
  elseif kind == "repeat" then
    if regex.most == math.huge then start[2] = link(regex[1], start, new) end
    for _ = 1, regex.most < math.huge and regex.most - regex.least or 0 do
      start = new { after, link(regex[1], start, new) }
    end
    for _ = 1, regex.least do
      start = link(regex[1], start, new)
    end
  else
    start.set, start.anchor = regex.set, kind ~= "set" and kind or nil
  end
  return start
end

---@param pending neap.NfaNode[] emptied
---@param holds table<string, boolean> for each anchor
---@return neap.NfaNode[] nodes that read, wait for "$" or end, and follow those with nothing read
---@return integer work
local function closure(pending, holds)
  local nodes, seen, work = {}, {}, 0
  while #pending > 0 do
    local node = table.remove(pending)
    work = work + 1
    if not seen[node] then
      seen[node] = true
      if node.set or node.is_end or node.anchor and not holds[node.anchor] then
        nodes[#nodes + 1] = node.anchor ~= "^" and node or nil
      else
        table.move(node, 1, #node, #pending + 1, pending)
      end
    end
  end
  return nodes, work
end

---@param nodes neap.NfaNode[]
---@return integer[][] ranges of code points that every node treats alike, without the surrogates
local function ranges_of(nodes)
  local is_cut, cuts, ranges = { [0] = true, [0xD800] = true, [0xE000] = true }, {}, {}
  local seen = {}
  for _, node in ipairs(nodes) do
    for _, range in ipairs(not seen[node.set] and node.set or {}) do
      is_cut[range[1]], is_cut[range[2] + 1], seen[node.set] = true, true, true
    end
  end
  is_cut[dfa.LAST + 1] = true
  for cut in pairs(is_cut) do
    cuts[#cuts + 1] = cut
  end
  table.sort(cuts)
  for i = 2, #cuts do
    ranges[#ranges + 1] = cuts[i - 1] ~= 0xD800 and { cuts[i - 1], cuts[i] - 1 } or nil
  end
  return ranges
end

---@param node neap.NfaNode
---@param code integer
---@return boolean
local function reads(node, code)
  for _, range in ipairs(node.set or {}) do
    if code >= range[1] and code <= range[2] then return true end
  end
  return false
end

local ANYTHING =
  { { kind = "set", set = { { 0, dfa.LAST } } }, kind = "repeat", least = 0, most = math.huge }

---@param patterns string[] each of which must match somewhere
---@param least number characters
---@param most number
---@param job neap.SchemaJob
---@return neap.DfaNode?
function strings.automaton(patterns, least, most, job)
  local all, starts = {}, {}
  local function new(node)
    job.spend(4)
    all[#all + 1], node.id = node, #all + 1
    return node
  end
  for i, pattern in ipairs(patterns) do
    job.spend(32 * #pattern)
    local regex = { ANYTHING, parse(pattern, job.fail), ANYTHING, kind = "sequence" }
    starts[i] = link(regex, new { is_end = true }, new)
  end

  local function state(pending, length, is_first)
    local self, work = closure(pending, { ["^"] = is_first })
    local ids, ends = {}, 0
    for i, node in ipairs(self) do
      ids[i] = node.id
    end
    table.sort(ids)
    for _, node in
      ipairs((closure(table.move(self, 1, #self, 1, {}), { ["^"] = is_first, ["$"] = true })))
    do
      ends = ends + (node.is_end and 1 or 0)
    end
    job.spend(work / 2)
    local key = (is_first and "^" or length) .. " " .. table.concat(ids, " ")
    return {
      nodes = self,
      length = length,
      key = key,
      is_final = ends == #patterns and length >= least,
    }
  end

  local function step(old, code)
    if old.length >= most then return nil end
    local pending = {}
    for _, node in ipairs(old.nodes) do
      pending[#pending + 1] = reads(node, code) and node[1] or nil
      job.spend(node.set and #node.set / 16 or 0)
    end
    return state(
      pending,
      most < math.huge and old.length + 1 or math.min(old.length + 1, least),
      false
    )
  end

  return dfa.build(state(starts, 0, true), ranges_of(all), step, job.spend)
end

return strings
