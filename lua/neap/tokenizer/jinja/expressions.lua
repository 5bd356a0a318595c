-- Parses expressions. A node has a `type`, and the nodes under it at 1, 2, ...
local values = require "neap.tokenizer.jinja.values"

---@class neap.JinjaNode
---@field type string
---@field [integer] neap.JinjaNode
---@field [string] any

---@class neap.JinjaParser
---@field tokens neap.JinjaToken[]
---@field at integer
---@field depth integer
local Parser = {}
Parser.__index = Parser

local MOST_DEPTH, MOST_ARGUMENTS = 100, 255

local CONSTANTS = { ["true"] = true, ["false"] = false, none = values.none }
CONSTANTS.True, CONSTANTS.False, CONSTANTS.None = true, false, values.none

---@param words string
---@return table<string, boolean>
local function set(words)
  local is_among = {}
  for word in words:gmatch "%S+" do
    is_among[word] = true
  end
  return is_among
end

local COMPARISONS = set "== != < <= > >="
local LEVELS = { set "+ -", set "~", set "* / // %", set "**" } -- the loosest first
local STARTS_ARGUMENT, ENDS_TEST = set "name string int float [ {", set "else or and"
local NONE = { type = "constant", value = values.none }

---@param format string
---@param ... any
---@return any ... never
function Parser:fail(format, ...)
  error(("line %d: " .. format):format(self.tokens[self.at].line, ...), 0)
end

