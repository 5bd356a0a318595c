// What a kernel can find wrong in its data. Every backend reports these in the same words.
#pragma once

typedef enum Fault {
  NO_FAULT,
  BAD_INDEX,
  ZERO_DIVISOR,
  BAD_WEIGHTS,
  BAD_COUNT,
  BAD_TOTAL,
  // These four are of a matrix in a batch.
  SINGULAR,
  INDEFINITE,
  NOT_FINITE,
  NOT_CONVERGED
} Fault;
