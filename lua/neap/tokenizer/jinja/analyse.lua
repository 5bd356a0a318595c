-- What Jinja decides about a template before it runs: which variables a scope hides from the start,
-- and which mistakes are errors even where they are never reached.
local filters = require "neap.tokenizer.jinja.filters"
local tests = require "neap.tokenizer.jinja.tests"

local KNOWN = { filter = filters, test = tests }
local OF_MACROS = { varargs = true, kwargs = true, caller = true }

---@class neap.JinjaFrame
---@field parent neap.JinjaFrame?
---@field scope neap.JinjaNode
---@field mentions table<string, boolean>
---@field inner neap.JinjaNode[] scopes, which are looked at once this one is known
---@field in_loop boolean?
---@field in_macro boolean?
---@field root neap.JinjaNode

---@param frame neap.JinjaFrame?
---@param name string
---@return boolean
local function is_mentioned(frame, name)
  return frame ~= nil and (frame.mentions[name] or is_mentioned(frame.parent, name))
end

---@param node neap.JinjaNode
---@param frame neap.JinjaFrame
---@param line integer
---@param is_conditional boolean
local function visit(node, frame, line, is_conditional)
  local type, name = node.type, node.name
  line = node.line or line
  local function refuse(what) error(("line %d: %s is not supported"):format(line, what), 0) end
  if type == "scope" then
    frame.inner[#frame.inner + 1] = node
    return
  elseif KNOWN[type] and not KNOWN[type][name] and not is_conditional then
    refuse(("the %s '%s'"):format(type, name))
  elseif (type == "break" or type == "continue") and not frame.in_loop then
    refuse(type .. " outside a loop's own body")
  elseif type == "name" or type == "store" then
    local is_new = not is_mentioned(frame, name)
    if type == "name" and is_new and (name == "self" or frame.in_macro and OF_MACROS[name]) then
      refuse(("the variable '%s'"):format(name))
    elseif type == "store" and name == "loop" and frame.in_loop then
      refuse "assigning to 'loop'"
    end
    if type == "store" and is_new and not is_conditional then
      table.insert(frame.scope.hides, name)
    end
    frame.mentions[name] = true
  elseif type == "generation" then
    frame.root.has_generation = true
  end
  for _, child in ipairs(node) do
    visit(child, frame, line, is_conditional or type == "if" or type == "choice")
  end
end

---Gives each scope its `hides`, and the root `has_generation`.
---@param scope neap.JinjaNode
---@param parent neap.JinjaFrame?
local function analyse(scope, parent)
  local frame = { parent = parent, scope = scope, mentions = {}, inner = {}, root = scope }
  if parent then
    frame.root, frame.in_macro = parent.root, scope.is_macro or parent.in_macro
    frame.in_loop = scope.is_loop or parent.in_loop and not scope.is_apart
  end
  scope.hides = {}
  for _, child in ipairs(scope) do
    visit(child, frame, 1, false)
  end
  for _, inner in ipairs(frame.inner) do
    analyse(inner, frame)
  end
end

return analyse
