// What the files of autograd share.
#pragma once

#include "autograd/tape.h"

// A node for `op` that reads `given`, saves nothing, and has one reference.
Error node_new(Tape *tape, Op *op, int inputs, Tensor *const *given, int outputs, int attrs,
               const double *attr, Node **out);
void node_release(Node *node);
void node_drop_saved(Node *node);
void node_drop_hooks(Node *node);

// Makes `x` an output of `node`, or a constant if that is NULL.
void set_origin(Tensor *x, Node *node, int output);

static inline bool is_sealed(const Node *node) { return node->op && node->inputs == 0; }

#define BATCHED_GRADIENT \
  "under vmap, `grad` cannot hold a gradient for each example; use neap.gradients"

// Comes before any use of a leaf's gradient, and applies a deferred factor. Without `reads`, the
// gradient is dropped.
Error leaf_open(Tape *tape, Node *leaf, const Array *layout, Device device, bool reads);

Error region_guard(Region *region, const Call *call);
Error region_note_write(Context *context, Tensor *x);
Error region_adopt(Region *region, Node *node, bool *should_save);
Error region_restore(Node *node);
void region_release(Region *region);
