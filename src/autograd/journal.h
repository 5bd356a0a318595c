// A record of writes in place, from which they can be undone.
#pragma once

#include "ops/op.h"

typedef struct Write {
  Tensor *place, *before;  // the elements, and a copy of what they held
  uint64_t version;        // that their storage had
  Tensor *base;            // if its history is kept too
  Origin *origin;
  int output;
} Write;

typedef struct Journal {
  uint64_t first_serial;  // writes to storages from this one on are left out
  bool keeps_history;     // which holds tensors, so no node may own such a journal for long
  Write *writes;
  int count;
} Journal;

// Comes before a write to `x`.
Error journal_note(Journal *journal, Context *context, Tensor *x);

// Puts back the values, versions and histories from before the first write.
Error journal_undo(const Journal *journal, Context *context);

void journal_clear(Journal *journal);
