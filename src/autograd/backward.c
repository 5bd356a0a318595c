// A backward pass: finds the nodes behind a tensor, and gives each its turn, newest first.
#include <stdlib.h>

#include "autograd/node.h"
#include "core/device.h"
#include "ops/nan.h"

typedef struct Stop {
  Node *node;
  bool is_target;  // its upstream gradients are results
  bool leads;      // to a target through its inputs
  bool is_held;    // a leaf whose hook must see its whole gradient before any is added to it
  int readers;     // of a leaf that is observed or held: the edges to it that have yet to be passed
  Tensor **upstream;
} Stop;

typedef struct Pass {
  Tape *tape;
  const Backward *goal;
  Stop *stops;  // oldest first
  size_t count, capacity, slot_count;
  Tensor **slots;
  bool holds_leaves;
} Pass;

static Error visit(Pass *pass, Node *node) {
  if (!node || node->visit == pass->tape->visits) return NULL;
  if (pass->count == pass->capacity) {
    Stop *stops = realloc(pass->stops, (2 * pass->capacity + 64) * sizeof *stops);
    if (!stops) return OUT_OF_HOST_MEMORY;
    pass->stops = stops;
    pass->capacity = 2 * pass->capacity + 64;
  }
  node->visit = pass->tape->visits;
  node->origin.references++;  // a rule is host code, and could drop the graph
  pass->stops[pass->count++] = (Stop){.node = node};
  return NULL;
}

static int by_age(const void *a, const void *b) {
  uint64_t first = ((const Stop *)a)->node->sequence, second = ((const Stop *)b)->node->sequence;
  return (first > second) - (first < second);
}

static Stop *find_stop(const Pass *pass, Node *node) {
  return node ? bsearch(&(Stop){.node = node}, pass->stops, pass->count, sizeof(Stop), by_age)
              : NULL;
}

static bool is_wanted(const Stop *stop) { return stop && (stop->is_target || stop->leads); }

// Lists the root and the nodes behind it, but none older than `first`.
static Error find_nodes(Pass *pass, Node *root, uint64_t first) {
  pass->tape->visits++;
  TRY(visit(pass, root));
  for (size_t s = 0; s < pass->count; s++) {
    const Node *node = pass->stops[s].node;
    for (int i = 0; i < node->inputs; i++) {
      Node *source = node->edges[i].node;
      if (source && source->sequence >= first) TRY(visit(pass, source));
    }
  }
  return NULL;
}

// Nothing older than a link depends on it. An older seal might hide the way to any other target.
static uint64_t first_needed(const Backward *goal) {
  uint64_t first = goal->targets ? UINT64_MAX : 0;
  for (int t = 0; t < goal->target_count; t++) {
    const Node *target = node_of(goal->targets[t]);
    if (target->op != known_ops.link) return 0;
    if (target->sequence < first) first = target->sequence;
  }
  return first;
}

static Error plan(Pass *pass) {
  const Backward *goal = pass->goal;
  size_t slots = 0;
  TRY(find_nodes(pass, node_of(goal->root), first_needed(goal)));
  for (size_t s = 0; s < pass->count; s++) slots += (size_t)pass->stops[s].node->outputs;
  if (slots == 0) return fail("the tensor does not depend on any that requires a gradient");
  qsort(pass->stops, pass->count, sizeof(Stop), by_age);
  pass->slots = calloc(slots, sizeof(Tensor *));
  if (!pass->slots) return OUT_OF_HOST_MEMORY;
  for (int t = 0; t < goal->target_count; t++) {
    Stop *stop = find_stop(pass, node_of(goal->targets[t]));
    if (stop) stop->is_target = true;
  }
  for (Stop *stop = pass->stops; stop < pass->stops + pass->count; stop++) {
    stop->upstream = pass->slots + pass->slot_count;
    pass->slot_count += (size_t)stop->node->outputs;
    if (!goal->targets && !stop->node->op) {
      stop->is_target = true;
      stop->is_held = stop->node->hooks && stop->node->hooks[0];
      pass->holds_leaves = pass->holds_leaves || stop->is_held;
    }
    if (is_sealed(stop->node) && !(stop->is_target && goal->target_count == 1)) {
      return fail(
          "gradients cannot pass into or out of a function given to compile; call backward "
          "inside it, or detach the tensor that crosses");
    }
    for (int i = 0; i < stop->node->inputs && !stop->leads; i++) {
      stop->leads = is_wanted(find_stop(pass, stop->node->edges[i].node));
    }
  }
  return NULL;
}

