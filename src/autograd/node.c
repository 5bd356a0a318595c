// The life of a node, and the recording of calls.
#include "autograd/node.h"

#include <stdlib.h>
#include <string.h>

#include "ops/complex.h"

void node_drop_saved(Node *node) {
  if (!node->saves) return;
  for (int i = 0; i < node->inputs + node->outputs; i++)
    tensor_replace(&node->saved[i].tensor, NULL);
  region_release(node->region);
  node->region = NULL;
}

// A hook that uses its own tensor would otherwise keep that, and the graph behind it, for ever.
void node_drop_hooks(Node *node) {
  for (int k = 0; node->hooks && k < node->outputs; k++) {
    if (node->hooks[k] <= 0) continue;
    node->tape->host.forget_closure(node->tape->host.self, node->hooks[k]);
    node->hooks[k] = SPENT_HOOK;
  }
}

// Works through a list, since a graph can be far deeper than the C stack.
static void destroy(Origin *origin) {
  Node *dead = (Node *)origin;
  while (dead) {
    Node *node = dead;
    dead = node->next_dead;
    for (int i = 0; i < node->inputs; i++) {
      Node *source = node->edges[i].node;
      if (!source || --source->origin.references > 0) continue;
      source->next_dead = dead;
      dead = source;
    }
    if (node->op == known_ops.custom || node->op == known_ops.link)
      node->tape->host.forget_closure(node->tape->host.self, (int)node->attr[0]);
    node_drop_saved(node);
    node_drop_hooks(node);
    free(node->hooks);
    tensor_release(node->grad);
    tensor_release(node->deferred);
    free(node);
  }
}

void node_release(Node *node) { origin_release((Origin *)node); }

Error node_new(Tape *tape, Op *op, int inputs, Tensor *const *given, int outputs, int attrs,
               const double *attr, Node **out) {
  size_t saved_bytes = (size_t)(inputs + outputs) * sizeof(Saved);
  Node *node = malloc(sizeof *node + (size_t)inputs * sizeof(Edge) + saved_bytes +
                      (size_t)attrs * sizeof *attr);
  if (!node) return OUT_OF_HOST_MEMORY;
  *node = (Node){.origin = {1, destroy},
                 .tape = tape,
                 .op = op,
                 .sequence = ++tape->sequence,
                 .inputs = inputs,
                 .outputs = outputs,
                 .attrs = attrs,
                 .edges = (Edge *)(node + 1)};
  node->saved = memset(node->edges + inputs, 0, saved_bytes);
  node->attr = (double *)(node->saved + inputs + outputs);
  for (int i = 0; i < attrs; i++) node->attr[i] = attr[i];
  for (int i = 0; i < inputs; i++) {
    const Tensor *x = given[i];
    Edge *edge = &node->edges[i];
    edge->node = x ? node_of(x) : NULL;
    edge->is_tensor = x != NULL;
    if (!x) continue;
    if (x->origin) x->origin->references++;
    edge->output = x->output;
    edge->device = tensor_device(x);
    edge->layout = x->array;
  }
  *out = node;
  return NULL;
}

void set_origin(Tensor *x, Node *node, int output) {
  Origin *old = x->origin;
  if (node) node->origin.references++;
  x->origin = (Origin *)node;
  x->output = output;
  origin_release(old);
}

Error tape_set_leaf(Tape *tape, Tensor *x, bool on) {
  Node *leaf = NULL;
  if (on) TRY(node_new(tape, NULL, 0, NULL, 1, 0, NULL, &leaf));
  set_origin(x, leaf, 0);
  node_release(leaf);
  tensor_replace(&x->base, NULL);
  x->history++;
  return NULL;
}

static Error apply_deferred(Tape *tape, Node *leaf) {
  Call call;
  call_init(&call, &tape->context, op_find("mul"));
  call.given[call.inputs++] = call.into = leaf->grad;
  call.given[call.inputs++] = leaf->deferred;
  TRY(apply(&call));
  tensor_release(call.out[0]);
  tensor_replace(&leaf->deferred, NULL);
  return NULL;
}

Error leaf_open(Tape *tape, Node *leaf, const Array *layout, Device device, bool reads) {
  if (tape->context.heap.trace) TRY(tape->host.touch_leaf(tape, leaf, layout, device, reads));
  if (reads) return leaf->deferred ? apply_deferred(tape, leaf) : NULL;
  tensor_replace(&leaf->grad, NULL);
  tensor_replace(&leaf->deferred, NULL);
  return NULL;
}

