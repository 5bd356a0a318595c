-- Help on a name, and guesses at a mistyped one.
local check = require "neap.base.check"
local methods = require "neap.ops.tensor"
local neap = require "neap"
local reference = require "neap.tools.help.reference"
local system = require "neap.base.system"

local help = {}

local OVERVIEW = [[
Type Lua, and its values are printed. neap, nn and optim are loaded, and locals persist.

  ?name    help, as in ?softmax, ?nn.Linear or ?opt:step
  ?nn      what a table holds
  _        the last result
  Tab      completes variables, fields and methods
  Up       earlier lines; Ctrl-R searches them
  Ctrl-C   stops what is running, and keeps your variables
  Ctrl-D   leaves

Positions, dimensions, labels and token ids count from 1. a * b is elementwise.]]

---The fewest insertions, deletions, changes and swaps of letters between two words.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = {}
  for i = 0, #a do
    local row = { [0] = i }
    for j = 1, #b do
      local change = a:byte(i) == b:byte(j) and 0 or 1
      row[j] = i == 0 and j
        or math.min(row[j - 1] + 1, rows[i - 1][j] + 1, rows[i - 1][j - 1] + change)
      if i > 1 and j > 1 and a:sub(i - 1, i) == b:sub(j - 1, j):reverse() then
        row[j] = math.min(row[j], rows[i - 2][j - 2] + 1)
      end
    end
    rows[i] = row
  end
  return rows[#a][#b]
end

---The public name that a word is most likely a slip for.
---@param word string
---@param is_method boolean? whether to look only among the methods of tensors
---@return string?
function help.nearest(word, is_method)
  local best, least = nil, math.min(math.floor(#word / 3), 3) + 1
  if #word < 3 or #word > 60 then return nil end
  for name in pairs(is_method and methods or reference.public()) do
    local last = name:match "[^.]*$"
    local far = distance(word:lower(), last:lower()) + (word:byte() == last:byte() and 0 or 0.25)
    if last:find "_$" then far = far + 0.1 end -- "zero" is more likely "zeros" than "zero_"
    if far < least or (far == least and best and name < best) then
      best, least = name, far
    end
  end
  if is_method and best == word then return nil end
  return best and (is_method and best or "neap." .. best)
end

---Breaks lines between words, to fit the terminal.
---@param text string
---@return string
local function wrap(text)
  local width, used = math.min(system.columns(), 100), 0
  return (
    text:gsub("(%s*)(%S+)", function(gap, word)
      local length = #word:gsub("[`\128-\191]", "")
      if gap:find "\n" then
        used = #gap:match "[^\n]*$" + length
      elseif used + #gap + length < width then
        used = used + #gap + length
      else
        used = length
        return "\n" .. word
      end
    end)
  )
end

---@param topic string
---@param value any
---@return string? name of its entry
local function name_of(topic, value)
  local public, entries = reference.public(), reference.entries()
  if public[topic] then return topic end
  local word, best = topic:match "[%w_]*$", nil
  for name, member in pairs(public) do
    if rawequal(member, value) then return name end
  end
  if entries[topic] and topic:find "[.:]" then return topic end
  for name in pairs(entries) do
    if name:match "[.:]([%w_]+)$" == word and not (best and best < name) then best = name end
  end
  return best
end

---@param topic string a name, with or without "neap."
---@param value any what that name holds at the prompt
---@return string? text
---@return string? problem
function help.text(topic, value)
  if topic == "" then return OVERVIEW end
  topic = topic:gsub("^neap%.", "")
  local owner = topic == "neap" and neap or neap[topic] or value
  if type(owner) == "table" and not getmetatable(owner) then return wrap(check.key_list(owner)) end
  local name = name_of(topic, value)
  local entry = name and reference.find(name)
  if not (name and entry) then
    if check.is_tensor(value) or require("neap.nn.module").is_module(value) then
      return ("Type %s to see it, or %s: and Tab to list its methods."):format(topic, topic)
    end
    local nearest = help.nearest(topic:match "[%w_]*$")
    local advice = nearest and ("did you mean %s?"):format(nearest) or "expected a name such as sum"
    return nil, ("no help for '%s'; %s"):format(topic, advice)
  end
  local text = entry.text:gsub("%[([^%[%]]*)%]%b()", "%1"):gsub("|[^\n]*\n|%-[^\n]*\n", "")
  text = text:gsub("\n| ([^\n]*) |", function(row) return "\n  " .. row:gsub(" | ", ": ") end)
  text = wrap(text):gsub("`([^`]*)`", function(code) return system.paint(1, "1", code) end)
  if methods[name:match "^(.*)_$"] then text = text .. ("\n%s works in place."):format(name) end
  local example = reference.example(name, entry)
  if example then text = text .. "\n\nExample:\n  " .. example:gsub("\n", "\n  ") end
  return text .. "\n\n" .. system.paint(1, "2", system.resource("docs/reference/" .. entry.page))
end

return help
