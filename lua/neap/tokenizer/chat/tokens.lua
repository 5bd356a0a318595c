-- From a rendered chat to ids, in which only the template can have written a special token.
local unicode = require "neap.tokenizer.jinja.unicode"

local tokens = {}

---@class neap.Specials
---@field by_content table<string, neap.AddedToken>
---@field by_id table<integer, neap.AddedToken> from 1
---@field lengths integer[] longest first
---@field start string a pattern for their first bytes

---@type table<neap.Loaded, neap.Specials>
local specials_of = setmetatable({}, { __mode = "k" })

---@param loaded neap.Loaded
---@return neap.Specials
local function specials(loaded)
  if specials_of[loaded] then return specials_of[loaded] end
  local self, is_seen, starts = { by_content = {}, by_id = {}, lengths = {} }, {}, { "\255" }
  for _, token in ipairs(loaded.settings.tokens) do
    if token.special then
      local length, start =
        #token.content, token.content:sub(1, 1):gsub("%p", "%%%0"):gsub("%z", "%%z")
      self.by_content[token.content], self.by_id[token.id + 1] = token, token
      if not is_seen[length] then table.insert(self.lengths, length) end
      if not is_seen[start] then table.insert(starts, start) end
      is_seen[length], is_seen[start] = true, true
    end
  end
  table.sort(self.lengths, function(a, b) return a > b end)
  self.start, specials_of[loaded] = "[" .. table.concat(starts) .. "]", self
  return self
end

---@class neap.Rendered
---@field bytes string
---@field marks string for each byte, who gave it (see `inputs`) plus 4 times the number of its reply
---@field specials { first: integer, last: integer, token: neap.AddedToken }[] those that the template wrote
---@field has_lookalike boolean whether the caller's text spells any part of another

---@param marks string
---@param first integer
---@param last integer
---@return boolean
local function is_templates(marks, first, last)
  for at = first, last do
    if marks:byte(at) % 4 ~= 0 then return false end
  end
  return true
end

---@param loaded neap.Loaded
---@param bytes string
---@param marks string
---@return neap.Rendered
function tokens.scan(loaded, bytes, marks)
  local known = specials(loaded)
  local self = { bytes = bytes, marks = marks, specials = {}, has_lookalike = false }
  local first = bytes:find(known.start)
  while first do
    local after = first + 1
    for _, length in ipairs(known.lengths) do
      local last = first + length - 1
      local token = last <= #bytes and known.by_content[bytes:sub(first, last)]
      if token and is_templates(marks, first, last) then
        self.specials[#self.specials + 1], after =
          { first = first, last = last, token = token }, last + 1
        break
      end
      self.has_lookalike = self.has_lookalike or token ~= nil and token ~= false
    end
    first = bytes:find(known.start, after)
  end
  return self
end

---Encodes the text between the template's special tokens as plain text.
---@param loaded neap.Loaded
---@param rendered neap.Rendered
---@return integer[]
local function encode_apart(loaded, rendered)
  local ids, bytes, at = {}, rendered.bytes, 1
  local function add(last)
    local part = loaded.encoder:encode(bytes:sub(at, last), true, at > 1):totable()
    table.move(part, 1, #part, #ids + 1, ids)
  end
  for _, special in ipairs(rendered.specials) do
    local token, last = special.token, special.first - 1
    add(token.lstrip and unicode.skip_back(bytes, last, unicode.SPACES) or last)
    ids[#ids + 1] = token.id + 1
    at = token.rstrip and unicode.skip(bytes, special.last + 1, unicode.SPACES) or special.last + 1
  end
  add(#bytes)
  return ids
end

---@param loaded neap.Loaded
---@param rendered neap.Rendered
---@param protects boolean whether the caller's text must make no special token
---@return integer[] ids
function tokens.encode(loaded, rendered, protects)
  if protects and rendered.has_lookalike then return encode_apart(loaded, rendered) end
  local ids = loaded.encoder:encode(rendered.bytes, false):totable()
  local by_id, count = specials(loaded).by_id, 0
  for _, id in ipairs(ids) do
    count = count + (by_id[id] and 1 or 0)
  end
  -- A normal form can make a special token of other characters.
  return protects and count > #rendered.specials and encode_apart(loaded, rendered) or ids
end

---@param loaded neap.Loaded
---@param ids integer[]
---@return string[] bytes of each
local function spell(loaded, ids)
  local parts = {}
  for i, id in ipairs(ids) do
    parts[i] = loaded.encoder:bytes(id)
  end
  return parts
end

---Where tokens do not spell the text, as after a normal form, this finds how many bytes they spell
---for its start. Each stretch is measured behind the one before, on which its spelling may depend.
---@param loaded neap.Loaded
---@param rendered neap.Rendered
---@param protects boolean
---@return fun(size: integer): integer for sizes that do not fall
local function measurer(loaded, rendered, protects)
  local first, done, total = 1, 0, 0
  local function measure(last)
    local bytes, marks = rendered.bytes:sub(first, last), rendered.marks:sub(first, last)
    local ids = tokens.encode(loaded, tokens.scan(loaded, bytes, marks), protects)
    return #table.concat(spell(loaded, ids))
  end
  return function(size)
    if size > done then
      total, first, done = total + measure(size) - measure(done), done + 1, size
    end
    return total
  end
end

---Which tokens hold a byte of some spans.
---@param loaded neap.Loaded
---@param rendered neap.Rendered
---@param protects boolean
---@param ids integer[]
---@param spans neap.Span[] in order
---@return boolean[]
function tokens.mask(loaded, rendered, protects, ids, spans)
  local parts, mask = spell(loaded, ids), {}
  local spelt = table.concat(parts) == rendered.bytes and function(size) return size end
    or measurer(loaded, rendered, protects)
  local at, done = 1, 0
  for _, span in ipairs(spans) do
    local before, last = spelt(span.first - 1), spelt(span.last)
    while parts[at] and done < last do
      done = done + #parts[at]
      mask[at], at = done > before, at + 1
    end
  end
  for i = at, #ids do
    mask[i] = false
  end
  return mask
end

return tokens