uint64_t tape_leaf_number(const Tensor *x) { return is_leaf(x) ? node_of(x)->sequence : 0; }

Error tape_get_gradient(Tape *tape, const Tensor *leaf, Tensor **out) {
  *out = NULL;
  if (!is_leaf(leaf)) return NULL;
  TRY(leaf_open(tape, node_of(leaf), &leaf->array, tensor_device(leaf), true));
  if (is_leaf(leaf)) *out = tensor_retain(node_of(leaf)->grad);
  return NULL;
}

static Error check_gradient(const Tensor *x, const Tensor *grad) {
  if (!is_leaf(x)) return "only a leaf that requires a gradient can hold one";
  if (x->examples || grad->examples) return BATCHED_GRADIENT;
  if (array_same_shape(&grad->array, &x->array) && grad->array.dtype == x->array.dtype &&
      tensor_device(grad) == tensor_device(x)) {
    return NULL;
  }
  return fail("got %s %s on %s for a tensor that is %s %s on %s", dtype_name(grad->array.dtype),
              SHAPE(&grad->array), device_name(tensor_device(grad)), dtype_name(x->array.dtype),
              SHAPE(&x->array), device_name(tensor_device(x)));
}

Error tape_set_gradient(Tape *tape, const Tensor *leaf, const Tensor *grad, Tensor *deferred) {
  if (grad) TRY(check_gradient(leaf, grad));
  if (!is_leaf(leaf)) return NULL;
  Tensor *alias = NULL;
  if (grad) TRY(tensor_alias(grad->storage, &grad->array, &alias));
  Node *node = node_of(leaf);
  Error error = leaf_open(tape, node, &leaf->array, tensor_device(leaf), false);
  if (error) tensor_release(alias);
  TRY(error);
  node->grad = alias;
  node->deferred = alias ? tensor_retain(deferred) : NULL;
  return NULL;
}

int tape_hook(const Tensor *x) {
  return x->origin && node_of(x)->hooks ? (int)larger(node_of(x)->hooks[x->output], 0) : 0;
}

Error tape_set_hook(Tape *tape, const Tensor *x, int closure) {
  Node *node = node_of(x);
  if (x->examples && closure) {
    tape->host.forget_closure(tape->host.self, closure);
    return fail("a tensor that vmap has batched cannot have a hook; use neap.custom");
  }
  if (!node->hooks && closure) node->hooks = calloc((size_t)node->outputs, sizeof(int));
  int dropped = node->hooks ? tape_hook(x) : closure;
  if (dropped) tape->host.forget_closure(tape->host.self, dropped);
  if (!node->hooks) return closure ? OUT_OF_HOST_MEMORY : NULL;
  node->hooks[x->output] = closure;
  return NULL;
}

Error tape_seal(Tape *tape, Tensor *x) {
  Node *seal = NULL;
  TRY(node_new(tape, known_ops.view, 0, NULL, 1, 0, NULL, &seal));
  set_origin(x, seal, 0);
  node_release(seal);
  return NULL;
}

Error tape_link(Tape *tape, Tensor *x, int count, Tensor *const *sources, int closure) {
  Error error = NULL;
  for (int i = 0; !error && i < count; i++) error = tape_refresh(tape, sources[i]);
  Node *link = NULL;
  if (!error)
    error = node_new(tape, known_ops.link, count, sources, 1, 1, (double[]){closure}, &link);
  if (error) tape->host.forget_closure(tape->host.self, closure);
  TRY(error);
  set_origin(x, link, 0);
  node_release(link);
  return NULL;
}

static int named_input(const Op *op, int i) { return (int)smaller(i, op->input.count - 1); }

static Error save(Saved *saved, const Tensor *x) {
  saved->version = x->storage->version;
  return tensor_twin(x, &saved->tensor);
}

// Saves what the kernel read, so that backward need not convert an input again.
static Error save_values(Node *node, const Call *call) {
  bool should_save = true;
  if (node->tape->region) TRY(region_adopt(node->tape->region, node, &should_save));
  for (int i = 0; should_save && i < call->inputs; i++) {
    if (call->in[i] && node->saves >> named_input(call->op, i) & 1) {
      TRY(save(&node->saved[i], call->in[i]));
    }
  }
  for (int k = 0; should_save && k < smaller(call->outputs, SAVED_OUTPUT); k++) {
    if (node->saves >> (SAVED_OUTPUT + k) & 1)
      TRY(save(&node->saved[call->inputs + k], call->out[k]));
  }
  return NULL;
}

