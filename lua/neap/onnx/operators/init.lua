-- The operators of ONNX's standard domain, a file a subject. row.lua says how one is declared.
local row = require "neap.onnx.operators.row"

local operators = {
  LATEST = 29, -- the last opset whose changes the rows reflect
  all = row.all,
}

for subject in
  ([[
  elementwise reduce shape select create network attention convolution pooling resize recurrent
  random quantize signal detect sequence control
]]):gmatch "%S+"
do
  require("neap.onnx.operators." .. subject)
end

---@param name string
---@param opset integer
---@return neap.OnnxOperator?
function operators.find(name, opset)
  local found
  for _, each in ipairs(row.all[name] or {}) do
    if each.since <= opset then found = each end
  end
  return found
end

return operators
