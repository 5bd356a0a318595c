-- Runs a template's tree.
local access = require "neap.tokenizer.jinja.access"
local budget = require "neap.tokenizer.jinja.budget"
local filters = require "neap.tokenizer.jinja.filters"
local globals = require "neap.tokenizer.jinja.globals"
local operators = require "neap.tokenizer.jinja.operators"
local printer = require "neap.tokenizer.jinja.printer"
local tests = require "neap.tokenizer.jinja.tests"
local text = require "neap.tokenizer.jinja.text"
local values = require "neap.tokenizer.jinja.values"

local fail, spend, is_true, kind_of = budget.fail, budget.spend, values.is_true, values.kind

local MOST_CALLS = 100

---Each gives a function that changes the marks of some output, or nil to leave them.
---@class neap.JinjaObserver
---@field iteration (fun(item: any): (fun(mark: integer): integer)?)? for a loop's turn with this item
---@field generation (fun(): fun(mark: integer): integer)? for a generation block

---@alias neap.JinjaScope table<string|integer, any> variables by name, and the outer scope at 1

---@alias neap.JinjaState { line: integer, calls: integer, observer: neap.JinjaObserver }

---@type neap.JinjaState of the rendering in progress
local state

---An expression gives its value. A statement adds to the list `out`, whose `size` is in bytes,
---and may give "break" or "continue".
---@type table<string, fun(node: neap.JinjaNode, scope: neap.JinjaScope, out: table): any>
local RULES = {}

---@param node neap.JinjaNode
---@param scope neap.JinjaScope
---@param out neap.Str[]?
---@return any
local function run(node, scope, out)
  spend(1)
  return RULES[node.type](node, scope, out --[[@as table]])
end

