-- Checking UTF-8.
local utf8 = {}

---Matches one character of valid UTF-8, or the bytes of one flaw.
utf8.CHARACTER = "[%z\1-\127\192-\255][\128-\191]*"

local SEQUENCES = {
  "^[\194-\223][\128-\191]()",
  "^\224[\160-\191][\128-\191]()",
  "^[\225-\236\238\239][\128-\191][\128-\191]()",
  "^\237[\128-\159][\128-\191]()",
  "^\240[\144-\191][\128-\191][\128-\191]()",
  "^[\241-\243][\128-\191][\128-\191][\128-\191]()",
  "^\244[\128-\143][\128-\191][\128-\191]()",
}

---@param bytes string
---@return integer? position of the first byte that is not UTF-8
function utf8.find_flaw(bytes)
  local at = bytes:find "[\128-\255]"
  while at do
    local after
    for _, sequence in ipairs(SEQUENCES) do
      after = after or bytes:match(sequence, at)
    end
    if not after then return at end
    at = bytes:find("[\128-\255]", after)
  end
end

-- The well-formed sequences that are neither control codes nor barred from XML.
local PRINTABLE = {
  "^[ -~]$",
  "^\194[\160-\191]$",
  "^[\195-\223].$",
  "^\224[\160-\191].$",
  "^[\225-\236\238]..$",
  "^\237[\128-\159].$",
  "^\239[\128-\190].$",
  "^\239\191[\128-\189]$",
  "^\240[\144-\191]..$",
  "^[\241-\243]...$",
  "^\244[\128-\143]..$",
}

---A user's label, with "?" for whatever is not a printable character.
---@param text string
---@return string
function utf8.printable(text)
  return (
    text:gsub(".[\128-\191]*", function(character)
      for _, pattern in ipairs(PRINTABLE) do
        if character:find(pattern) then return character end
      end
      return "?"
    end)
  )
end

return utf8
