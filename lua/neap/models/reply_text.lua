-- The text of a reply as its tokens come: whole characters, up to the first stop string.

---@class neap.ReplyText
---@field stream fun(id: integer?): string
---@field stops string[]
---@field held string the end of the text, while it may begin a stop string
---@field pieces string[] what is ready
---@field taken integer how many of those
local ReplyText = {}
ReplyText.__index = ReplyText

local NO_SPECIAL = { skip_special_tokens = true }

---@param tokenizer BPE
---@param stops string[]
---@param last integer? the token before the reply
---@return neap.ReplyText
function ReplyText.new(tokenizer, stops, last)
  -- A tokenizer may drop the space that begins a text, but a reply that continues one keeps it.
  local stream, bytes = tokenizer:stream(NO_SPECIAL), last and tokenizer:bytes(last)
  local given = bytes and stream(last)
  if given and given ~= bytes and " " .. given ~= bytes then
    stream = tokenizer:stream(NO_SPECIAL)
  end
  return setmetatable(
    { stream = stream, stops = stops, held = "", pieces = {}, taken = 0 },
    ReplyText
  )
end

---@param text string
---@param stops string[]
---@return integer position from which the rest of the text begins a stop string
local function first_doubt(text, stops)
  for at = 1, #stops > 0 and #text or 0 do
    for _, stop in ipairs(stops) do
      if stop:byte() == text:byte(at) and stop:sub(1, #text - at + 1) == text:sub(at) then
        return at
      end
    end
  end
  return #text + 1
end

---@param id integer? nil at the end, which releases what was held
---@return boolean has_stopped at a stop string; nothing may be added after that
function ReplyText:add(id)
  local text, found = self.held .. self.stream(id), nil
  for _, stop in ipairs(self.stops) do
    local at = text:find(stop, 1, true)
    if at and at < (found or math.huge) then found = at end
  end
  local cut = found or id and first_doubt(text, self.stops) or #text + 1
  self.pieces[#self.pieces + 1], self.held = text:sub(1, cut - 1), text:sub(cut)
  return found ~= nil
end

---@return string text that has become ready since the last call
function ReplyText:take()
  local first = self.taken + 1
  self.taken = #self.pieces
  return table.concat(self.pieces, "", first)
end

return ReplyText
