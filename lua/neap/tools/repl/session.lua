-- Compiles entries so that the top-level locals of one are in scope in the next.
--
-- Each local lives on as the upvalue of a small closure, its cell. A later entry is wrapped in
-- declarations of the locals that it mentions, and its upvalues are joined to their cells.

---@class neap.Session
---@field cells table<string, function>
---@field is_stoppable boolean whether Ctrl-C must be able to stop any entry
---@field private chunk function? the entry compiled last
local Session = {}
Session.__index = Session

local KEYWORDS = {}
for word in
  ([[and break do else elseif end false for function goto if in local nil not or repeat return then
  true until while]]):gmatch "%a+"
do
  KEYWORDS[word] = true
end

---@param source string
---@return string[] every word that could be a variable
local function names_in(source)
  local names, seen = {}, {}
  for name in source:gmatch "[%a_\128-\255][%w_\128-\255]*" do
    if not (KEYWORDS[name] or seen[name]) then names[#names + 1] = name end
    seen[name] = true
  end
  return names
end

---@param ... any
---@return table
local function pack(...) return { n = select("#", ...), ... } end

---@param body string
---@param name string of the chunk
---@return function? chunk
---@return string? problem
function Session:wrap(body, name)
  local declared = { "__pack", "__keep" }
  for _, word in ipairs(names_in(body)) do
    if self.cells[word] then declared[#declared + 1] = word end
  end
  local text = ("local %s = ... return function(...) "):format(table.concat(declared, ","))
  local outer, problem = load(text .. body .. "\nend", name)
  if not outer then return nil, problem end
  local chunk = outer(pack, function(cell)
    local word = debug.getupvalue(cell, 1) -- a global has none
    if word then self.cells[word] = cell end
  end)
  for i = 1, debug.getinfo(chunk, "u").nups do
    local cell = self.cells[debug.getupvalue(chunk, i)]
    if cell then debug.upvaluejoin(chunk, i, cell, 1) end
  end
  if self.is_stoppable then jit.off(chunk, true) end -- a compiled loop never sees Ctrl-C
  self.chunk = chunk
  return chunk
end

---@param source string statements
---@param name string of the chunk
---@return function? chunk
---@return string? problem
function Session:statements(source, name)
  local plain, problem = load(source, name)
  if not plain then return nil, problem end
  local ending = { "\n" }
  for _, word in ipairs(source:find "local" and names_in(source) or {}) do
    ending[#ending + 1] = ("do __keep(function() return %s end) end "):format(word)
  end
  local chunk = self:wrap(source .. table.concat(ending), name)
  if chunk then return chunk end
  return self:wrap(source, name) -- nothing may follow a `return`
end

---Compiles what was typed, to a function that gives its values as a list with a count `n`.
---@param source string
---@param line integer where it starts
---@return function? chunk
---@return string? problem
---@return boolean? is_unfinished
function Session:entry(source, line)
  source = ("\n"):rep(line - 1) .. source
  local is_expression, complaint = load("return " .. source .. "\n", "=stdin")
  -- A tail call would lose the line that errors blame, so the values go through a table.
  local chunk = is_expression and self:wrap("return (__pack(" .. source .. "\n))", "=stdin")
  if chunk then return chunk end
  local statements, problem = self:statements(source .. "\n", "=stdin")
  if statements then
    return function() return pack(statements()) end
  end
  for _, message in ipairs { problem, complaint } do
    if message:find "'<eof>'$" and not is_expression then return nil, message, true end
  end
  return nil, problem
end

---Called while an error is on its way up: keeps the locals that the entry had made by then, but
---hides no other variable behind one.
function Session:rescue()
  for level = 2, 200 do
    local frame = debug.getinfo(level, "f")
    if not frame then return end
    for i = 1, frame.func == self.chunk and 250 or 0 do
      local name, value = debug.getlocal(level, i)
      if name and name:find "^[%a_]" and self:get(name) == nil then
        self.cells[name] = function() return value end
      end
    end
  end
end

---@param name string of a local or a global
---@return any
function Session:get(name)
  if self.cells[name] then return self.cells[name]() end
  return rawget(_G, name)
end

---Makes `value` the last result, also where a loop or a pasted `local _` has taken that name.
---@param value any
function Session:set_last(value)
  self.cells._ = nil
  rawset(_G, "_", value)
end

---@param is_stoppable boolean
---@return neap.Session
return function(is_stoppable)
  return setmetatable({ cells = {}, is_stoppable = is_stoppable }, Session)
end
