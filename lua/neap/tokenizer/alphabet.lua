-- How a tokenizer.json spells bytes: those that print in Latin-1 as themselves, and the others as
-- the characters from U+0100 on.
local alphabet = {}

---The 256 letters, in order of code.
---@type string[]
alphabet.letters = {}

local letter_of, byte_of, spare = {}, {}, 256
for byte = 0, 255 do
  local code = byte
  if byte <= 32 or (byte >= 127 and byte <= 160) or byte == 173 then
    code, spare = spare, spare + 1
  end
  local letter = code < 128 and string.char(code)
    or string.char(0xc0 + math.floor(code / 64), 0x80 + code % 64)
  letter_of[string.char(byte)], byte_of[letter] = letter, string.char(byte)
  alphabet.letters[byte + 1] = letter
end
table.sort(alphabet.letters)

---@param bytes string
---@return string
function alphabet.spell(bytes) return (bytes:gsub(".", letter_of)) end

local is_foreign = false

---@param letter string
---@return string?
local function read_letter(letter)
  is_foreign = is_foreign or not byte_of[letter]
  return byte_of[letter]
end

---@param spelling string
---@return string? bytes nil if it has a character that is no letter of the alphabet
function alphabet.read(spelling)
  is_foreign = false
  local bytes = spelling:gsub("[^!-~][\128-\191]*", read_letter)
  return not is_foreign and bytes or nil
end

return alphabet
