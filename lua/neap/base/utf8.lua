-- Checking UTF-8.
local core = require "neap.core"

local utf8 = {}

---Matches one character of valid UTF-8, or the bytes of one flaw.
utf8.CHARACTER = "[%z\1-\127\192-\255][\128-\191]*"

---@param bytes string
---@return integer? position of the first byte that is not UTF-8
function utf8.find_flaw(bytes)
  local valid = core.scan_utf8(bytes)
  return valid < #bytes and valid + 1 or nil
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
