-- Bad input gets a message that names the op and the values, at the caller's line.
local expect = require "spec.support.expect"
local neap = require "neap"

local x, vector, ids = neap.ones(2, 3), neap.ones(4), neap.arange(1, 2)
local cube = neap.ones(3, 2, 4)

-- As { call, pieces of its message... }. Each call is a statement on one line.
local CASES = {
  ["making tensors"] = {
    { function() neap.tensor { { 1, 2 }, { 3 } } end, "tensor:", "ragged" },
    { function() neap.tensor { 1, "2" } end, "tensor:", "string" },
    { function() neap.tensor { x, x } end, "tensor:", "stack" },
    { function() neap.tensor(300, { dtype = "uint8" }) end, "tensor:", "300", "uint8" },
    { function() neap.zeros(2, -1) end, "zeros:", "-1" },
    { function() neap.zeros(2.5) end, "zeros:", "whole" },
    { function() neap.zeros(2 ^ 40, 2 ^ 40) end, "zeros:" },
    { function() neap.zeros(1, 1, 1, 1, 1, 1, 1, 1, 1) end, "zeros:", "8" },
    { function() neap.zeros(2, { dtype = "double" }) end, "zeros:", "double" },
    { function() neap.zeros(2, { device = "tpu" }) end, "zeros:", "tpu" },
    { function() neap.zeros(2, { device = "cuda:99" }) end, "zeros:" },
    { function() neap.zeros(2, { type = "int8" }) end, "zeros:", "'type'", "dtype" },
    { function() neap.rand(2, { dtype = "int32" }) end, "rand:", "int32" },
    { function() neap.randint(5, 1, { 2 }) end, "randint:", "5", "1" },
    { function() neap.arange(1, 5, { step = 0 }) end, "arange:", "by 0" },
    { function() neap.seed(0.5) end, "seed:", "0.5" },
  },
  ["reading and indexing"] = {
    { function() x:item() end, "item:", "[2, 3]" },
    { function() x:item(1) end, "item:", "1 positions" },
    { function() x:size(3) end, "size:", "3", "1..2" },
    { function() x[0]:exp() end, "index:", "add 1" },
    { function() x[3]:exp() end, "index:", "3", "1..2" },
    { function() x[1.5]:exp() end, "index:", "1.5" },
    { function() x[{ 1, 1, 1 }]:exp() end, "index:", "3 entries" },
    { function() x[{ {}, { 1, 4 } }]:exp() end, "index:", "4", "1..3" },
    { function() vector[{ { 4, 1 } }]:exp() end, "index:", "backward" },
    { function() x[1] = vector end, "index:", "[4]", "[3]" },
    { function() x.shape = { 6 } end, "'shape'" },
    { function() print(#x:sum()) end, "0 dimensions" },
    { function() x:to "half" end, "to:", "half" },
    { function() ids:fill_(0 / 0) end, "fill_:", "int64" },
  },
  shapes = {
    { function() x:view(4) end, "view:", "[2, 3]", "[4]" },
    { function() x:t():view(6) end, "view:", "reshape" },
    { function() x:reshape(-1, -1) end, "reshape:", "-1" },
    { function() x:expand(2, 4) end, "expand:", "[2, 3]" },
    { function() x:permute(1, 1) end, "permute:" },
    { function() x:transpose(0, 1) end, "transpose:", "add 1" },
    { function() x:narrow(2, 3, 2) end, "narrow:", "3" },
    { function() cube:t() end, "t:", "[3, 2, 4]" },
    { function() x:split { 1, 2 } end, "split:", "2" },
    { function() neap.cat {} end, "cat:" },
    { function() neap.cat { x, x:t() } end, "cat:", "[2, 3]", "[3, 2]" },
    { function() neap.stack { x, vector } end, "stack:", "[2, 3]", "[4]" },
  },
  arithmetic = {
    { function() print(x + vector) end, "add:", "[2, 3]", "[4]" },
    { function() print(x * "2") end, "mul:", "string" },
    { function() print(x < x) end, "lt" },
    { function() print(ids % 0) end, "division by zero" },
    { function() print(ids ^ -1) end, "pow:", "-1" },
    { function() print(-x:gt(0)) end, "neg:", "bool" },
    { function() x.exp() end, "exp:", "tensor" },
    { function() x:exp(1) end, "exp:", "one too many" },
    { function() x:to("float8_e4m3"):exp() end, "exp:", "float8_e4m3" },
    { function() x:clamp() end, "clamp:", "bound" },
    { function() x:gelu { approximate = "fast" } end, "gelu:", "'fast'" },
    { function() neap.where(x, 1, 2) end, "where:", "float32", "bool" },
    { function() ids:add_(0.5) end, "add", "float32", "int64" },
    { function() x[1]:add_(x) end, "add", "[2, 3]", "[3]" },
    { function() vector:expand(2, 4):add_(1) end, "add", "broadcast" },
  },
  reductions = {
    { function() x:sum(3) end, "sum:", "3", "1..2" },
    { function() x:sum(0) end, "sum:", "add 1" },
    { function() x:sum { 1, -2 } end, "sum:", "twice" },
    { function() x:sum(1, true) end, "sum:", "one too many" },
    { function() x:sum { keepdims = true } end, "sum:", "'keepdims'" },
    { function() ids:mean() end, "mean:", "int64" },
    { function() neap.ones(0):max() end, "max:", "empty" },
  },
  ["network ops"] = {
    { function() x:matmul(x) end, "matmul:", "[2, 3]", "3 and 2" },
    { function() x:matmul(x:t():to "float64") end, "matmul:", "float32", "float64" },
    { function() cube:matmul(neap.ones(2, 4, 1)) end, "matmul:", "batch" },
    { function() x:linear(x, vector) end, "linear:", "[4]", "[2]" },
    { function() x:outer(vector) end, "outer:", "[2, 3]" },
    { function() ids:softmax() end, "softmax:", "int64" },
    { function() x:rms_norm(vector) end, "rms_norm:", "[4]", "[3]" },
    { function() x:layer_norm { eps = -1 } end, "layer_norm:", "-1" },
    { function() x:dropout(2) end, "dropout:", "2" },
    { function() neap.embedding(vector, x) end, "embedding:", "float32" },
    { function() x:cross_entropy { 1, 2, 3 } end, "cross_entropy:", "[2]", "[3]" },
    {
      function() x:cross_entropy(ids, { weight = { 1, 2 } }) end,
      "cross_entropy:",
      "[2]",
      "class",
    },
    { function() x:cross_entropy(ids:to "float32") end, "cross_entropy:", "integers", "[2, 3]" },
    { function() x:cross_entropy(x, { ignore = 1 }) end, "cross_entropy:", "probabilities" },
    { function() x:cross_entropy { 1, 4 } end, "cross_entropy:", "4", "1..3" },
    { function() x:cross_entropy(ids, { reduction = "max" }) end, "cross_entropy:", "'max'" },
    { function() x:rope() end, "rope:", "even" },
    { function() cube:attention(cube[{ { 1, 2 } }], cube) end, "attention:", "[2, 2, 4]" },
    { function() x:attention(x, x:to "float16") end, "attention:", "float16" },
    { function() x:attention(x, x, { mask = vector }) end, "attention:", "[4]" },
    { function() x:attention(x, x, { length = 3 }) end, "attention:", "3" },
    { function() x:attention(x, x, { length = neap.arange(3, 3) }) end, "attention:", "outside" },
    { function() x:attention(x, x, { length = neap.arange(-1, -1) }) end, "attention:", "outside" },
  },
}

for subject, cases in pairs(CASES) do
  describe("bad input to " .. subject, function()
    for _, case in ipairs(cases) do
      local line = debug.getinfo(case[1], "S").linedefined
      it(("raises %s, on line %d"):format(table.concat(case, " ", 2), line), function()
        expect.error(case[1], ("errors_spec.lua:%d: "):format(line), unpack(case, 2))
        assert.equal(6 + 4 + 3, (x:sum() + vector:sum() + ids:sum()):item())
      end)
    end
  end)
end
