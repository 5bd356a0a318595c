-- Which tokens a parser takes in a state, found by walking tries of their bytes.
-- Most tokens are plain: whole characters that need no escape. Inside a string with no pattern only
-- their lengths matter, so they have a trie of their own, which is then not walked.
local core = require "neap.core"
local dfa = require "neap.models.schema.dfa"
local ffi = require "ffi"
local neap = require "neap.ops"
local utf8 = require "neap.base.utf8"

local MOST_KEPT = 2 ^ 25 -- bytes of masks
local NOT_PLAIN = 2 ^ 30 -- in place of a length

---A trie in depth-first order. `past` is the node after a node's last descendant, and `id` its token.
local NODES = ffi.typeof "struct { int32_t byte, depth, past, id; }[?]"

---@class neap.Trie
---@field nodes any
---@field count integer

---@class neap.TokenTries
---@field plain neap.Trie
---@field others neap.Trie
---@field lengths Tensor [V]: the characters in each plain token
---@field longest integer of those
---@field masks table<neap.State, Tensor>
---@field kept integer how many
local Vocabulary = {}
Vocabulary.__index = Vocabulary

---@param ids integer[]
---@param texts string[] by id
---@return neap.Trie
local function new_trie(ids, texts)
  table.sort(ids, function(a, b) return texts[a] < texts[b] end)
  local shared, total, last = {}, 0, ""
  for i, id in ipairs(ids) do
    local text, length = texts[id], 0 -- tokens of the same bytes each get a last node
    while length < #text - 1 and text:byte(length + 1) == last:byte(length + 1) do
      length = length + 1
    end
    shared[i], total, last = length, total + #text - length, text
  end
  local nodes, path, count, depth = NODES(total), {}, 0, 0
  for i = 1, #ids + 1 do
    for level = (shared[i] or 0) + 1, depth do
      nodes[path[level]].past = count
    end
    if i > #ids then break end
    local text = texts[ids[i]]
    for level = shared[i] + 1, #text do
      nodes[count].byte, nodes[count].depth = text:byte(level), level
      path[level], count = count, count + 1
    end
    nodes[count - 1].id, depth = ids[i], #text
  end
  return { nodes = nodes, count = count }
end

---@param tokenizer BPE
---@param size integer of the logits
---@return neap.TokenTries
local function new(tokenizer, size)
  local texts, lengths, plain, others, longest = {}, {}, {}, {}, 0
  for id = 1, size do
    local text, is_special = tokenizer:bytes(id)
    texts[id], lengths[id] = text or "", NOT_PLAIN
    if text and text ~= "" and not is_special then
      local is_plain = not (text:find '[%z\1-\31"\\]' or utf8.find_flaw(text))
      table.insert(is_plain and plain or others, id)
      if is_plain then
        lengths[id] = select(2, text:gsub("[^\128-\191]", ""))
        longest = math.max(longest, lengths[id])
      end
    end
  end
  return setmetatable({
    plain = new_trie(plain, texts),
    others = new_trie(others, texts),
    lengths = core.pin(neap.tensor(lengths, { dtype = "float32", device = "cpu" })),
    longest = longest,
    masks = {},
    kept = 0,
  }, Vocabulary)
end

---@type table<BPE, table<integer, neap.TokenTries>>
local made = setmetatable({}, { __mode = "k" })

---@param tokenizer BPE
---@param size integer of the logits
---@return neap.TokenTries
function Vocabulary.of(tokenizer, size)
  made[tokenizer] = made[tokenizer] or {}
  made[tokenizer][size] = made[tokenizer][size] or new(tokenizer, size)
  return made[tokenizer][size]
end

---Walks while the parser's moves are known. The loop stands apart so that LuaJIT can compile it.
---@param trie neap.Trie
---@param at integer a node
---@param path neap.State[] before each byte on the way to it
---@param banned any a byte for each token, from 0, which is cleared if the parser takes it
---@return integer node at which it stopped
local function walk_known(trie, at, path, banned)
  local nodes = trie.nodes
  while at < trie.count do
    local node = nodes[at]
    local after = path[node.depth].moves[node.byte]
    if after == nil then break end
    if after then
      if node.id > 0 then banned[node.id - 1] = 0 end
      path[node.depth + 1], at = after, at + 1
    else
      at = node.past
    end
  end
  return at
end

---@param trie neap.Trie
---@param parser neap.Parser
---@param start neap.State
---@param banned any see `walk_known`
local function walk(trie, parser, start, banned)
  local path = { start }
  local at = walk_known(trie, 0, path, banned)
  while at < trie.count do
    parser:move(path[trie.nodes[at].depth], trie.nodes[at].byte)
    at = walk_known(trie, at, path, banned)
  end
end

---@param state neap.State
---@return number room for characters of any kind
---@return boolean is_all whether nothing else is allowed
local function free_room(state)
  local room, is_all = 0, true
  for _, thread in ipairs(state.threads) do
    local is_free = thread.node == dfa.ANY and not state.partial
    room, is_all =
      math.max(room, is_free and thread.shape.most - state.count or 0), is_all and is_free
  end
  return room, is_all
end

---@param parser neap.Parser
---@param state neap.State
---@return Tensor banned [V], of bool on the CPU, which must not be changed
function Vocabulary:mask(parser, state)
  if self.masks[state] then return self.masks[state] end
  if self.kept * #self.lengths >= MOST_KEPT or self.kept >= 1024 then
    self.masks, self.kept = {}, 0
  end
  local room, is_all = free_room(state)
  local mask = core.pin(self.lengths:gt(math.min(room, self.longest)))
  local banned = ffi.cast("uint8_t *", mask:data_ptr())
  if room < self.longest and not is_all then walk(self.plain, parser, state, banned) end
  walk(self.others, parser, state, banned)
  self.masks[state], self.kept = mask, self.kept + 1
  return mask
end

return Vocabulary
