-- Reads a document a byte at a time, and takes only bytes after which it can still be finished.
-- JSON's syntax alone says where a value begins and ends, so a state is one stack, and each level
-- has a thread for each shape that still fits there. Equal states are one table, with its moves.
local dfa = require "neap.models.schema.dfa"
local shapes = require "neap.models.schema.shapes"
local spell = require "neap.models.schema.spelling"

local MOST_DEPTH = 64 -- of arrays and objects
local INDENT = 4 -- the most spaces or tabs for each level
local MOST_HELD = 2 ^ 16 -- states and threads, past which all moves are forgotten

---@class neap.Thread
---@field shape neap.Shape
---@field node neap.DfaNode? in a string or a bare value
---@field seen string? in an object: "1" for each property that has come, and else "0"
---@field rule neap.Rule? of the value that comes next

---@class neap.State
---@field phase string the name of its step in `STEPS`
---@field threads neap.Thread[]
---@field parent neap.State? the level round it, which waits for this value
---@field depth integer
---@field count integer characters or items so far, while a thread cares
---@field gap integer how much more white space may come; -1 before any
---@field partial neap.Partial?
---@field id integer
---@field moves table<integer, neap.State|false> by byte

---@class neap.Parser
---@field start neap.State
---@field states table<string, neap.State>
---@field held integer
---@field made integer
local Parser = { MOST_DEPTH = MOST_DEPTH }
Parser.__index = Parser

