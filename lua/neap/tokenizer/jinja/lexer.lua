-- Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks.
local unicode = require "neap.tokenizer.jinja.unicode"

local SPACES = unicode.SPACES

---@class neap.JinjaToken
---@field type string "data", "name", "string", "int", "float", "end", or a symbol such as "{{" or "+"
---@field value any
---@field line integer

---@class neap.Lexer
---@field source string
---@field at integer
---@field line integer
---@field tokens neap.JinjaToken[]
local Lexer = {}
Lexer.__index = Lexer

local ESCAPES =
  { a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v", ["\n"] = "" }
local HEX_DIGITS = { x = 2, u = 4, U = 8 }
local DEPTHS = { ["("] = 1, ["["] = 1, ["{"] = 1, [")"] = -1, ["]"] = -1, ["}"] = -1 }

---@param format string
---@param ... any
---@return any ... never
function Lexer:fail(format, ...) error(("line %d: " .. format):format(self.line, ...), 0) end

---@param at integer
function Lexer:move(at)
  self.line = self.line + select(2, self.source:sub(self.at, at - 1):gsub("\n", ""))
  self.at = at
end

---@param type string
---@param value any
---@param after integer
function Lexer:add(type, value, after)
  self.tokens[#self.tokens + 1] = { type = type, value = value, line = self.line }
  self:move(after)
end

---@param at integer just after a backslash
---@return string meaning
---@return integer after
function Lexer:escape(at)
  local letter, octal = self.source:sub(at, at), self.source:match("^[0-7][0-7]?[0-7]?", at)
  if octal then return unicode.character(tonumber(octal, 8)), at + #octal end
  local count = HEX_DIGITS[letter]
  local code = count and tonumber(self.source:match("^" .. ("%x"):rep(count), at + 1) or "", 16)
  if code and code < 0x110000 and (code < 0xd800 or code > 0xdfff) then
    return unicode.character(code), at + 1 + count
  elseif count or letter:find "[N\128-\255]" then
    self:fail(
      "the escape \\%s is not supported",
      self.source:match("^.[%x\128-\191]*", at):sub(1, 9)
    )
  end
  return ESCAPES[letter] or letter:match "['\"\\]" or "\\" .. letter, at + 1
end

---@param quote string
function Lexer:string(quote)
  local parts, at = {}, self.at + 1
  while true do
    local stop = self.source:find("[\\" .. quote .. "]", at) or self:fail "a string has no end"
    parts[#parts + 1] = self.source:sub(at, stop - 1)
    if self.source:sub(stop, stop) == quote then
      return self:add("string", table.concat(parts), stop + 1)
    end
    parts[#parts + 1], at = self:escape(stop + 1)
  end
end

function Lexer:number()
  local source, at = self.source, self.at
  local written = source:match("^[%d_]+", at)
  if source:sub(at - 1, at - 1) ~= "." then
    written = written .. (source:match("^%.%d[%d_]*", at + #written) or "")
    written = written .. (source:match("^[eE][-+]?%d+", at + #written) or "")
  end
  local is_float = written:find "[.eE]"
  if
    written:find "_%f[^%d_]"
    or written:find "__"
    or not is_float and written:find "^0[0_]*[1-9]"
  then
    self:fail("%s is not a number", written:sub(1, 40))
  end
  self:add(is_float and "float" or "int", tonumber((written:gsub("_", ""))), at + #written)
end

---Moves past the end of a tag, and past the white space that goes with it.
---@param sign string
---@param after integer
---@param is_block boolean
function Lexer:close(sign, after, is_block)
  if sign == "-" then
    after = unicode.skip(self.source, after, SPACES)
  elseif sign == "" and is_block then
    after = self.source:match("^\n?()", after)
  end
  self:move(after)
end

---@param closer "}}"|"%}"
function Lexer:tag(closer)
  local source, depth = self.source, 0
  local ending = closer == "}}" and "^(%-?)}}()" or "^([-+]?)%%}()"
  while true do
    self:move(unicode.skip(source, self.at, SPACES))
    local at = self.at
    local sign, after = source:match(ending, at)
    if sign and depth == 0 then
      self:add(closer, nil, at)
      return self:close(sign, after, closer == "%}")
    end
    local name, quote = source:match("^[%a_][%w_]*", at), source:match("^['\"]", at)
    if name then
      self:add("name", name, at + #name)
    elseif quote then
      self:string(quote)
    elseif source:find("^%d", at) then
      self:number()
    else
      local symbol = source:match("^[=!<>]=", at)
        or source:match("^%*%*", at)
        or source:match("^//", at)
        or source:match("^[][(){}<>=.:|,~%%*/+-]", at)
        or at > #source and self:fail("a tag has no %s", closer)
        or self:fail("unexpected '%s'", unicode.at(source, at))
      depth = depth + (DEPTHS[symbol] or 0)
      self:add(symbol, nil, at + #symbol)
    end
  end
end

---Adds the text up to a tag, less the white space that goes with the tag.
---@param stop integer where the tag starts
---@param sign string
---@param is_block boolean
function Lexer:data(stop, sign, is_block)
  local data = self.source:sub(self.at, stop - 1)
  local last = unicode.skip_back(data, #data, SPACES)
  if sign == "-" then
    data = data:sub(1, last)
  elseif sign == "" and is_block then
    local newline = data:sub(last + 1):match "^.*()\n"
    local starts_line = last == 0 and (self.at == 1 or self.source:byte(self.at - 1) == 10)
    data = newline and data:sub(1, last + newline) or starts_line and "" or data
  end
  if data ~= "" then self:add("data", data, stop) end
  self:move(stop)
end

---@param after integer the `{%` and its sign
---@return boolean was_raw
function Lexer:raw(after)
  local sign, start = self.source:match("^%s*raw%s*(%-?)%%}()", after)
  if not sign then return false end
  self:close(sign, start, false)
  local stop, opening, closing, rest =
    self.source:match("(){%%([-+]?)%s*endraw%s*([-+]?)%%}()", self.at)
  self:data(stop or self:fail "raw has no endraw", opening, true)
  self:close(closing, rest, true)
  return true
end

---@param source string
---@return neap.JinjaToken[]
return function(source)
  source = source:gsub("\r\n?", "\n"):gsub("\n$", "")
  local self = setmetatable({ source = source, at = 1, line = 1, tokens = {} }, Lexer)
  while true do
    local start, opener, sign, after = source:match("(){([{%%#])([-+]?)()", self.at)
    self:data(start or #source + 1, sign or "+", opener ~= "{")
    if not start then break end
    if opener == "#" then
      local stop = source:find("#}", after, true) or self:fail "a comment has no end"
      self:close(stop > after and source:match("^[-+]", stop - 1) or "", stop + 2, true)
    elseif opener == "{" or not self:raw(after) then
      self:add("{" .. opener, nil, after)
      self:tag(opener == "{" and "}}" or "%}")
    end
  end
  self:add("end", nil, self.at)
  return self.tokens
end
