// Looks for NaN in what ops make, for `neap.detect_nan`. Every look waits for the device.
#pragma once

#include "ops/op.h"

// Unseen by the observer. A NULL tensor has none.
Error has_nan(Context *context, Tensor *x, bool *found);

// What a call's inputs were like before it ran, since it may overwrite them.
typedef struct NanWatch {
  bool had_nan[MAX_INPUTS];
  uint64_t version[MAX_INPUTS];
} NanWatch;

Error nan_watch_begin(NanWatch *watch, const Call *call);

// Fails if a result holds a NaN, or if an input that the call wrote has gained one.
Error nan_watch_end(const NanWatch *watch, const Call *call);
