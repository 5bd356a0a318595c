-- Parses a template into a tree. A "scope" node is a body with variables of its own.
local Parser = require "neap.tokenizer.jinja.expressions"
local lex = require "neap.tokenizer.jinja.lexer"

---@type table<string, fun(self: neap.JinjaParser): neap.JinjaNode>
local TAGS = {}

---Reads statements up to one of some tags, or to the end if there are none.
---@param self neap.JinjaParser
---@param closers string their names, each between spaces
---@return neap.JinjaNode body whose `closer` is the tag that it met
local function read_body(self, closers)
  local body = { type = "body" }
  while closers ~= "" or self:peek().type ~= "end" do
    local token = self:peek()
    local node
    if self:take "data" then
      node = { type = "print", { type = "constant", value = token.value } }
    elseif self:take "{{" then
      node = { type = "print", self:tuple(self.expression) }
      self:expect "}}"
    else
      if not self:take "{%" then self:unexpected(closers:match "(%S+) $") end
      local name = self:expect "name"
      if closers:find(" " .. name .. " ", 1, true) then
        body.closer = name
        return body
      end
      if not TAGS[name] then self:fail("the tag '%s' is not supported here", name) end
      node = TAGS[name](self)
      self:expect "%}"
    end
    node.line = token.line
    body[#body + 1] = node
  end
  return body
end

---@param self neap.JinjaParser
---@param closers string
---@return neap.JinjaNode
local function block(self, closers)
  self:take ":"
  self:expect "%}"
  return self:nested(read_body, " " .. closers .. " ")
end

---@param self neap.JinjaParser
---@return neap.JinjaNode
local function read_target(self)
  if self:take "(" then
    local node = self:nested(self.tuple, read_target)
    self:expect ")"
    return node
  end
  local name = self:peek().type == "name" and self:primary().name or self:unexpected "a variable"
  return { type = "store", name = name }
end

TAGS["if"] = function(self)
  local node = { type = "if" }
  repeat
    node[#node + 1] = self:tuple(self.logic --[[@as function]])
    node[#node + 1] = block(self, "elif else endif")
  until node[#node].closer ~= "elif"
  if node[#node].closer == "else" then node[#node + 1] = block(self, "endif") end
  return node
end

TAGS["for"] = function(self)
  local target = self:tuple(read_target)
  self:expect("name", "in")
  local items = self:tuple(self.logic --[[@as function]])
  local test = self:take("name", "if") and self:expression()
  if self:take("name", "recursive") then self:fail "a recursive loop is not supported" end
  local body = block(self, "else endfor")
  local otherwise = body.closer == "else" and block(self, "endfor") or { type = "body" }
  return {
    type = "for",
    items,
    { type = "scope", target, body, is_loop = true },
    { type = "scope", otherwise },
    test and { type = "scope", target, test } or nil,
  }
end

---The text of a block, through the filters that its tag names.
---@param self neap.JinjaParser
---@param closer string
---@param has_filter boolean?
---@return neap.JinjaNode
local function capture(self, closer, has_filter)
  local captured = { type = "capture" }
  local node = has_filter and self:filter(captured) or captured
  while self:take "|" do
    node = self:filter(node)
  end
  captured[1] = { type = "scope", block(self, closer), is_apart = true }
  return node
end

---@param self neap.JinjaParser
---@return neap.JinjaNode
function TAGS.set(self)
  local target
  if self:peek(1).type == "." then
    target = { type = "field", { type = "name", name = self:expect "name" } }
    self:expect "."
    target.name = self:expect "name"
  else
    target = self:tuple(read_target)
  end
  local value = self:take "=" and self:tuple(self.expression) or capture(self, "endset")
  return { type = "set", value, target }
end

---@param self neap.JinjaParser
---@return neap.JinjaNode
function TAGS.filter(self) return { type = "print", capture(self, "endfilter", true) } end

---@param self neap.JinjaParser
---@return neap.JinjaNode
function TAGS.generation(self) return { type = "generation", capture(self, "endgeneration") } end

---@param self neap.JinjaParser
---@return neap.JinjaNode
function TAGS.with(self)
  local sources, targets = { type = "tuple" }, { type = "tuple" }
  while self:peek().type ~= "%}" do
    if #targets > 0 then self:expect "," end
    targets[#targets + 1] = read_target(self)
    self:expect "="
    sources[#targets] = self:expression()
  end
  return { type = "with", sources, { type = "scope", targets, block(self, "endwith") } }
end

---@param self neap.JinjaParser
---@return neap.JinjaNode
function TAGS.macro(self)
  local name, parameters, defaults = self:expect "name", { type = "tuple" }, { type = "tuple" }
  self:expect "("
  self:argument_list(function()
    parameters[#parameters + 1] = { type = "store", name = self:expect "name" }
    if #defaults > 0 or self:peek().type == "=" then
      self:expect "="
      defaults[#defaults + 1] = self:expression()
    end
  end)
  local scope = { type = "scope", parameters, defaults, block(self, "endmacro") }
  scope.is_apart, scope.is_macro = true, true
  return { type = "set", { type = "macro", scope, name = name }, { type = "store", name = name } }
end

TAGS["break"] = function() return { type = "break" } end

function TAGS.continue() return { type = "continue" } end

---@param source string
---@return neap.JinjaNode scope
return function(source)
  local self = setmetatable({ tokens = lex(source), at = 1, depth = 0 }, Parser)
  return { type = "scope", read_body(self, "") }
end
