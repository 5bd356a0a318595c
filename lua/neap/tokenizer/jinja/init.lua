-- Runs the subset of Jinja that chat templates use, as Transformers configures it.
local analyse = require "neap.tokenizer.jinja.analyse"
local budget = require "neap.tokenizer.jinja.budget"
local interpret = require "neap.tokenizer.jinja.interpret"
local parse = require "neap.tokenizer.jinja.statements"
local utf8 = require "neap.base.utf8"

local fail = budget.fail

local jinja = {}

local MOST_SOURCE = 2 ^ 20

---@param problem any
---@return string
local function describe(problem)
  return tostring(problem):find "stack overflow$" and "its values or expressions nest too deeply"
    or tostring(problem)
end

---Raises a bare message if it cannot.
---@param source string
---@return neap.JinjaNode template whose `has_generation` says whether it has that tag
function jinja.compile(source)
  if #source > MOST_SOURCE then fail "it is over the limit of 1 MiB" end
  if utf8.find_flaw(source) then fail "it is not UTF-8" end
  budget.reset()
  local template = parse(source)
  local ok, problem = pcall(analyse, template)
  return ok and template or fail("%s", describe(problem))
end

---Raises a bare message if it cannot. It spends from the budget, which the caller resets.
---@param template neap.JinjaNode
---@param variables table<string, any> as in `values`
---@param observer neap.JinjaObserver?
---@return neap.Str
function jinja.render(template, variables, observer)
  local state = { line = 1, calls = 0, observer = observer or {} }
  local ok, result = pcall(interpret, template, variables, state)
  return ok and result or fail("line %d: %s", state.line, describe(result))
end

return jinja
