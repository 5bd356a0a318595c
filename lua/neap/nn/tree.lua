-- A module as text: a tree with parameter counts.
local check = require "neap.base.check"

---@param module Module
---@return string
local function count_of(module)
  local count = 0
  for _, parameter in ipairs(module:parameters()) do
    count = count + parameter:numel()
  end
  if count == 0 then return "" end
  local digits = ("%.0f"):format(count):reverse():gsub("%d%d%d", "%0,"):reverse():gsub("^,", "")
  return ("  %s parameter%s"):format(digits, count == 1 and "" or "s")
end

---@class neap.Branch
---@field first string its name under its owner
---@field last string? the name of the last in a run of equal ones
---@field text string

---@param module Module
---@param parts_of fun(module: Module): string, { [1]: string, [2]: any }[]
---@param open table<Module, boolean> the modules above
---@return string
local function draw(module, parts_of, open)
  local name, parts = parts_of(module)
  local shapes, branches = {}, {} ---@type string[], neap.Branch[]
  open[module] = true
  for _, part in ipairs(parts) do
    local key, value = part[1], part[2]
    if check.is_tensor(value) then
      shapes[#shapes + 1] = key .. " " .. check.shape_text(value.shape)
    elseif check.is_quantized(value) then
      shapes[#shapes + 1] = key .. " " .. tostring(value)
    elseif not open[value] then
      local text, before = draw(value, parts_of, open), branches[#branches]
      local list = key:match "^(.-)%d+$"
      if list and before and before.text == text and before.first:match "^(.-)%d+$" == list then
        before.last = key:match "%d+$"
      else
        branches[#branches + 1] = { first = key, text = text }
      end
    end
  end
  open[module] = nil
  local tensors = #shapes > 0 and " (" .. table.concat(shapes, ", ") .. ")" or ""
  local lines = { name .. tensors .. count_of(module) }
  for i, branch in ipairs(branches) do
    local label = branch.last and ("%s-%s, each"):format(branch.first, branch.last) or branch.first
    local text = branch.text:gsub("\n", i < #branches and "\n│  " or "\n   ")
    lines[i + 1] = ("%s %s: %s"):format(i < #branches and "├─" or "└─", label, text)
  end
  return table.concat(lines, "\n")
end

---@param module Module
---@param parts_of fun(module: Module): string, { [1]: string, [2]: any }[] its class's name, and the tensors and modules directly under it
---@return string
return function(module, parts_of) return draw(module, parts_of, {}) end
