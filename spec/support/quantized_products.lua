-- Run as a script, under any NEAP_ISA and NEAP_THREADS. Holds each type's GEMV and GEMM to products
-- of its expanded weight, and prints a checksum of all their bits.
local neap = require "neap"
local quantized = require "neap.ops.quantized"
local random_part = require "spec.support.random_part"

local TYPES = "q8_0 q4_0 q4_1 q5_0 q5_1 q4_k q5_k q6_k f32 f16 bf16"

-- Values that int8 and bfloat16 both hold, with another scale for each 32.
local function exact_inputs(rows, width)
  local shape = { rows, math.ceil(width / 32), 32 }
  local wholes = neap.randint(-127, 127, shape):to "float32"
  wholes:select(3, 1):fill_(-127)
  local scales = neap.randint(-9, -5, { rows, shape[2], 1 }):to("float64"):exp2():to "float32"
  return (wholes * scales):flatten(2):narrow(2, 1, width)
end

local checksum = 0

local function compare(weight, rows, dtype)
  local x, bias = exact_inputs(rows, weight:size(2)), neap.randn(#weight):to(dtype)
  local got = neap.linear(x:to(dtype), weight, bias)
  local expanded = (neap.is_tensor(weight) and weight or weight:dequantize()):to "float64"
  local wanted = neap.linear(x:to "float64", expanded, bias:to "float64")
  local allowed = neap.linear(x:abs():to "float64", expanded:abs(), bias:abs():to "float64") * 2e-6
    + wanted:abs() * (dtype == "float32" and 0 or 2 ^ -8)
  assert(
    got.dtype == dtype and (got - wanted):abs():le(allowed):all():item(),
    ("%s by %d rows"):format(weight, rows)
  )
  local bits = neap.from_bytes(got:to_bytes(), { dtype = "int16" }):to "int64"
  checksum = (checksum * 31 + (bits * neap.arange(1, #bits) % 65521):sum():item()) % 2 ^ 40
end

neap.seed(1)
local parts = {}
for name in TYPES:gmatch "%S+" do
  local values = quantized.types[name].values
  local weight = quantized.new { random_part(name, 203, values == 1 and 141 or 3 * values) }
  for _, rows in ipairs { 1, 7, 13 } do
    compare(weight, rows, "float32")
  end
  parts[#parts + 1] = random_part(name, 36, 256)
  parts[#parts].interleaved = #parts % 2 == 0 and 12 or nil
end
for _, rows in ipairs { 1, 4, 9 } do
  compare(quantized.new(parts), rows, "float32")
  compare(quantized.new(parts), rows, "bfloat16")
  compare(neap.randn(50, 800):to("bfloat16"):narrow(2, 2, 777), rows, "bfloat16")
  compare(neap.randn(50, 640):to "float16", rows, "float16")
end
-- Past one panel's depth, and one band's height.
for _, name in ipairs { "q5_0", "q6_k", "bf16", "f16" } do
  compare(quantized.new { random_part(name, 5, name == "q5_0" and 4128 or 4352) }, 10, "float32")
  compare(quantized.new { random_part(name, 5, 256) }, 263, "float32")
end
print(("%.0f"):format(checksum))