---@param ahead integer?
---@return neap.JinjaToken
function Parser:peek(ahead) return self.tokens[math.min(self.at + (ahead or 0), #self.tokens)] end

---Takes the next token if it is of this type, and has this value if one is given.
---@param type string
---@param value string?
---@return neap.JinjaToken?
function Parser:take(type, value)
  local token = self:peek()
  if token.type ~= type or value and token.value ~= value then return nil end
  self.at = self.at + 1
  return token
end

---@param wanted string
---@return any ... never
function Parser:unexpected(wanted)
  local token = self:peek()
  local found = token.type == "name" and token.value or token.type
  self:fail("expected %s, not %s", wanted, token.type == "end" and "the end" or "'" .. found .. "'")
end

---@param type string
---@param value string?
---@return any value
function Parser:expect(type, value)
  return (self:take(type, value) or self:unexpected("'" .. (value or type) .. "'")).value
end

---Calls a method that may come back here.
---@param method function
---@param ... any
---@return neap.JinjaNode
function Parser:nested(method, ...)
  self.depth = self.depth + 1
  if self.depth > MOST_DEPTH then self:fail("it nests over the limit of %d levels", MOST_DEPTH) end
  local node = method(self, ...)
  self.depth = self.depth - 1
  return node
end

---Reads items with commas between them, and the closing bracket.
---@param closer string
---@param read fun()
function Parser:list(closer, read)
  while not self:take(closer) do
    read()
    if not self:take "," then return self:expect(closer) end
  end
end

---As `list`, for what is between the brackets of a call or a macro.
---@param read fun()
function Parser:argument_list(read)
  local count = 0
  self:list(")", function()
    count = count + 1
    if count > MOST_ARGUMENTS then
      self:fail("it is over the limit of %d arguments", MOST_ARGUMENTS)
    end
    read()
  end)
end

---Adds a call's arguments to a node, after its "(". The named ones come last, and `names` has them.
---@param node neap.JinjaNode
---@return neap.JinjaNode
function Parser:arguments(node)
  self:argument_list(function()
    if self:take "*" or self:take "**" then self:fail "unpacking arguments is not supported" end
    if self:peek().type == "name" and self:peek(1).type == "=" then
      node.names = node.names or {}
      table.insert(node.names, self:expect "name")
      self:expect "="
    elseif node.names then
      self:fail "an argument with no name follows one with a name"
    end
    node[#node + 1] = self:expression()
  end)
  return node
end

---@return neap.JinjaNode
function Parser:primary()
  local token, node = self:peek(), nil
  if self:take "name" then
    local value = CONSTANTS[token.value]
    return value == nil and { type = "name", name = token.value }
      or { type = "constant", value = value }
  elseif token.type == "string" then
    local parts = {}
    while self:peek().type == "string" do
      parts[#parts + 1] = self:expect "string"
    end
    return { type = "constant", value = table.concat(parts) }
  elseif self:take "int" or self:take "float" then
    return { type = "constant", value = values[token.type](token.value) }
  elseif self:take "(" then
    node = self:peek().type == ")" and { type = "tuple" } or self:tuple(self.expression)
    self:expect ")"
  elseif self:take "[" then
    node = { type = "list" }
    self:list("]", function() node[#node + 1] = self:expression() end)
  elseif self:take "{" then
    node = { type = "dict" }
    self:list("}", function()
      node[#node + 1] = self:expression()
      self:expect ":"
      node[#node + 1] = self:expression()
    end)
  end
  return node or self:unexpected "an expression"
end

---@param object neap.JinjaNode
---@return neap.JinjaNode
function Parser:subscript(object)
  local node = { type = "item", object }
  repeat
    local type = self:peek().type
    local is_left_out = type == ":" or type == "]" and #node > 1
    node[#node + 1] = is_left_out and NONE or self:expression()
  until #node == 4 or not self:take ":"
  self:expect "]"
  if #node > 2 then node.type = "slice" end
  return node
end

---@param node neap.JinjaNode
---@return neap.JinjaNode
function Parser:postfix(node)
  while true do
    if self:take "." then
      node = self:peek().type == "int" and { type = "item", node, self:primary() }
        or { type = "attribute", node, name = self:expect "name" }
    elseif self:take "[" then
      node = self:subscript(node)
    elseif self:take "(" then
      node = self:arguments { type = "call", node }
    else
      return node
    end
  end
end

---@param value neap.JinjaNode
---@return neap.JinjaNode
function Parser:filter(value)
  local node = { type = "filter", value, line = self:peek().line, name = self:expect "name" }
  return self:take "(" and self:arguments(node) or node
end

---@param value neap.JinjaNode
---@return neap.JinjaNode
function Parser:test(value)
  local is_negated = self:take("name", "not")
  local node = { type = "test", value, line = self:peek().line, name = self:expect "name" }
  local token = self:peek()
  if self:take "(" then
    self:arguments(node)
  elseif STARTS_ARGUMENT[token.type] and not (token.type == "name" and ENDS_TEST[token.value]) then
    node[2] = self:postfix(self:primary())
  end
  return is_negated and { type = "not", node } or node
end

---@return neap.JinjaNode
function Parser:signed()
  local sign = self:take "-" or self:take "+"
  if not sign then return self:postfix(self:primary()) end
  return { type = "sign", self:nested(self.signed), factor = sign.type == "-" and -1 or 1 }
end

---@return neap.JinjaNode
function Parser:filtered()
  local node = self:signed()
  while true do
    if self:take "|" then
      node = self:filter(node)
    elseif self:take("name", "is") then
      node = self:test(node)
    else
      return node
    end
  end
end

---@param level integer
---@return neap.JinjaNode
function Parser:binary(level)
  if not LEVELS[level] then return self:filtered() end
  local node = { type = "binary", self:binary(level + 1), symbols = {} }
  while LEVELS[level][self:peek().type] do
    node.symbols[#node] = self:take(self:peek().type).type
    node[#node + 1] = self:binary(level + 1)
  end
  return #node > 1 and node or node[1]
end

---@return neap.JinjaNode
function Parser:comparison()
  if self:take("name", "not") then return { type = "not", self:nested(self.comparison) } end
  local node = { type = "comparison", self:binary(1), symbols = {} }
  while true do
    local type = self:peek().type
    local symbol = COMPARISONS[type] and self:take(type) and type
      or self:take("name", "in") and "in"
      or self:peek(1).value == "in"
        and self:take("name", "not")
        and self:expect "name"
        and "not in"
    if not symbol then return #node > 1 and node or node[1] end
    node.symbols[#node] = symbol
    node[#node + 1] = self:binary(1)
  end
end

---An expression with no `if` of its own.
---@param word "and"|nil
---@return neap.JinjaNode
function Parser:logic(word)
  local node = { type = word or "or" }
  repeat
    node[#node + 1] = word and self:comparison() or self:logic "and"
  until not self:take("name", node.type)
  return #node > 1 and node or node[1]
end

---@return neap.JinjaNode
function Parser:expression()
  local node = self:nested(self.logic)
  while self:take("name", "if") do
    node = { type = "choice", node, self:nested(self.logic) }
    node[3] = self:take("name", "else") and self:nested(self.expression) or nil
  end
  return node
end

---One item, or a tuple of them if there is a comma.
---@param read fun(self: neap.JinjaParser): neap.JinjaNode
---@return neap.JinjaNode
function Parser:tuple(read)
  local node = { type = "tuple", read(self) }
  if self:peek().type ~= "," then return node[1] end
  while self:take "," and not self:peek().type:find "[})]$" do
    node[#node + 1] = read(self)
  end
  return node
end

return Parser
