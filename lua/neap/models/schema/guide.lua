-- Holds one reply to a schema. The parser's states forget the names that a schema does not list, so
-- that their masks can be shared. The guide remembers them, and refuses a token that repeats one.
local Vocabulary = require "neap.models.schema.vocabulary"
local json = require "neap.io.json"

---@alias neap.Names { name: string?, before: neap.Names? } the latest first, with no name at a "{"

---@class neap.Guide
---@field parser neap.Parser
---@field tokenizer BPE
---@field stop integer[]
---@field state neap.State
---@field key string what has come of the key that is being read
---@field names neap.Names of the objects that are open
---@field refused integer[] tokens, since the last that it took
---@field is_complete boolean whether the document may end here
---@field is_open boolean whether it may go on
local Guide = {}
Guide.__index = Guide

---@param parser neap.Parser
---@param tokenizer BPE
---@param stop integer[] tokens that may follow a complete document
---@return neap.Guide
function Guide.new(parser, tokenizer, stop)
  local self = { parser = parser, tokenizer = tokenizer, stop = stop, state = parser.start }
  self.key, self.names, self.refused, self.is_complete, self.is_open = "", {}, {}, false, true
  return setmetatable(self, Guide)
end

---@param size integer of the logits
---@return Tensor banned [size], of bool on the CPU, which must not be changed
function Guide:banned(size)
  self.parser:trim()
  local mask = Vocabulary.of(self.tokenizer, size):mask(self.parser, self.state)
  if not self.is_complete and #self.refused == 0 then return mask end
  mask = mask:clone()
  for _, id in ipairs(self.is_complete and self.stop or self.refused) do
    if id <= size then mask:narrow(1, id, 1):fill_(not self.is_complete) end
  end
  return mask
end

---@param names neap.Names
---@param name string? nil for the start of the object
---@return neap.Names? entry in the innermost object
local function find(names, name)
  while names.name and names.name ~= name do
    names = assert(names.before)
  end
  return names.name == name and names or nil
end

---@param id integer
---@return boolean is_taken if not, nothing has changed but that it is banned until another is taken
function Guide:advance(id)
  local state, key, names, bytes = self.state, self.key, self.names, self.tokenizer:bytes(id) or ""
  for i = 1, #bytes do
    local byte, in_string = bytes:byte(i), state.phase == "string"
    local after = self.parser:move(state, byte)
    if after and in_string and after.phase == "colon" then
      local name = json.decode('"' .. key .. '"')
      if find(names, name) then after = nil end
      key, names = "", { name = name, before = names }
    elseif in_string and state.parent.phase == "key" then
      key = key .. string.char(byte)
    elseif after and not in_string and (byte == 123 or byte == 125) then
      names = byte == 123 and { before = names } or assert(assert(find(names, nil)).before)
    end
    if not after then
      self.refused[#self.refused + 1] = id
      return false
    end
    state = after
  end
  self.state, self.key, self.names, self.refused = state, key, names, {}
  self.is_complete, self.is_open = self.parser:ending(state)
  return true
end

return Guide
