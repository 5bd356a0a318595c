#include "autograd/journal.h"

#include <stdlib.h>
#include <string.h>

#include "autograd/node.h"

static bool is_same_place(const Tensor *x, const Tensor *y) {
  const Array *a = &x->array, *b = &y->array;
  return x->storage == y->storage && a->data == b->data && a->dtype == b->dtype &&
         array_same_shape(a, b) &&
         memcmp(a->stride, b->stride, (size_t)a->ndim * sizeof *a->stride) == 0;
}

Error journal_note(Journal *journal, Context *context, Tensor *x) {
  if (x->storage->serial >= journal->first_serial) return NULL;
  Tensor *base = x->base ? x->base : x;
  Write write = {.version = x->storage->version, .base = journal->keeps_history ? base : NULL};
  for (int i = 0; i < journal->count; i++) {
    if (is_same_place(journal->writes[i].place, x) && journal->writes[i].base == write.base)
      return NULL;
  }
  Write *writes = realloc(journal->writes, (size_t)(journal->count + 1) * sizeof *writes);
  if (!writes) return OUT_OF_HOST_MEMORY;
  journal->writes = writes;
  Array layout;
  array_init(&layout, x->array.dtype, x->array.ndim, x->array.shape);
  TRY(copy_as(context, x, &layout, &write.before));
  Error error = tensor_alias(x->storage, &x->array, &write.place);
  if (error) tensor_release(write.before);
  TRY(error);
  if (tensor_retain(write.base)) {
    write.origin = base->origin;
    write.output = base->output;
    if (write.origin) write.origin->references++;
  }
  writes[journal->count++] = write;
  return NULL;
}

Error journal_undo(const Journal *journal, Context *context) {
  for (int i = journal->count; i-- > 0;) {
    const Write *write = &journal->writes[i];
    Storage *storage = write->place->storage;
    TRY(copy_into(context, write->place, write->before));
    // A stream knows a write by a version that it has not seen.
    storage->used_version -= storage->version - write->version;
    storage->version = write->version;
    if (!write->base || write->base->origin == write->origin) continue;
    set_origin(write->base, (Node *)write->origin, write->output);
    write->base->history++;
  }
  return NULL;
}

void journal_clear(Journal *journal) {
  while (journal->count > 0) {
    const Write *write = &journal->writes[--journal->count];
    tensor_release(write->place);
    tensor_release(write->before);
    tensor_release(write->base);
    origin_release(write->origin);
  }
  free(journal->writes);
  journal->writes = NULL;
}
