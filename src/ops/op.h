// An op is a record, and a call is one use of it. Every call goes through `apply`.
#pragma once

#include "core/device.h"
#include "core/tensor.h"

enum { MAX_INPUTS = 256, MAX_OUTPUTS = 64, MAX_ATTRS = MAX_OUTPUTS + 9, MAX_NUMBERS = 3 };
enum { MAX_OPS = 320 };

typedef struct Call Call;

enum OpFlags {
  VIEW = 1,              // the outputs show the first input's memory; there is no kernel
  ELEMENTWISE = 2,       // inputs may be numbers, and the output may be one of them
  AUTOCAST = 4,          // float inputs take autocast's dtype
  COLLECTIVE = 8,        // every rank of a job calls it; see collective.h
  NO_GRADIENT = 16,      // its outputs are constants, whatever its inputs are
  OWN_HISTORY = 32,      // with VIEW: to autograd, the output is a new tensor and not a view
  TAKES_COMPLEX = 1024,  // it gets complex tensors as they are, as a VIEW does; see complex.h
  COPIES = 2048,         // its output is its input, or its number, in another dtype or layout
  EVERY_OUTPUT = 4096,   // gradients flow through all its outputs, and not only the first
  NO_GRAPH = 8192,       // on a GPU its kernel may wait for the device, so no graph can hold it
};

typedef struct Op {
  const char *name;
  // Names, apart by spaces. "bias?" is an input that may be absent, or an attribute that is a
  // boolean; "sizes..." is a list, and comes last. Attributes named "dtype" and "device" are those.
  const char *inputs, *attrs, *outputs;
  // Checks the operands and describes the outputs. It may convert inputs and normalise attributes.
  Error (*infer)(Call *call);
  unsigned flags;
  const char *kernel;  // if not the op's own name
  int variant;
  Error (*run)(Call *call);  // in place of a kernel

  // The rest is derived.
  int id;
  int dtype_attr;  // or -1
  struct Signature {
    int count;
    bool has_list;
    unsigned marked;  // a bit for each name with a "?"
    char names[12][16];
  } input, attr, output;
  const Kernel *_Atomic kernels[MAX_BACKENDS][COMPUTE_TYPES];
} Op;

static inline bool op_is_constant(const Op *op) {
  return op->flags & NO_GRADIENT || op->output.count == 0;
}

typedef enum Need { TO_READ, TO_EDIT, TO_OVERWRITE } Need;

// All that one interpreter's calls have in common.
typedef struct Context {
  Heap heap;
  DType autocast;                    // NO_DTYPE when off; see `autocast_dtype`
  unsigned matmul;                   // ALLOW_TF32 and OWN_GEMM
  bool detects_nan;                  // see nan.h
  Error (*intercept)(Call *call);    // takes the place of each launch while `heap.trace` is set
  Error (*run_complex)(Call *call);  // sets the outputs, from a formula of other calls
  Error (*generate)(Call *call);     // launches an op whose kernel has no `run`
  struct Profile *profile;           // if set, launches are timed
  Error (*observe)(Call *call);      // told of each call that succeeds
  Error (*before_write)(struct Context *context, Tensor *x);  // told before `x` changes in place
  Error (*batch)(Call *call, uint32_t level);  // see batch.h; NULL until it is needed
  // Gives all the values of an absent storage, in a dtype, and takes them back after a write.
  Error (*fetch)(struct Context *context, Storage *storage, DType dtype, Need need, Tensor **out);
  Error (*store)(struct Context *context, Storage *storage, Tensor *whole);
} Context;

// What autocast casts to. Under float8 that is bfloat16: the host rounds to float8, with scales.
static inline DType autocast_dtype(const Context *context) {
  return context->autocast == FLOAT8_E4M3 ? BFLOAT16 : context->autocast;
}

struct Call {
  // Set by the caller, after `call_init`.
  Context *context;
  Op *op;
  int inputs, attrs;
  Tensor *given[MAX_INPUTS];  // borrowed; NULL for an absent input or a number
  double number[MAX_NUMBERS];
  double attr[MAX_ATTRS];
  Tensor *into;  // if set, the first output is written here

  // Set by `apply` and the op's `infer`.
  Device device;
  DType compute;
  int outputs;
  uint64_t writes[MAX_INPUTS / 64];  // a bit for each input that the kernel changes
  Tensor *in[MAX_INPUTS];            // what the kernel reads: the given tensor, or a converted copy
  Array result[MAX_OUTPUTS];
  Tensor *out[MAX_OUTPUTS];  // the caller owns these after a success
};

static inline void call_init(Call *call, Context *context, Op *op) {
  call->context = context;
  call->op = op;
  call->inputs = call->attrs = 0;
  call->into = NULL;
}

// Checks, infers, allocates, launches, and tells the observer.
Error apply(Call *call);

// The first part of `apply`: checks and converts the inputs, and describes the results.
Error infer_call(Call *call);

// The parts of a launch, for those who keep their own memory.
Error find_kernel(Op *op, Device device, DType compute, const Kernel **kernel);
Error run_kernel(Context *context, const Kernel *kernel, const Launch *launch);

// Applies an op of one input and one output.
Error apply_one(Context *context, Op *op, Tensor *x, int attrs, const double *attr, Tensor **out);

// Copies `from` into `to`, with broadcasting and conversion, unseen by the observer.
Error copy_into(Context *context, Tensor *to, Tensor *from);
Error fill_with(Context *context, Tensor *to, double number);

// A new tensor of this dtype, shape and strides with the values of `from`, unseen by the observer.
Error copy_as(Context *context, Tensor *from, const Array *layout, Tensor **out);

// Whether the results of `call` may be stored in `into`, once its outputs are inferred.
Error check_destination(const Call *call, const Tensor *into);

int op_count(void);
Op *op_at(int id);
Op *op_find(const char *name);  // NULL if there is none

// The ops that C code applies by name.
typedef struct KnownOps {
  Op *add, *copy, *clone, *cast, *sum, *view, *expand, *full, *rebase, *overwrite, *custom,
      *transfer, *link;
} KnownOps;

extern const Kernel transfer_kernel;  // it belongs to no one backend
extern KnownOps known_ops;            // filled by the first use of any function above
