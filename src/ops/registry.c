// Gathers the families of op records, and parses their signatures.
#include <pthread.h>
#include <string.h>

#include "ops/op.h"

// clang-format off
#define FAMILIES(X) \
  X(attention) \
  X(collective) \
  X(complex) \
  X(create) \
  X(elementwise) \
  X(embedding) \
  X(float8) \
  X(fft) \
  X(grouped) \
  X(launch) \
  X(linalg) \
  X(matmul) \
  X(norm) \
  X(optim) \
  X(quantized) \
  X(random) \
  X(reduce) \
  X(softmax) \
  X(sparse) \
  X(special) \
  X(view) \
  X(scan) \
  X(select) \
  X(sort) \
  X(tokens) \
  X(window)
// clang-format on

#define DECLARE(family) extern Op family##_ops[];
FAMILIES(DECLARE)
#define MENTION(family) family##_ops,
static Op *const families[] = {FAMILIES(MENTION) NULL};

static Op *ops[MAX_OPS];
static int count;
KnownOps known_ops;

static void parse(const char *text, struct Signature *signature) {
  while (*text) {
    size_t length = strcspn(text, " ?.");
    if (text[length] == '?') signature->marked |= 1U << signature->count;
    signature->has_list = text[length] == '.';
    memcpy(signature->names[signature->count++], text, length);
    text += length + strspn(text + length, " ?.");
  }
}

static Op *lookup(const char *name) {
  for (int id = 0; id < count; id++) {
    if (strcmp(ops[id]->name, name) == 0) return ops[id];
  }
  return NULL;
}

static void gather(void) {
  for (Op *const *family = families; *family; family++) {
    for (Op *op = *family; op->name && count < MAX_OPS; op++) {
      parse(op->inputs, &op->input);
      parse(op->attrs, &op->attr);
      parse(op->outputs, &op->output);
      op->dtype_attr = op->attr.count - 1;
      while (op->dtype_attr >= 0 && strcmp(op->attr.names[op->dtype_attr], "dtype") != 0)
        op->dtype_attr--;
      op->id = count;
      ops[count++] = op;
    }
  }
  known_ops = (KnownOps){
      .add = lookup("add"),
      .copy = lookup("copy"),
      .clone = lookup("clone"),
      .cast = lookup("cast"),
      .sum = lookup("sum"),
      .view = lookup("view"),
      .expand = lookup("expand"),
      .full = lookup("full"),
      .rebase = lookup("rebase"),
      .overwrite = lookup("overwrite"),
      .custom = lookup("custom"),
      .transfer = lookup("transfer"),
      .link = lookup("link"),
  };
}

int op_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, gather);
  return count;
}

Op *op_at(int id) { return id < op_count() ? ops[id] : NULL; }

Op *op_find(const char *name) { return op_count() ? lookup(name) : NULL; }
