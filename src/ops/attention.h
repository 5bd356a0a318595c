// The operands of the attention kernels.
#pragma once

enum { ATTENTION_Q, ATTENTION_K, ATTENTION_V, ATTENTION_KEY };  // the inputs
enum { ATTENTION_OUT = 4, ATTENTION_LSE, ATTENTION_UPSTREAM };  // backward's further inputs
enum { ATTENTION_DRAW, ATTENTION_DROPOUT, ATTENTION_CAUSAL, ATTENTION_SCALE };  // the attributes
enum { STEP_LENGTH = 3, STEP_MASK };  // the further inputs of a step over a cache
