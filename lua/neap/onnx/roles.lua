-- Sorts a file's tensors into parameters, buffers, and constants that stay on the host.
local dtype = require "neap.base.dtype"

local LARGEST_CONSTANT = 1024 -- elements

---@param node neap.OnnxNode
---@param i integer
---@return neap.OnnxInput
local function rule_of(node, i) return node.operator.inputs[i] or node.operator.rest end

---The slots whose values depend only on the file and on shapes.
---@param stored neap.OnnxStored[]
---@param nodes neap.OnnxNode[]
---@return table<integer|false, boolean>
local function find_fixed(stored, nodes)
  local is_fixed = {}
  for _, entry in ipairs(stored) do
    is_fixed[entry.slot] = true
  end
  for _, node in ipairs(nodes) do
    local all = not node.operator.manner
    for i, slot in ipairs(node.inputs) do
      all = all and (not slot or is_fixed[slot] or rule_of(node, i).is_unread)
    end
    for _, slot in ipairs(node.outputs) do
      if slot then is_fixed[slot] = all end
    end
  end
  return is_fixed
end

---@param stored neap.OnnxStored[]
---@param nodes neap.OnnxNode[] each after those that it needs
---@return ("parameter"|"buffer"|"constant")[] one for each that is stored
return function(stored, nodes)
  local is_fixed, is_read, is_frozen = find_fixed(stored, nodes), {}, {}
  for n = #nodes, 1, -1 do
    local node, gives_read = nodes[n], false
    for _, slot in ipairs(node.outputs) do
      gives_read = gives_read or is_read[slot]
    end
    -- Exporters hand one tensor to several layers through Identity.
    local gives_frozen = node.operator.name == "Identity" and is_frozen[node.outputs[1]]
    for i, slot in ipairs(node.inputs) do
      local rule = rule_of(node, i)
      if slot and is_fixed[slot] and not rule.is_unread then
        is_read[slot] = is_read[slot] or gives_read or rule.is_read
        is_frozen[slot] = is_frozen[slot] or gives_frozen or rule.kind == "frozen"
      end
    end
  end
  local roles = {}
  for i, entry in ipairs(stored) do
    local x = entry.tensor
    local is_weight = entry.is_initializer and dtype.is_float(x.dtype) and x.ndim > 0
    if is_read[entry.slot] or not is_weight and x:numel() <= LARGEST_CONSTANT then
      roles[i] = "constant"
    else
      roles[i] = is_weight and not is_frozen[entry.slot] and "parameter" or "buffer"
    end
  end
  return roles
end
