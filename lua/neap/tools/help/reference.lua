-- Reads docs/reference, the one source of `?name` and of the definitions for editors.
--
-- A name's entry is the table row, heading or paragraph in which a piece of inline code begins
-- with that name. A mention with arguments, at the start of its row or paragraph, wins.
local methods = require "neap.ops.tensor"
local system = require "neap.base.system"

local reference = {}

---@class neap.Entry
---@field page string
---@field section string the part of the page under one second-level heading
---@field signature string
---@field text string in Markdown
---@field rank integer

---@param page string
---@return string
function reference.page(page)
  local text, problem = system.read(system.resource("docs/reference/" .. page))
  return text or error("cannot read the reference: " .. tostring(problem), 0)
end

---@param row string
---@return string[]
local function cells_of(row)
  local cells = {}
  for cell in row:gsub("\\|", "\1"):gmatch "[^|]+" do
    cells[#cells + 1] = cell:gsub("\1", "|"):match "^%s*(.-)%s*$"
  end
  return cells
end

---@param row string
---@param head string[]
---@return string
local function describe_row(row, head)
  local lines = {}
  for i, cell in ipairs(cells_of(row)) do
    local is_labelled = i > 1 and (#head > 2 or head[i] == "Parameters" or head[i] == "Options")
    if cell ~= "" then lines[#lines + 1] = is_labelled and head[i] .. ": " .. cell or cell end
  end
  return table.concat(lines, "\n")
end

---Calls `visit` with each piece of a page, and the text that explains the names in it.
---@param text string
---@param visit fun(piece: string, explanation: string)
local function each_piece(text, visit)
  local blocks = {}
  for block in (text:gsub("```.-```", "") .. "\n\n"):gmatch "%s*(.-)\n\n" do
    blocks[#blocks + 1] = block
  end
  for i, block in ipairs(blocks) do
    if block:find "^|" then
      local head = cells_of(block:match "[^\n]*")
      for row in block:gmatch "\n(| [^\n]*)" do
        visit(row, describe_row(row, head))
      end
    else
      -- A heading or a bare signature needs the block after it, and tables go with their lead.
      local parts = { (block:gsub("^#+ ", "")) }
      local is_bare = block:find "^#" or block:find "^`[^`]*`$"
      for next = i + 1, #blocks do
        if not (blocks[next]:find "^| [^F]" or (is_bare and next == i + 1)) then break end
        parts[#parts + 1] = blocks[next]
      end
      visit(block, (table.concat(parts, "\n\n"):gsub("([^\n])\n([^\n|-])", "%1 %2")))
    end
  end
end

---@param found table<string, neap.Entry>
---@param page string
---@param section string
local function add_entries(found, page, section)
  each_piece(section, function(piece, text)
    for at, code in piece:gmatch "()`([^`]+)`" do
      local signature = code:gsub("^neap%.", ""):gsub("%s+", " ")
      local name, rest = signature:match "^([%w_.:]*) ?(.*)$"
      local before = piece:sub(1, at - 1):gsub("`[^`]*`,? ?", "")
      local rank = (rest:find "^[({]" and 3 or 0) + (before:find "^[|# ]*$" and 2 or 0)
      local method = name:match ":(.*)" -- an op may be written either way
      for _, key in ipairs { name, methods[method] and method } do
        if not found[key] or found[key].rank < rank then
          found[key] =
            { page = page, section = section, signature = signature, text = text, rank = rank }
        end
      end
    end
  end)
end

---@type table<string, neap.Entry>?
local entries

---Entries by name: "sum", "nn.Linear", and for the members of objects, "opt:step" and "x.grad".
---@return table<string, neap.Entry>
function reference.entries()
  if entries then return entries end
  local found = {}
  for page in reference.page("README.md"):gmatch "\n| %[.-%]%(([%w_]+%.md)%)" do
    for section in reference.page(page):gsub("\n## ", "\1## "):gmatch "[^\1]+" do
      add_entries(found, page, section)
    end
  end
  entries = found
  return found
end

---The entry of a public name. An in-place form shares that of its op.
---@param name string
---@return neap.Entry?
function reference.find(name)
  local all = reference.entries()
  local plain = name:gsub("_$", "")
  return methods[plain] and all[plain] or all[name] or all[plain]
end

---@type table<string, string>?
local lines

---The first line of examples.md that ends in a call of each op.
---@return table<string, string>
local function example_lines()
  if lines then return lines end
  lines = {}
  for line in reference.page("examples.md"):gmatch "\n(neap%.[^\n]*)" do
    local last = line:gsub(" %-%-.*", ""):gsub("%b()", "()"):gsub("%b{}", "{}")
    local name = last:match '[.:]([%w_]+) ?[({"][)}]$'
    if name then lines[name] = lines[name] or line end
  end
  return lines
end

---Lua that uses a name: its lines in examples.md, or else a block from its own page. Where none
---calls it, the first block of its section stands in.
---@param name string
---@param entry neap.Entry
---@return string?
function reference.example(name, entry)
  local word = name:match "[%w_]*$"
  local call = "[.:]" .. word .. ' ?[({"]'
  local line = not name:find "[.:]" and example_lines()[name]
  if line then return line end
  for block in (entry.section .. reference.page(entry.page)):gmatch "```lua\n(.-)\n```" do
    if block:find(call) then return block end
  end
  return word:find "_$" and reference.example(name:sub(1, -2), entry)
    or entry.section:match "```lua\n(.-)\n```"
end

---Every public function and class, by its name after "neap.".
---@return table<string, function|table>
function reference.public()
  local found = {}
  local function gather(owner, prefix)
    for name, value in pairs(owner) do
      if type(value) == "function" or (getmetatable(value) or {}).__call then
        found[prefix .. name] = value
      elseif type(value) == "table" and #prefix < 40 then
        gather(value, prefix .. name .. ".")
      end
    end
  end
  gather(require "neap", "")
  return found
end

return reference