---@param phase string
---@param parent neap.State?
---@param threads neap.Thread[]
---@param count integer
---@param gap integer?
---@param partial neap.Partial?
---@return neap.State? state nil if it has no threads
function Parser:state(phase, parent, threads, count, gap, partial)
  if #threads == 0 then return nil end
  local words = { phase, parent and parent.id or 0, count, gap or -1 }
  if partial then
    words[5] =
      table.concat({ partial.form, partial.value, partial.left, partial.low, partial.lead }, ",")
  end
  for _, thread in ipairs(threads) do
    words[#words + 1] = thread.shape.id
    words[#words + 1] = thread.node and thread.node.id or thread.seen or ""
    words[#words + 1] = thread.rule and thread.rule.id or ""
  end
  local key = table.concat(words, " ")
  if not self.states[key] then
    self.made, self.held = self.made + 1, self.held + 1 + #threads
    self.states[key] = {
      phase = phase,
      threads = threads,
      parent = parent,
      depth = parent and parent.depth + 1 or 0,
      count = count,
      gap = gap or -1,
      partial = partial,
      id = self.made,
      moves = {},
    }
  end
  return self.states[key]
end

---@param rule neap.Rule
---@return neap.Parser
function Parser.new(rule)
  local self = setmetatable({ states = {}, held = 0, made = 0 }, Parser)
  self.start = assert(self:state("value", nil, { { shape = shapes.ANY_STRING, rule = rule } }, 0))
  return self
end

---@param thread neap.Thread in an object
---@return boolean
local function has_required(thread)
  for i, property in ipairs(thread.shape.properties) do
    if property.is_required and thread.seen:byte(i) == 48 then return false end
  end
  return true
end

---Names outside the schema wait for the required ones, or a model that guesses names never ends.
---@param thread neap.Thread in an object
---@param depth integer
---@return boolean
local function takes_others(thread, depth)
  return thread.shape.rest.height + depth <= MOST_DEPTH and has_required(thread)
end

---@param thread neap.Thread in an object
---@param index integer
---@param depth integer
---@return boolean
local function takes_property(thread, index, depth)
  return thread.seen:byte(index) == 48
    and thread.shape.properties[index].rule.height + depth <= MOST_DEPTH
end

---@param state neap.State in an object
---@return neap.Thread[] threads for the next key, with any names that another name must differ from
local function keys_of(state)
  local threads, has = {}, {}
  local function add(key)
    threads[#threads + 1], has[key] =
      not has[key] and { shape = key, node = key.start } or nil, true
  end
  for _, thread in ipairs(state.threads) do
    local is_open = takes_others(thread, state.depth)
    for i, property in ipairs(thread.shape.properties) do
      if is_open or takes_property(thread, i, state.depth) then add(property.key) end
    end
    if is_open then add(shapes.ANY_STRING) end
  end
  return threads
end

---@param thread neap.Thread in an object
---@param done table<neap.Shape, boolean> the shapes of a key
---@param depth integer
---@return neap.Thread?
local function after_key(thread, done, depth)
  local shape, seen = thread.shape, thread.seen --[[@as string]]
  for i, property in ipairs(shape.properties) do
    if done[property.key] then
      local marked = seen:sub(1, i - 1) .. "1" .. seen:sub(i + 1)
      return takes_property(thread, i, depth)
          and { shape = shape, seen = marked, rule = property.rule }
        or nil
    end
  end
  return takes_others(thread, depth) and { shape = shape, seen = seen, rule = shape.rest } or nil
end

---@param thread neap.Thread
---@param state neap.State
---@return boolean
local function is_whole(thread, state)
  if thread.seen then return has_required(thread) end
  return state.count >= thread.shape.least and (not thread.node or thread.node.is_final)
end

---Ends a value or a key.
---@param state neap.State
---@return neap.State? state of the level round it
function Parser:close(state)
  local outer, done, threads, horizon = assert(state.parent), {}, {}, 0
  for _, thread in ipairs(state.threads) do
    if is_whole(thread, state) then done[thread.shape] = true end
  end
  if not next(done) then return nil end
  for _, thread in ipairs(outer.threads) do
    local shape, fits = thread.shape, false
    for ended in pairs(thread.rule and done or {}) do
      fits = fits or thread.rule.has[ended]
    end
    threads[#threads + 1] = outer.phase == "key" and after_key(thread, done, outer.depth)
      or fits and { shape = shape, seen = thread.seen }
      or nil
    if shape.prefix then
      horizon =
        math.max(horizon, #shape.prefix, shape.least, shape.most < math.huge and shape.most or 0)
    end
  end
  local phase = outer.phase == "key" and "colon" or outer.parent and "after" or "end"
  return self:state(phase, outer.parent, threads, math.min(outer.count + 1, horizon))
end

---@param state neap.State in an array or an object, before an item or a key
---@return neap.State?
function Parser:expect_more(state)
  if state.threads[1].seen then
    return #keys_of(state) > 0 and self:state("key", state.parent, state.threads, 0) or nil
  end
  local threads = {}
  for _, thread in ipairs(state.threads) do
    local shape = thread.shape
    local rule = shape.prefix[state.count + 1] or shape.rest
    if state.count < shape.most and rule.height + state.depth <= MOST_DEPTH then
      threads[#threads + 1] = { shape = shape, rule = rule }
    end
  end
  return self:state("value", state.parent, threads, state.count)
end

---@param state neap.State in a string or a bare value
---@param code integer
---@return neap.State?
function Parser:read(state, code)
  local threads, horizon = {}, 0
  for _, thread in ipairs(state.threads) do
    local shape, edge = thread.shape, dfa.edge(assert(thread.node), code, code)
    if edge and state.count < shape.most then
      threads[#threads + 1] = { shape = shape, node = edge.to }
      horizon = math.max(horizon, shape.most < math.huge and shape.most or shape.least)
    end
  end
  return self:state(state.phase, state.parent, threads, math.min(state.count + 1, horizon))
end

---For each phase, the state after a byte that is not white space between tokens.
---@type table<string, fun(parser: neap.Parser, state: neap.State, byte: integer): neap.State?>
local STEPS = { ["end"] = function() return nil end }

local OPENS = { [34] = "string", [91] = "array", [123] = "object" }

function STEPS.value(parser, state, byte)
  local kind, threads, has = OPENS[byte] or "bare", {}, {}
  for _, thread in ipairs(state.threads) do
    for _, shape in ipairs(thread.rule) do
      if shape.kind == kind and not has[shape] and shape.height + state.depth <= MOST_DEPTH then
        local seen = shape.properties and ("0"):rep(#shape.properties)
        threads[#threads + 1], has[shape] = { shape = shape, node = shape.start, seen = seen }, true
      end
    end
  end
  local outer = parser:state("value", state.parent, state.threads, state.count)
  local inner =
    parser:state((kind == "array" or kind == "object") and "open" or kind, outer, threads, 0)
  if inner and kind == "bare" then return parser:move(inner, byte) end
  return inner
end

function STEPS.bare(parser, state, byte)
  local further = parser:read(state, byte)
  local outer = not further and parser:close(state)
  return further or outer and parser:move(outer, byte) or nil
end

function STEPS.string(parser, state, byte)
  if byte == 34 and not state.partial then return parser:close(state) end
  local partial = spell(state.partial, byte)
  if not partial then return nil end
  if type(partial) == "number" then return parser:read(state, partial) end
  ---@cast partial neap.Partial
  local threads, is_free = {}, true
  for _, thread in ipairs(state.threads) do
    local node = assert(thread.node)
    local has_edge = partial.low <= partial.high and dfa.edge(node, partial.low, partial.high)
      or partial.low2 and dfa.edge(node, partial.low2, partial.high2)
    if has_edge and state.count < thread.shape.most then
      threads[#threads + 1], is_free = thread, is_free and node == dfa.ANY
    end
  end
  local size = 64 ^ partial.left
  if is_free and partial.form == "utf8" and partial.high - partial.low + 1 == size then
    -- Any continuation bytes will do, so one character stands for all, to keep states few.
    partial.value, partial.low, partial.high = 0x40000 / size, 0x40000, 0x40000 + size - 1
  end
  return parser:state("string", state.parent, threads, state.count, nil, partial)
end

function STEPS.key(parser, state, byte)
  local outer = parser:state("key", state.parent, state.threads, 0)
  return byte == 34 and parser:state("string", outer, keys_of(state), 0) or nil
end

function STEPS.colon(parser, state, byte)
  return byte == 58 and parser:state("value", state.parent, state.threads, 0) or nil
end

function STEPS.after(parser, state, byte)
  if byte == (state.threads[1].seen and 125 or 93) then return parser:close(state) end
  return byte == 44 and parser:expect_more(state) or nil
end

function STEPS.open(parser, state, byte)
  if byte == 93 or byte == 125 then return STEPS.after(parser, state, byte) end
  local more = parser:expect_more(state)
  return more and parser:move(more, byte)
end

local IS_SPACE = { [9] = true, [10] = true, [13] = true, [32] = true }
local HAS_NO_GAP = { string = true, bare = true, ["end"] = true }

---Between two tokens may come a space, or a new line and an indent.
---@param state neap.State
---@param byte integer
---@return neap.State?
function Parser:move(state, byte)
  local after = state.moves[byte] ---@type neap.State|false|nil
  if after ~= nil then return after or nil end
  if not IS_SPACE[byte] or HAS_NO_GAP[state.phase] then
    after = STEPS[state.phase](self, state, byte)
  elseif
    state.gap < 0 and (byte == 10 or byte == 32) or state.gap > 0 and (byte == 9 or byte == 32)
  then
    local gap = byte == 10 and INDENT * state.depth or math.max(state.gap - 1, 0)
    after = self:state(state.phase, state.parent, state.threads, state.count, gap)
  end
  state.moves[byte] = after or false
  return after or nil
end

---@param state neap.State
---@return boolean is_complete whether the document may end here
---@return boolean is_open whether it may go on
function Parser:ending(state)
  if state.phase ~= "bare" or state.depth > 1 then
    return state.phase == "end", state.phase ~= "end"
  end
  local is_open = false
  for _, thread in ipairs(state.threads) do
    is_open = is_open or thread.node[1] ~= nil
  end
  return self:close(state) ~= nil, is_open
end

---Bounds its memory. States in use stay right, and find their moves again.
function Parser:trim()
  if self.held <= MOST_HELD then return end
  for _, state in pairs(self.states) do
    state.moves = {}
  end
  self.states, self.held, self.start.moves = {}, 0, {}
end

return Parser