// Gradients flow through every output of a list. Of named outputs, they flow through the first;
// the others are for the rule. Without a rule all are marked, so that none passes for a constant.
static int flowing_outputs(const Node *node) {
  bool all = node->op->output.has_list || node->op->flags & EVERY_OUTPUT ||
             node->tape->rules[node->op->id].kind == RULE_MISSING;
  return all ? node->outputs : 1;
}

static void link_views(const Call *call) {
  Tensor *x = call->given[0], *base = x->base ? x->base : x;
  if (call->out[0]->storage != x->storage || call->op->flags & OWN_HISTORY) return;
  for (int k = 0; k < call->outputs; k++) {
    call->out[k]->base = tensor_retain(base);
    call->out[k]->history = base->history;
  }
}

static Error record(Call *call) {
  Tape *tape = (Tape *)call->context;
  if (tape->region) TRY(region_guard(tape->region, call));
  if (!tape->recording || call->into || call->outputs == 0) return NULL;
  if (call->op->flags & VIEW) link_views(call);

  const Rule *rule = &tape->rules[call->op->id];
  unsigned saves = 0;
  bool flows = false;
  for (int i = 0; i < call->inputs; i++) {
    Tensor *x = call->given[i];
    if (x && x->base) TRY(tape_refresh(tape, x));
    if (!x || !x->origin) continue;
    flows = true;
    saves |= rule->saves[named_input(call->op, i)];
  }
  if (!flows || rule->kind == RULE_CONSTANT || !dtype_has_gradient(call->out[0]->array.dtype))
    return NULL;

  Node *node = NULL;
  TRY(node_new(tape, call->op, call->inputs, call->given, call->outputs, call->attrs, call->attr,
               &node));
  for (int i = 0; call->op->flags & ELEMENTWISE && i < call->inputs; i++) {
    if (!call->given[i]) node->edges[i].number = call->number[i];
  }
  node->saves = saves;
  Error error = saves ? save_values(node, call) : NULL;
  for (int k = 0; !error && k < flowing_outputs(node); k++) set_origin(call->out[k], node, k);
  node_release(node);
  return error;
}

// Gives a saved input its history. The kernel may have read a cast or broadcast copy, whose
// gradient must be brought back to the input's own dtype and shape.
static Error link_input(Tape *tape, const Edge *edge, Tensor *saved) {
  set_origin(saved, edge->node, edge->output);
  bool is_same =
      saved->array.dtype == edge->layout.dtype && array_same_shape(&saved->array, &edge->layout);
  if (!edge->node || is_same) return NULL;
  Node *cast = NULL;
  TRY(node_new(tape, known_ops.cast, 1, &saved, 1, 0, NULL, &cast));
  cast->edges[0].layout = edge->layout;
  set_origin(saved, cast, 0);
  node_release(cast);
  return NULL;
}

Error node_unpack(Node *node, int slot, Tensor **out) {
  if (node->region) TRY(region_restore(node));
  const Saved *saved = &node->saved[slot];
  if (!saved->tensor) {
    return fail(
        "the values that %s saved were freed by an earlier pass; give that one "
        "{ retain_graph = true }",
        node->op->name);
  }
  if (saved->tensor->storage->version != saved->version) {
    return fail("a %s tensor that %s saved has since been changed in place",
                SHAPE(&saved->tensor->array), node->op->name);
  }
  if (!node->tape->recording) return tensor_detach(saved->tensor, out);
  TRY(tensor_twin(saved->tensor, out));
  if (slot < node->inputs) return link_input(node->tape, &node->edges[slot], *out);
  if (slot - node->inputs < flowing_outputs(node)) set_origin(*out, node, slot - node->inputs);
  return NULL;
}

void tape_set_rule(Tape *tape, const Op *op, int input, unsigned saves) {
  Rule *rule = &tape->rules[op->id];
  rule->kind = RULE_PRESENT;
  for (int i = 0; i < NAMED_INPUTS; i++) {
    if (input == i || input == ALL_INPUTS) rule->saves[i] = saves;
  }
}

void tape_init(Tape *tape, Host host) {
  memset(tape, 0, sizeof *tape);
  tape->context.autocast = NO_DTYPE;
  tape->context.observe = record;
  tape->context.before_write = region_note_write;
  tape->host = host;
  tape->recording = true;
  for (int id = 0; id < op_count(); id++) {
    if (op_is_constant(op_at(id))) tape->rules[id].kind = RULE_CONSTANT;
  }
}
