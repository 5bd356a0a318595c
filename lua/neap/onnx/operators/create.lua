-- Operators that make tensors.
local common = require "neap.onnx.operators.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local op = common.op

-- onnx/graph.lua stores a constant's value, so this one never runs.
op("Constant", 1, "", {
  value = "tensor?",
  value_float = "tensor?",
  value_floats = "tensor?",
  value_int = "tensor?",
  value_ints = "tensor?",
}, error)

op("ConstantOfShape", 9, "shape:list", { value = "tensor?" }, function(a, shape)
  for _, size in ipairs(shape) do
    if size < 0 then common.fail("a size is %.0f", size) end
  end
  return (a.value and a.value:reshape {} or neap.zeros {}):expand(shape)
end)

op(
  "Range",
  11,
  "start:read limit:number delta:number",
  { stash_type = { 1, 11 } },
  function(_, start, limit, delta)
    local count = math.max(math.ceil((limit - start:item()) / delta), 0)
    local kind = dtype.is_float(start.dtype) and "float64" or "int64"
    return (common.iota(count, start, kind) * delta + start:reshape({}):to(kind)):to(start.dtype)
  end
)

op("EyeLike", 9, "x", { dtype = "dtype?", k = 0 }, function(a, x)
  local rows, columns = unpack(x.shape)
  return (common.iota(rows, x):unsqueeze(2) + a.k)
    :eq(common.iota(columns, x))
    :to(a.dtype or x.dtype)
end)
