// Regions trade time for memory. The first run records nodes that save nothing. When backward
// first needs a value, the region runs again, and each node takes the values of its twin. What
// the first run wrote to older tensors is undone for the second, whose own writes do not last.
#include <stdlib.h>

#include "autograd/journal.h"
#include "autograd/node.h"
#include "ops/absent.h"

typedef struct Guard {
  Storage *storage;
  uint64_t version;
} Guard;

struct Region {
  int references;
  Tape *tape;
  Region *outer;  // while it runs
  int closure;
  DType autocast;
  int count, twin_count;
  Node **twins;           // NULL until the second run
  Journal first, second;  // of each run
  // The older storages that it read: a second run is only valid while they stay the same.
  Guard *guards;
  int guard_count;
};

static void drop_twins(Region *region) {
  while (region->twin_count > 0) node_release(region->twins[--region->twin_count]);
  free(region->twins);
  region->twins = NULL;
}

void region_release(Region *region) {
  if (!region || --region->references > 0) return;
  drop_twins(region);
  journal_clear(&region->first);
  for (int i = 0; i < region->guard_count; i++) storage_release(region->guards[i].storage);
  free(region->guards);
  region->tape->host.forget_closure(region->tape->host.self, region->closure);
  free(region);
}

Error region_begin(Tape *tape, int closure) {
  Region *region = malloc(sizeof *region);
  if (!region) {
    tape->host.forget_closure(tape->host.self, closure);
    return OUT_OF_HOST_MEMORY;
  }
  *region = (Region){.references = 1,
                     .tape = tape,
                     .outer = tape->region,
                     .closure = closure,
                     .autocast = tape->context.autocast,
                     .first = {tape->context.heap.serial + 1}};
  tape->region = region;
  return NULL;
}

// A storage that the region wrote must stay as it was left, unless all of it can be put back.
static void allow_write(Region *region, const Tensor *place) {
  Storage *storage = place->storage;
  int64_t bytes = array_count(&place->array) * dtype_size(place->array.dtype);
  for (int i = 0; i < region->guard_count; i++) {
    if (region->guards[i].storage != storage) continue;
    region->guards[i].version = storage->version;
    if ((size_t)bytes < storage->bytes) return;
    region->guards[i] = region->guards[--region->guard_count];
    storage_release(storage);
    return;
  }
}

void region_end(Tape *tape) {
  Region *region = tape->region;
  for (int i = 0; i < region->first.count; i++) allow_write(region, region->first.writes[i].place);
  tape->region = region->outer;
  region_release(region);
}

bool region_is_repeating(const Tape *tape) {
  const Region *region = tape->region;
  while (region && !region->twins) region = region->outer;
  return region != NULL;
}

static Error guard(Region *region, Storage *storage) {
  if (region->twins || storage->serial >= region->first.first_serial) return NULL;
  for (int i = 0; i < region->guard_count; i++) {
    if (region->guards[i].storage == storage) return NULL;
  }
  Guard *guards = realloc(region->guards, (size_t)(region->guard_count + 1) * sizeof *guards);
  if (!guards) return OUT_OF_HOST_MEMORY;
  region->guards = guards;
  guards[region->guard_count++] = (Guard){storage, storage->version};
  storage->references++;
  return NULL;
}

Error region_guard(Region *region, const Call *call) {
  for (; region; region = region->outer) {
    for (int i = 0; i < call->inputs; i++) {
      // The version of an absent storage catches up when it is read, which a view does not do.
      if (call->op->flags & VIEW && is_absent(call->given[i])) continue;
      if (call->given[i]) TRY(guard(region, call->given[i]->storage));
    }
  }
  return NULL;
}

Error region_note_write(Context *context, Tensor *x) {
  for (Region *region = ((Tape *)context)->region; region; region = region->outer) {
    TRY(journal_note(region->twins ? &region->second : &region->first, context, x));
  }
  return NULL;
}

#define DIFFERENT "the function given to recompute ran different ops the second time"

Error region_adopt(Region *region, Node *node, bool *should_save) {
  *should_save = region->twins != NULL;
  if (!region->twins) {
    region->references++;
    node->region = region;
    node->place = region->count++;
    return NULL;
  }
  if (region->twin_count == region->count) return fail(DIFFERENT);
  node->origin.references++;
  region->twins[region->twin_count++] = node;
  return NULL;
}

static Error run_again(Region *region) {
  for (int i = 0; i < region->guard_count; i++) {
    if (region->guards[i].storage->version == region->guards[i].version) continue;
    return fail("a tensor read under recompute has since been changed in place");
  }
  region->twins = calloc((size_t)region->count, sizeof(Node *));
  if (!region->twins) return OUT_OF_HOST_MEMORY;
  Tape *tape = region->tape;
  bool recording = tape->recording;
  DType autocast = tape->context.autocast;
  region->outer = tape->region;
  tape->region = region;
  tape->recording = true;
  tape->context.autocast = region->autocast;
  region->second = (Journal){tape->context.heap.serial + 1, .keeps_history = true};
  Error error = journal_undo(&region->first, &tape->context);
  if (!error) error = tape->host.run_closure(tape->host.self, region->closure);
  tape->region = region->outer;
  Error undoing = journal_undo(&region->second, &tape->context);
  journal_clear(&region->second);
  if (!error) error = undoing;
  tape->recording = recording;
  tape->context.autocast = autocast;
  if (!error && region->twin_count != region->count) error = fail(DIFFERENT);
  if (error) drop_twins(region);
  return error;
}

static bool are_twins(const Node *a, const Node *b) {
  if (a->op != b->op || a->inputs != b->inputs || a->outputs != b->outputs ||
      a->saves != b->saves) {
    return false;
  }
  for (int i = 0; i < a->inputs; i++) {
    const Edge *first = &a->edges[i], *second = &b->edges[i];
    if (first->is_tensor != second->is_tensor) return false;
    if (first->is_tensor && !array_same_shape(&first->layout, &second->layout)) return false;
  }
  return true;
}

Error region_restore(Node *node) {
  Region *region = node->region;
  if (region == node->tape->region && !region->twins) {
    return fail("gradients cannot be taken inside the function given to recompute");
  }
  if (!region->twins) TRY(run_again(region));
  // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a run that succeeds leaves twins
  Node *twin = region->twins[node->place];
  if (!are_twins(node, twin)) return fail(DIFFERENT);
  for (int i = 0; i < node->inputs + node->outputs; i++) {
    node->saved[i] = twin->saved[i];
    twin->saved[i].tensor = NULL;
  }
  node->region = NULL;
  region_release(region);
  return NULL;
}