// Replaces `*x` by `op` of it.
static Error transform(Tape *tape, Op *op, Tensor **x, int attrs, const double *attr) {
  Tensor *result = NULL;
  TRY(apply_one(&tape->context, op, *x, attrs, attr, &result));
  tensor_replace(x, result);
  return NULL;
}

// The one place where broadcasting and promotion are undone.
static Error conform(Tape *tape, const Array *want, Tensor **grad) {
  double attr[2 + MAX_DIMS] = {true, want->dtype};
  if (dtype_is_complex((*grad)->array.dtype) && !dtype_is_complex(want->dtype)) {
    TRY(transform(tape, op_find("view_as_real"), grad, 0, NULL));
    TRY(transform(tape, op_find("select"), grad, 2, (double[]){-1, 1}));
  }
  Array have = (*grad)->array;
  if (!array_same_shape(&have, want)) {
    int attrs = 2;
    bool fits = have.ndim >= want->ndim;
    for (int back = 1; fits && back <= have.ndim; back++) {
      if (size_back(&have, back) == size_back(want, back)) continue;
      fits = size_back(want, back) == 1;
      attr[attrs++] = -back;
    }
    if (!fits)
      return fail("a gradient of shape %s is for an input of shape %s", SHAPE(&have), SHAPE(want));
    if (attrs > 2) TRY(transform(tape, known_ops.sum, grad, attrs, attr));
    for (int d = 0; d < want->ndim; d++) attr[2 + d] = (double)want->shape[d];
    if (have.ndim != want->ndim) TRY(transform(tape, known_ops.view, grad, want->ndim, attr + 2));
  }
  if ((*grad)->array.dtype == want->dtype) return NULL;
  return transform(tape, known_ops.cast, grad, 1, attr + 1);
}

// Whether nothing else can see the tensor's memory, all of which it fills.
static bool is_sole_owner(const Tensor *x) {
  return x->references == 1 && x->storage->references == 1 && !x->origin && !x->examples &&
         array_is_dense(&x->array) &&
         (size_t)(array_count(&x->array) * dtype_size(x->array.dtype)) == x->storage->bytes;
}

// The sum has the layout of `*total` whether or not it is made in place.
static Error add_to(Tape *tape, Tensor **total, Tensor *grad, bool in_place) {
  Call call;
  call_init(&call, &tape->context, known_ops.add);
  call.given[call.inputs++] = *total;
  call.given[call.inputs++] = grad;
  if (in_place) call.into = *total;
  TRY(apply(&call));
  tensor_replace(total, call.out[0]);
  return NULL;
}

// Takes `*grad` if it can. A leaf's gradient is contiguous and shares memory with nothing else.
static Error add_to_leaf(Tape *tape, Node *leaf, Tensor **grad) {
  if ((*grad)->examples) return BATCHED_GRADIENT;
  if (leaf->grad) return add_to(tape, &leaf->grad, *grad, true);
  if (!is_sole_owner(*grad) || !array_is_contiguous(&(*grad)->array)) {
    TRY(transform(tape, known_ops.clone, grad, 0, NULL));
  }
  leaf->grad = tensor_retain(*grad);
  return NULL;
}

static Error deliver(Pass *pass, const Edge *edge, Tensor **grad) {
  Tape *tape = pass->tape;
  if (tensor_device(*grad) != edge->device) {
    return fail("a gradient on %s is for an input on %s", device_name(tensor_device(*grad)),
                device_name(edge->device));
  }
  TRY(conform(tape, &edge->layout, grad));
  bool is_held = pass->holds_leaves && find_stop(pass, edge->node)->is_held;
  if (!pass->goal->targets && !edge->node->op && !is_held) {
    TRY(leaf_open(tape, edge->node, &edge->layout, edge->device, true));
    return add_to_leaf(tape, edge->node, grad);
  }
  Tensor **total = &find_stop(pass, edge->node)->upstream[edge->output];
  bool may_overwrite = !tape->recording && !(*grad)->examples;
  if (*total) return add_to(tape, total, *grad, may_overwrite && is_sole_owner(*total));
  *total = tensor_retain(*grad);
  return NULL;
}

