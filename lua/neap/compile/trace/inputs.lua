-- Whether a call's tensors can take the places of a trace's traced tensors.
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local inputs = {}

---Text that differs for tensors that show other memory or are other leaves.
---@param x Tensor
---@return string
function inputs.identity(x)
  local storage, leaf = core.identity(x)
  return ("%d %d %d"):format(storage, leaf, select(2, core.memory_of(x)))
end

---Whether kernels can treat it as they do a new tensor.
---@param x Tensor
---@return boolean
function inputs.is_aligned(x)
  local _, offset, _, _, _, excess = core.memory_of(x)
  return core.device(x) == "cpu" or (excess + offset * dtype.size[core.dtype(x)]) % 256 == 0
end

---@param input { argument: integer?, leaf: Leaf? }
---@param arguments Tensor[]
---@return Tensor
local function tensor_for(input, arguments)
  return arguments[input.argument] or core.grad(arguments[input.leaf.argument] or input.leaf.tensor)
end

---The call's tensor for each input, or nil if the trace was made for other kinds of tensor.
---@param trace Trace
---@param arguments Tensor[]
---@return Tensor[]?
function inputs.gather(trace, arguments)
  for _, leaf in ipairs(trace.leaves) do
    local grad = leaf.reads and core.grad(arguments[leaf.argument] or leaf.tensor)
    if (grad and core.layout(grad) or false) ~= leaf.layout then return end
  end
  for _, input in ipairs(trace.pinned) do
    if inputs.identity(tensor_for(input, arguments)) ~= input.identity then return end
  end
  local tensors = {}
  for i, input in ipairs(trace.inputs) do
    tensors[i] = tensor_for(input, arguments)
    if not input.is_copied and not inputs.is_aligned(tensors[i]) then return end
  end
  return tensors
end

---The names of the inputs that the function also reaches another way, where that matters. Their
---traced tensors would hide a write or a gradient.
---@param trace Trace
---@param tensors Tensor[] from `gather`
---@return table<string, boolean>
function inputs.aliased(trace, tensors)
  local aliased, spans = {}, {}
  for i, input in ipairs(trace.inputs) do
    local storage, offset, span = core.memory_of(tensors[i])
    local size, leaf = dtype.size[core.dtype(tensors[i])], core.leaf_number(tensors[i])
    local matters, captured = input.is_written or leaf ~= nil, trace.by_storage[storage]
    if captured and (matters or trace.is_written[captured]) or trace.touched[leaf] then
      aliased[input.name] = true
    end
    spans[i] = {
      storage = storage,
      first = offset * size,
      past = (offset + span) * size,
      matters = matters,
      name = input.name,
    }
  end
  table.sort(
    spans,
    function(a, b) return a.storage < b.storage or a.storage == b.storage and a.first < b.first end
  )
  for i, a in ipairs(spans) do
    for j = i + 1, #spans do
      local b = spans[j]
      if b.storage ~= a.storage or b.first >= a.past then break end
      if a.matters or b.matters then
        aliased[a.name], aliased[b.name] = true, true
      end
    end
  end
  return aliased
end

return inputs
