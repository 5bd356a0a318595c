// The types of quantised weights; see ops/quantized.h. NVRTC reads this too.
#pragma once

// clang-format off
//  name  values and bytes of a block; values of a group; the integers' range; whether there are
//        minimums; the range of the integers that multiply a block's scale into its groups'
#define BLOCK_TYPES(X) \
  X(q8_0,  32,  34, 32, -127, 127, false,    1,   1) \
  X(q4_0,  32,  18, 32,   -8,   7, false,    1,   1) \
  X(q4_1,  32,  20, 32,    0,  15, true,     1,   1) \
  X(q5_0,  32,  22, 32,  -16,  15, false,    1,   1) \
  X(q5_1,  32,  24, 32,    0,  31, true,     1,   1) \
  X(q4_k, 256, 144, 32,    0,  15, true,     0,  63) \
  X(q5_k, 256, 176, 32,    0,  31, true,     0,  63) \
  X(q6_k, 256, 210, 16,  -32,  31, false, -128, 127)

// Floats as they are, so that a matrix may be stacked from any tensors of a file.
#define FLOAT_TYPES(X) X(f32, FLOAT32, 4) X(f16, FLOAT16, 2) X(bf16, BFLOAT16, 2)
// clang-format on

#define TYPE_NUMBER(name, ...) TYPE_##name,
typedef enum WeightTypeId {
  BLOCK_TYPES(TYPE_NUMBER) FLOAT_TYPES(TYPE_NUMBER) WEIGHT_TYPES
} WeightTypeId;
