local Array = require "spec.support.array"
local input = require "spec.support.input"
local neap = require "neap"

local x = input.values

local LAYOUTS = { "contiguous", "transposed", "unaligned" }
local FLIPPED = { layout = "transposed" }

local function transposed(a)
  local shape, n = { unpack(a.shape) }, #a.shape
  shape[n - 1], shape[n] = shape[n], shape[n - 1]
  return Array.build(shape, function(index)
    index[n - 1], index[n] = index[n], index[n - 1]
    return a:at(index)
  end)
end

local function matmul(a, b)
  local left = #a.shape == 1 and Array.new({ 1, #a }, a) or a
  local right = #b.shape == 1 and Array.new({ #b, 1 }, b) or b
  local shape = Array.broadcast_shape {
    { unpack(left.shape, 1, #left.shape - 2) },
    { unpack(right.shape, 1, #right.shape - 2) },
  }
  local n = #shape + 2
  shape[n - 1], shape[n] = left:size(-2), right:size(-1)
  local product = Array.build(shape, function(index)
    local row, column = { unpack(index) }, { unpack(index) }
    return Array.total(left:size(-1), function(k)
      row[n], column[n - 1] = k, k
      return left:at(row) * right:at(column)
    end)
  end)
  if #b.shape == 1 then table.remove(shape, n) end
  if #a.shape == 1 then table.remove(shape, n - 1) end
  return Array.new(shape, product)
end

local function biased(product, bias)
  return Array.map(function(value, extra) return value + (extra or 0) end, product, bias)
end

local function linear(a, weight, bias) return biased(matmul(a, transposed(weight)), bias) end

return {
  matmul = {
    reference = matmul,
    samples = {
      { x { 2, 3 }, x { 3, 4 }, dtypes = "number" },
      { x { 3 }, x { 3 } },
      { x { 3 }, x { 3, 2 } },
      { x { 2, 3 }, x { 3 } },
      { x { 3 }, x { 2, 3, 2 } },
      { x { 2, 2, 3 }, x { 3, 2 } },
      { x { 2, 3 }, x { 2, 3, 2 } },
      { x { 2, 2, 3 }, x { 2, 3, 2 }, dtypes = "float int32" },
      { x { 2, 1, 2, 3 }, x { 3, 3, 1 } },
      { x { 2, 0 }, x { 0, 3 } },
      { x { 0, 3 }, x { 3, 2 } },
    },
    large = {
      { x { 256, 256 }, x { 256, 256 }, layouts = LAYOUTS },
      { x { 129, 67 }, x { 67, 201 }, layouts = LAYOUTS, dtypes = "float int64 int32" },
      { x({ 129, 67 }, FLIPPED), x { 67, 201 } },
      { x { 129, 67 }, x({ 67, 201 }, FLIPPED) },
      { x { 64, 128 }, x { 128, 72 }, layouts = { "shifted", "padded", "strided" } },
      { x { 3, 4099 }, x { 4099, 5 } },
      { x { 1, 768 }, x { 768, 100 } },
      { x { 100, 768 }, x { 768 } },
      { x { 301, 1 }, x { 1, 77 } },
      { x { 7, 33, 65 }, x { 7, 65, 17 }, layouts = LAYOUTS },
      { x { 7, 33, 65 }, x { 65, 17 }, layouts = LAYOUTS },
      { x { 33, 65 }, x { 7, 65, 17 } },
      { x { 3, 1, 33, 64 }, x { 4, 64, 24 } },
      { x { 2, 3, 40, 64 }, x { 2, 3, 64, 40 }, layouts = { "heads" } },
      { x { 70001, 1, 2 }, x { 70001, 2, 1 }, layouts = { "contiguous" }, dtypes = "float32" },
    },
  },
  matmul_bias = {
    reference = function(a, b, bias) return biased(matmul(a, b), bias) end,
    samples = {
      { x { 2, 3 }, x { 3, 4 }, x { 4 }, dtypes = "number" },
      { x { 2, 2, 3 }, x { 2, 3, 2 }, x { 2 } },
      { x { 2, 0 }, x { 0, 3 }, x { 3 } },
    },
    large = {
      { x { 128, 64 }, x { 64, 256 }, x { 256 }, layouts = { "contiguous", "shifted" } },
      { x { 129, 67 }, x { 67, 201 }, x { 201 }, layouts = LAYOUTS },
      { x { 5, 33, 64 }, x { 5, 64, 24 }, x { 24 } },
    },
  },
  matmul_bt = {
    reference = function(a, b, options)
      local scale = options and options.scale or 1
      return Array.map(function(value) return scale * value end, matmul(a, transposed(b)))
    end,
    samples = {
      { x { 2, 3 }, x { 4, 3 }, dtypes = "number" },
      { x { 2, 2, 3 }, x { 2, 4, 3 }, { scale = 0.3 } },
    },
    large = { { x { 6, 65, 64 }, x { 6, 100, 64 }, { scale = 0.125 }, layouts = LAYOUTS } },
  },
  linear = {
    reference = linear,
    samples = {
      { x { 2, 3 }, x { 4, 3 } },
      { x { 2, 2, 3 }, x { 2, 3 }, x { 2 } },
      { x { 3 }, x { 2, 3 }, x { 2 } },
    },
    large = {
      { x { 4, 64, 128 }, x { 384, 128 }, x { 384 } },
      { x { 3, 43, 100 }, x { 65, 100 }, x { 65 }, layouts = LAYOUTS },
      { x { 8, 16 }, x { 50257, 16 }, layouts = { "contiguous" }, dtypes = "float32 bfloat16" },
    },
  },
  ["linear under autocast"] = {
    dtypes = "bfloat16 float16",
    call = function(a, ...)
      return neap.autocast(a.dtype == "float64" and "float32" or a.dtype, neap.linear, a, ...)
    end,
    reference = linear,
    slack = 2,
    samples = { { x { 2, 3 }, x({ 4, 3 }, { dtype = "float32" }) } },
    large = {
      {
        x { 4, 64, 128 },
        x({ 384, 128 }, { dtype = "float32" }),
        x({ 384 }, { dtype = "float32" }),
      },
      { x { 129, 67 }, x({ 201, 67 }, { dtype = "float32" }) },
    },
  },
  outer = {
    dtypes = "number",
    reference = function(a, b) return matmul(Array.new({ #a, 1 }, a), Array.new({ 1, #b }, b)) end,
    samples = { { x { 3 }, x { 4 } } },
  },
}
