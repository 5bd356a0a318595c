-- Puts each node after those that it needs. ONNX asks that of a file, but editing tools break it.

local add_uses

---Adds the names that a graph takes from those round it.
---@param graph table
---@param names string[]
local function add_captures(graph, names)
  local is_own, used = {}, {}
  for _, list in ipairs { graph.input, graph.initializer } do
    for _, value in ipairs(list) do
      is_own[value.name] = true
    end
  end
  for _, node in ipairs(graph.node) do
    add_uses(node, used)
    for _, name in ipairs(node.output) do
      is_own[name] = true
    end
  end
  for _, value in ipairs(graph.output) do
    used[#used + 1] = value.name
  end
  for _, name in ipairs(used) do
    if not is_own[name] then names[#names + 1] = name end
  end
end

---@param node table
---@param names string[]
---@return string[] names
function add_uses(node, names)
  for _, attribute in ipairs(node.attribute) do
    if attribute.g then add_captures(attribute.g, names) end
  end
  return table.move(node.input, 1, #node.input, #names + 1, names)
end

---Nodes that are in order stay as they are. So do those of a cycle, which then lack an input.
---@param nodes table[] NodeProtos
---@return table[]
return function(nodes)
  local makers, needs, sorted = {}, {}, {}
  for _, node in ipairs(nodes) do
    for _, name in ipairs(node.output) do
      makers[name] = name ~= "" and node or nil
    end
  end
  for _, first in ipairs(nodes) do
    local open = { not needs[first] and first or nil }
    while open[1] do
      local node = assert(open[#open])
      needs[node] = needs[node] or add_uses(node, {})
      local name = table.remove(needs[node])
      if not name then
        sorted[#sorted + 1] = table.remove(open)
      elseif makers[name] and not needs[makers[name]] then
        open[#open + 1] = makers[name]
      end
    end
  end
  return sorted
end