// A hook gets memory that no other gradient shares, so it may write there.
static Error run_hooks(Tape *tape, Stop *stop) {
  for (int k = 0; stop->node->hooks && k < stop->node->outputs; k++) {
    Tensor **grad = &stop->upstream[k];
    if (!*grad || !stop->node->hooks[k]) continue;
    if (stop->node->hooks[k] == SPENT_HOOK) {
      return fail(
          "a tensor's hooks were freed by an earlier pass; give that one { retain_graph = true }");
    }
    if (!is_sole_owner(*grad)) TRY(transform(tape, known_ops.clone, grad, 0, NULL));
    TRY(tape->host.run_hook(tape->host.self, stop->node->hooks[k], grad));
  }
  return NULL;
}

// Adds to a held leaf what its hook makes of its gradient.
static Error release(Pass *pass, Stop *leaf) {
  if (!leaf->is_held || !leaf->upstream[0]) return NULL;
  TRY(run_hooks(pass->tape, leaf));
  Tensor **grad = leaf->upstream;
  TRY(leaf_open(pass->tape, leaf->node, &(*grad)->array, tensor_device(*grad), true));
  TRY(add_to_leaf(pass->tape, leaf->node, grad));
  tensor_replace(grad, NULL);
  return NULL;
}

// A rule may make a NaN and then mask it, so only its results are searched.
static Error run_rule(Tape *tape, Turn *turn) {
  if (!tape->context.detects_nan) return tape->host.run_rule(tape->host.self, turn);
  tape->context.detects_nan = false;
  Error error = tape->host.run_rule(tape->host.self, turn);
  tape->context.detects_nan = true;
  TRY(error);
  for (int i = 0; i < turn->inputs; i++) {
    bool found = false;
    TRY(has_nan(&tape->context, turn->grads[i], &found));
    if (found) return fail("a NaN first appears in the gradient of %s", turn->op->name);
  }
  return NULL;
}

static Error take_turn(Pass *pass, Stop *stop) {
  Node *node = stop->node;
  if (pass->tape->rules[node->op->id].kind == RULE_MISSING) {
    return fail("%s has no gradient rule", node->op->name);
  }
  Turn turn;
  turn.node = node;
  turn.op = node->op;
  turn.inputs = node->inputs;
  turn.outputs = node->outputs;
  turn.attrs = node->attrs;
  turn.edges = node->edges;
  turn.attr = node->attr;
  turn.upstream = stop->upstream;
  for (int i = 0; i < node->inputs; i++) {
    turn.wanted[i] = is_wanted(find_stop(pass, node->edges[i].node));
    turn.grads[i] = NULL;
  }
  uint64_t outer = pass->tape->in_turn;
  pass->tape->in_turn = node->sequence;
  Error error = run_rule(pass->tape, &turn);
  if (!error && !pass->goal->retain_graph) {
    node_drop_saved(node);
    node_drop_hooks(node);
  }
  for (int k = 0; !stop->is_target && k < node->outputs; k++)
    tensor_replace(&stop->upstream[k], NULL);
  for (int i = 0; i < node->inputs; i++) {
    if (!error && turn.wanted[i] && turn.grads[i])
      error = deliver(pass, &node->edges[i], &turn.grads[i]);
    tensor_release(turn.grads[i]);
  }
  pass->tape->in_turn = outer;
  return error;
}

static Error ones_like(Tape *tape, const Tensor *x, Tensor **out) {
  Call call;
  call_init(&call, &tape->context, known_ops.full);
  call.given[call.inputs++] = NULL;
  call.number[0] = 1;
  call.attr[call.attrs++] = x->array.dtype;
  call.attr[call.attrs++] = tensor_device(x);
  for (int d = 0; d < x->array.ndim; d++) call.attr[call.attrs++] = 1;
  TRY(apply(&call));
  *out = call.out[0];
  return NULL;
}

