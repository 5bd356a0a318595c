// The gradient graph. C keeps the nodes, the saved values and the order; the formulas are the
// host's, and are made of ordinary ops. The tape knows its host only as the `Host` that it is
// handed, and the host changes nodes and rules only through the functions here.
#pragma once

#include "ops/op.h"

typedef struct Tape Tape;
typedef struct Node Node;
typedef struct Region Region;

typedef struct Saved {
  Tensor *tensor;    // an alias with no origin, so that a node never owns itself
  uint64_t version;  // of its storage, when it was saved
} Saved;

// One input of a recorded op.
typedef struct Edge {
  Node *node;  // where its gradient goes; NULL if nowhere
  int output;
  bool is_tensor;
  Device device;
  double number;
  Array layout;  // the dtype and shape that its gradient must have
} Edge;

struct Node {
  Origin origin;
  Tape *tape;
  Op *op;             // NULL for a leaf
  uint64_t sequence;  // above that of every node that it reads
  uint64_t visit;     // the last backward pass that reached it
  Tensor *grad;       // of a leaf; see `tape_set_gradient`
  Tensor *deferred;   // if set, a factor that `grad` has yet to be multiplied by
  int inputs, outputs, attrs;
  unsigned saves;  // see `Rule`
  Edge *edges;
  Saved *saved;  // the inputs, then the outputs
  double *attr;
  Region *region;  // set while its saved values wait to be recomputed
  int place;       // in the region
  int *hooks;      // NULL, or for each output a closure that is given its gradient, or 0
  Node *next_dead;
};

enum { SAVED_OUTPUT = 16 };

enum { SPENT_HOOK = -1 };  // freed by a pass, as saved values are

enum { NAMED_INPUTS = 12, ALL_INPUTS = NAMED_INPUTS };

typedef struct Rule {
  enum { RULE_MISSING, RULE_CONSTANT, RULE_PRESENT } kind;  // constant: no gradient flows
  // For each named input, what its gradient needs: bit i for named input i, and bit
  // SAVED_OUTPUT + k for output k.
  unsigned saves[NAMED_INPUTS];
} Rule;

// One node's turn in a backward pass: all that its rule may know.
typedef struct Turn {
  Node *node;  // for `node_unpack`
  const Op *op;
  int inputs, outputs, attrs;
  const Edge *edges;
  const double *attr;
  Tensor *const *upstream;  // one for each output; NULL where none arrived
  bool wanted[MAX_INPUTS];
  Tensor *grads[MAX_INPUTS];  // the host fills these; they may need unbroadcasting and a cast
} Turn;

// Closures are numbers that the host chooses.
typedef struct Host {
  void *self;
  Error (*run_rule)(void *self, Turn *turn);
  Error (*run_closure)(void *self, int closure);
  Error (*run_hook)(void *self, int closure, Tensor **grad);  // which it may replace
  void (*forget_closure)(void *self, int closure);
  // Told, during a trace, before a leaf's gradient is read or replaced.
  Error (*touch_leaf)(Tape *tape, Node *leaf, const Array *layout, Device device, bool reads);
} Host;

struct Tape {
  Context context;
  Host host;
  bool recording;
  Region *region;  // the innermost one that is running
  uint64_t sequence, visits;
  uint64_t in_turn;  // the sequence of the node whose gradients are being made, or 0
  Rule rules[MAX_OPS];
};

void tape_init(Tape *tape, Host host);

// Says that the host has a formula for one named input, or for ALL_INPUTS, and what it needs saved.
void tape_set_rule(Tape *tape, const Op *op, int input, unsigned saves);

// Applies a call that has `into` set, and moves the history of that tensor on.
Error tape_write(Call *call);

// Brings the origin of a view up to date with writes to its base. Use before reading `origin`.
Error tape_refresh(Tape *tape, Tensor *x);

static inline Node *node_of(const Tensor *x) { return (Node *)x->origin; }
static inline bool is_leaf(const Tensor *x) { return x->origin && !node_of(x)->op; }

// Makes `x` a new leaf, or, with `on` false, a constant.
Error tape_set_leaf(Tape *tape, Tensor *x, bool on);

// Tells leaves apart, and is larger for a newer one. It is 0 for any other tensor.
uint64_t tape_leaf_number(const Tensor *x);

// Gives the gradient that a leaf holds, retained, or NULL.
Error tape_get_gradient(Tape *tape, const Tensor *leaf, Tensor **out);

// Replaces a leaf's gradient; NULL drops it. It is multiplied by `deferred`, if that is given, when
// it is next read: most gradients are never read after the optimizer's step.
Error tape_set_gradient(Tape *tape, const Tensor *leaf, const Tensor *grad, Tensor *deferred);

// The closure that backward gives the gradient of `x` to, or 0.
int tape_hook(const Tensor *x);

// Replaces that closure, for an `x` that has an origin. The tape owns it, even after a failure.
Error tape_set_hook(Tape *tape, const Tensor *x, int closure);

// Gives `x` an origin that a backward pass refuses to enter: its history is in a compiled function.
Error tape_seal(Tape *tape, Tensor *x);

// Makes `x`, which is new, a function of at least one source, whether or not gradients flow through
// any. The closure is its rule, and the tape owns it, even after a failure. It is no leaf, so only
// a pass that has it as a target ends there. If `x` is batched, its examples' history is untouched.
Error tape_link(Tape *tape, Tensor *x, int count, Tensor *const *sources, int closure);

// What lies behind a tensor, back to the node with some sequence.
typedef struct Ancestry {
  bool has_first;   // that node
  bool has_others;  // an older node, a leaf or a seal
} Ancestry;

Error tape_ancestry(Tape *tape, Tensor *x, uint64_t first, Ancestry *out);

// Saved value `slot` of a node, with its history if the tape is recording.
Error node_unpack(Node *node, int slot, Tensor **out);

typedef struct Backward {
  Tensor *root;
  Tensor *upstream;  // NULL for ones
  // With targets, their gradients go to `results` (NULL where the root does not depend on one).
  // With none, gradients are added to the leaves.
  int target_count;
  Tensor *const *targets;
  Tensor **results;
  bool create_graph, retain_graph;
  // If set, it is told of every leaf before any rule runs, and of each again when no more will be
  // added to its gradient.
  Error (*observe)(void *observer, uint64_t leaf_number, bool is_final);
  void *observer;
} Backward;

Error tape_backward(Tape *tape, const Backward *pass);

// Until `region_end`, nodes save nothing: backward runs `closure`, which must repeat the same
// ops, and takes the values from there. The region owns the closure, even after a failure.
Error region_begin(Tape *tape, int closure);
void region_end(Tape *tape);

// Whether backward is running a region's closure.
bool region_is_repeating(const Tape *tape);