---@param node neap.JinjaNode
---@param scope neap.JinjaScope
---@param first integer?
---@param last integer?
---@return any[] values of the nodes under it
local function run_all(node, scope, first, last)
  local results = {}
  for i = first or 1, last or #node do
    results[#results + 1] = run(node[i], scope)
  end
  return results
end

local HIDDEN = values.undefined "a variable that is set later"

---@param node neap.JinjaNode a scope
---@param outer neap.JinjaScope
---@return neap.JinjaScope
local function enter(node, outer)
  local scope = { outer }
  spend(4 + #node.hides)
  for _, name in ipairs(node.hides) do
    scope[name] = HIDDEN
  end
  return scope
end

---@param target neap.JinjaNode
---@param value any
---@param scope neap.JinjaScope
local function assign(target, value, scope)
  if target.type == "store" then
    scope[target.name] = value
  elseif target.type == "field" then
    local object = run(target[1], scope)
    if kind_of(object) ~= "namespace" then values.misuse(object, "is not a namespace") end
    if target.name:find "^_" then fail "a namespace's names cannot start with _" end
    object.at[target.name] = value
  else
    local items = values.items(value)
    if #items ~= #target then fail("%d values cannot go into %d variables", #items, #target) end
    for i, item in ipairs(items) do
      assign(target[i], item, scope)
    end
  end
end

-- Expressions

function RULES.constant(node) return node.value end

function RULES.name(node, scope)
  local name = node.name
  while scope and scope[name] == nil do
    scope = scope[1]
  end
  if scope then return scope[name] end
  return globals[name] or values.undefined(name)
end

function RULES.list(node, scope) return values.new(node.type, run_all(node, scope)) end
RULES.tuple = RULES.list

function RULES.dict(node, scope)
  local dict = values.dict()
  for i = 1, #node, 2 do
    values.put(dict, run(node[i], scope), run(node[i + 1], scope))
  end
  return dict
end

function RULES.attribute(node, scope) return access.attribute(run(node[1], scope), node.name) end

function RULES.item(node, scope) return access.item(run(node[1], scope), run(node[2], scope)) end

function RULES.slice(node, scope) return access.slice(unpack(run_all(node, scope))) end

function RULES.sign(node, scope)
  local value = run(node[1], scope)
  if not values.number(value) then values.misuse(value, "cannot take a sign") end
  return operators["*"](value, node.factor)
end

function RULES.binary(node, scope)
  local value = run(node[1], scope)
  for i, symbol in ipairs(node.symbols) do
    value = operators[symbol](value, run(node[i + 1], scope))
  end
  return value
end

function RULES.comparison(node, scope)
  local left = run(node[1], scope)
  for i, symbol in ipairs(node.symbols) do
    local right = run(node[i + 1], scope)
    if not operators[symbol](left, right) then return false end
    left = right
  end
  return true
end

RULES["not"] = function(node, scope) return not is_true(run(node[1], scope)) end

RULES["or"] = function(node, scope)
  local value
  for _, operand in ipairs(node) do
    value = run(operand, scope)
    if is_true(value) == (node.type == "or") then break end
  end
  return value
end
RULES["and"] = RULES["or"]

function RULES.choice(node, scope)
  local chosen = is_true(run(node[2], scope)) and node[1] or node[3]
  if chosen then return run(chosen, scope) end
  return values.undefined "an if with no else"
end

---@param node neap.JinjaNode
---@param scope neap.JinjaScope
---@param first integer the place of the first argument
---@return any[] arguments
---@return neap.Dict? named
local function arguments_of(node, scope, first)
  local last = #node - (node.names and #node.names or 0)
  local arguments, named = run_all(node, scope, first, last), node.names and values.dict()
  spend(4)
  for i = last + 1, #node do
    local name = node.names[i - last]
    if named.at[name] ~= nil then fail("the argument '%s' is given twice", name) end
    values.put(named, name, run(node[i], scope))
  end
  return arguments, named
end

function RULES.call(node, scope)
  local callee = run(node[1], scope)
  if kind_of(callee) == "undefined" and node[1].type == "attribute" then
    fail("there is no method '%s' that a template may call", node[1].name)
  end
  if kind_of(callee) ~= "function" then values.misuse(callee, "cannot be called") end
  return callee.call(arguments_of(node, scope, 2))
end

function RULES.filter(node, scope)
  local fn = (node.type == "test" and tests or filters)[node.name]
  return (fn or budget.refuse("the %s '%s'", node.type, node.name))(arguments_of(node, scope, 1))
end
RULES.test = RULES.filter

---@param body neap.JinjaNode
---@param scope neap.JinjaScope
---@return neap.Str
local function output_of(body, scope)
  local out = {}
  run(body, scope, out)
  return text.join(out)
end

function RULES.capture(node, scope) return output_of(node[1][1], enter(node[1], scope)) end

function RULES.macro(node, outer)
  local parameters, defaults, body = unpack(node[1])
  local signature = {}
  for i, parameter in ipairs(parameters) do
    signature[i] = parameter.name .. "?"
  end
  spend(16 * (1 + #parameters))
  local call = values.callable(node.name, table.concat(signature, " "), function(...)
    local scope, arguments, line = enter(node[1], outer), { ... }, state.line
    for i, parameter in ipairs(parameters) do
      scope[parameter.name] = arguments[i] == nil and values.undefined(parameter.name)
        or arguments[i]
    end
    for i, default in ipairs(defaults) do
      local place = #parameters - #defaults + i
      if arguments[place] == nil then scope[parameters[place].name] = run(default, scope) end
    end
    state.calls = state.calls + 1
    if state.calls > MOST_CALLS then fail("macros nest over the limit of %d calls", MOST_CALLS) end
    local output = output_of(body, scope)
    state.calls, state.line = state.calls - 1, line
    return output
  end)
  return values.new("function", { call = call })
end

-- Statements

function RULES.body(node, scope, out)
  for _, statement in ipairs(node) do
    state.line = statement.line
    local signal = run(statement, scope, out)
    if signal then return signal end
  end
end

function RULES.print(node, scope, out)
  local output = printer.str(run(node[1], scope))
  out.size = (out.size or 0) + #text.bytes(output)
  budget.check(out.size)
  out[#out + 1] = output
end

function RULES.generation(node, scope, out)
  RULES.print(node, scope, out)
  local generation = state.observer.generation
  if generation then out[#out] = text.remark(out[#out], generation()) end
end

function RULES.set(node, scope) assign(node[2], run(node[1], scope), scope) end

function RULES.with(node, outer, out)
  local scope = enter(node[2], outer)
  assign(node[2][1], run(node[1], outer), scope)
  return run(node[2][2], scope, out)
end

RULES["if"] = function(node, scope, out)
  for i = 1, #node, 2 do
    if i == #node then return run(node[i], scope, out) end
    if is_true(run(node[i], scope)) then return run(node[i + 1], scope, out) end
  end
end

RULES["break"] = function(node) return node.type end
RULES.continue = RULES["break"]

RULES["for"] = function(node, outer, out)
  local each, otherwise, test = node[2], node[3], node[4]
  local items, iteration, is_done =
    values.items(run(node[1], outer)), state.observer.iteration, false
  local loop = values.new("loop", { items = test and {} or items, index = 0 })
  local tested = test and 0 or #items
  -- A loop's test may read what its body sets, so items are tested no sooner than they are needed.
  function loop.reach(count)
    while tested < #items and #loop.items < count do
      local scope = enter(test, outer)
      tested = tested + 1
      assign(test[1], items[tested], scope)
      if is_true(run(test[2], scope)) then loop.items[#loop.items + 1] = items[tested] end
    end
    return #loop.items
  end
  while loop.reach(loop.index + 1) > loop.index do
    local scope, first = enter(each, outer), #out + 1
    loop.index, scope.loop = loop.index + 1, loop
    assign(each[1], loop.items[loop.index], scope)
    local signal = run(each[2], scope, out)
    local change = iteration and #out >= first and iteration(loop.items[loop.index])
    if change then
      local output = text.join(table.move(out, first, #out, 1, {}))
      for i = #out, first, -1 do
        out[i] = nil
      end
      out[first] = text.remark(output, change)
    end
    if signal == "break" then break end
    is_done = is_done or not signal -- as in Jinja, `else` runs unless a turn reached its end
  end
  if not is_done then return run(otherwise[1], enter(otherwise, outer), out) end
end

---@param template neap.JinjaNode
---@param variables table<string, any>
---@param fresh neap.JinjaState
---@return neap.Str
return function(template, variables, fresh)
  state = fresh
  return output_of(template[1], enter(template, variables))
end