static Error seed(Pass *pass) {
  const Tensor *root = pass->goal->root;
  Tensor *grad = pass->goal->upstream;
  if (grad ? !array_same_shape(&grad->array, &root->array) : array_count(&root->array) != 1) {
    return fail("a tensor of shape %s needs an upstream gradient of that shape, and got %s",
                SHAPE(&root->array), grad ? SHAPE(&grad->array) : "none");
  }
  if (!grad && dtype_is_complex(root->array.dtype))
    return fail("a complex tensor needs an upstream gradient; a loss must be real");
  if (!tensor_retain(grad)) TRY(ones_like(pass->tape, root, &grad));
  Edge edge = {node_of(root), root->output, true, tensor_device(root), 0, root->array};
  Error error = deliver(pass, &edge, &grad);
  tensor_release(grad);
  return error;
}

// Counts a node's edges to leaves, up before the pass and down after its turn.
static Error count_readers(Pass *pass, const Node *node, int change) {
  for (int i = 0; i < node->inputs; i++) {
    Node *source = node->edges[i].node;
    if (!source || source->op) continue;
    Stop *leaf = find_stop(pass, source);
    leaf->readers += change;
    if (leaf->readers != 0) continue;
    TRY(release(pass, leaf));
    if (pass->goal->observe) TRY(pass->goal->observe(pass->goal->observer, source->sequence, true));
  }
  return NULL;
}

static Error announce_leaves(Pass *pass) {
  for (const Stop *stop = pass->stops; stop < pass->stops + pass->count; stop++) {
    if (!stop->node->op && pass->goal->observe)
      TRY(pass->goal->observe(pass->goal->observer, stop->node->sequence, false));
    TRY(count_readers(pass, stop->node, 1));
  }
  return NULL;
}

static Error run(Pass *pass) {
  const Backward *goal = pass->goal;
  TRY(tape_refresh(pass->tape, goal->root));
  for (int t = 0; t < goal->target_count; t++) {
    TRY(tape_refresh(pass->tape, goal->targets[t]));
    if (!goal->targets[t]->origin) return fail("input %d does not require a gradient", t + 1);
  }
  TRY(plan(pass));
  TRY(seed(pass));
  bool follows_leaves = goal->observe || pass->holds_leaves;
  if (follows_leaves) TRY(announce_leaves(pass));
  for (size_t s = pass->count; s-- > 0;) {
    Stop *stop = &pass->stops[s];
    bool reached = false;
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): `plan` gave every stop its slots
    for (int k = 0; k < stop->node->outputs; k++) reached = reached || stop->upstream[k];
    if (reached) TRY(stop->is_held ? release(pass, stop) : run_hooks(pass->tape, stop));
    if (reached && stop->leads) TRY(take_turn(pass, stop));
    if (follows_leaves) TRY(count_readers(pass, stop->node, -1));
  }
  for (int t = 0; t < goal->target_count; t++) {
    const Stop *stop = find_stop(pass, node_of(goal->targets[t]));
    goal->results[t] = stop ? tensor_retain(stop->upstream[goal->targets[t]->output]) : NULL;
  }
  return NULL;
}

Error tape_ancestry(Tape *tape, Tensor *x, uint64_t first, Ancestry *out) {
  TRY(tape_refresh(tape, x));
  Pass pass = {.tape = tape};
  Error error = find_nodes(&pass, node_of(x), first);
  *out = (Ancestry){false, false};
  for (size_t s = 0; s < pass.count; s++) {
    Node *node = pass.stops[s].node;
    out->has_first |= node->sequence == first;
    out->has_others |= node->sequence < first || node->inputs == 0;
    for (int i = 0; i < node->inputs; i++)
      out->has_others |= node->edges[i].node && node->edges[i].node->sequence < first;
    node_release(node);
  }
  free(pass.stops);
  return error;
}

Error tape_backward(Tape *tape, const Backward *goal) {
  bool recording = tape->recording;
  DType autocast = tape->context.autocast;
  tape->recording = goal->create_graph;
  tape->context.autocast = NO_DTYPE;
  Pass pass = {.tape = tape, .goal = goal};
  Error error = run(&pass);
  for (size_t i = 0; i < pass.slot_count; i++) tensor_release(pass.slots[i]);
  for (size_t s = 0; s < pass.count; s++) node_release(pass.stops[s].node);
  free(pass.slots);
  free(pass.stops);
  tape->recording = recording;
  tape->context.autocast = autocast;
  return error;
}
