-- Transformers' clean_up_tokenization_spaces, which drops spaces before punctuation.
local PIECES = { " %.", " %?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're" }

---@param text string
---@param is_final boolean
---@return string cleaned
---@return string held the end of the text, while what follows could change it
return function(text, is_final)
  local length = is_final and 0 or #(text:reverse():match "^[ 'ntmsver]* " or "")
  local cleaned = text:sub(1, #text - length)
  for _, piece in ipairs(PIECES) do
    cleaned = cleaned:gsub(piece, (piece:gsub("[ %%]", "")))
  end
  return cleaned, text:sub(#text - length + 1)
end
