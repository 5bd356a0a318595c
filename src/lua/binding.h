// The Lua binding. Its functions check their arguments, push an empty handle for each result, call
// the core, and only then raise: an error jumps, and any Lua allocation can run finalizers, so no
// bare resource is held across either.
#pragma once

#include <lauxlib.h>
#include <lua.h>

#include "autograd/tape.h"

typedef struct State State;

// What a tensor's userdata stands for.
typedef struct Handle {
  Tensor *tensor;                // NULL once freed
  struct Handle *older, *newer;  // in the state's list, from which scopes free handles
  uint64_t serial;               // 0 once freed
  const lua_State *thread;       // that made it
  int slot;
  bool is_spared;    // the user may hold it, so only their own `scope` frees it
  bool is_gradient;  // read from a leaf
} Handle;

// Where handles live; see slots.c.
typedef struct Slots {
  Handle **pages;
  size_t count;
  Handle *vacant;        // a list, through `newer`
  Handle freed;          // stands for every handle that is gone
  int tickets, watcher;  // references in the registry
  bool is_watching;
} Slots;

// What neap keeps for one Lua state. It is the first upvalue of every function here.
struct State {
  Tape tape;
  lua_State *thread;  // the coroutine whose modes the tape holds
  lua_State *store;   // a coroutine whose stack keeps the values below
  Handle handles;     // the head of a ring
  Slots slots;
  uint64_t serial;
  int metatable;  // a reference in the registry
  int last_closure;
  int plans;   // in KEPT_PLANS
  Turn *turn;  // the argument of the next rule
  struct Formula *formulas[MAX_OPS];
};

// Places on the stack of `store`.
enum {
  KEPT_THREAD = 1,
  KEPT_MODES,     // coroutine -> its modes, while another one runs
  KEPT_CLOSURES,  // number -> function
  KEPT_RULES,     // number -> function
  KEPT_NAMES,     // public function -> its name
  KEPT_ROOT,      // how the source names of neap's own Lua files begin
  KEPT_RUN_RULE,
  KEPT_TRACER,   // the table that is told of a trace
  KEPT_LOCATOR,  // the function that says in which layer an error is
  KEPT_COMPLEX,  // the function that has the formulas for complex numbers
  KEPT_BATCHER,  // the function that does the ops of batched tensors
  KEPT_PLANNER,  // the function that makes a program of a call; see generated.c
  KEPT_PLANS,    // call -> its program
  KEPT_ERROR,
  KEPT_COUNT = KEPT_ERROR
};

void push_kept(lua_State *L, State *state, int place);
void pop_kept(lua_State *L, State *state, int place);

void push_weak_table(lua_State *L, const char *mode);
void switch_thread(lua_State *L, State *state);

// Every function of the binding starts here.
static inline State *enter(lua_State *L) {
  State *state = lua_touserdata(L, lua_upvalueindex(1));
  if (state->thread != L) switch_thread(L, state);
  return state;
}

// Raises `error` at the line of the nearest caller outside neap, under the name of the public
// function that it called, or else under `name`.
_Noreturn void raise_error(lua_State *L, State *state, const char *name, Error error);

static inline void check(lua_State *L, State *state, const char *name, Error error) {
  if (error) raise_error(L, state, name, error);
}

// Returns the value on top of the stack, or nil and the error.
int answer(lua_State *L, Error error);
// A new userdata, whose finalizer is `close`.
void *push_object(lua_State *L, size_t size, const char *type, lua_CFunction close);

// Pops a Lua error and returns it as an Error, which `raise_error` turns back into the same value.
Error catch_error(lua_State *L, State *state);

Handle *push_handle(lua_State *L, State *state);           // holding no tensor yet
Handle *to_handle(lua_State *L, State *state, int index);  // NULL for any other value
Tensor *check_tensor(lua_State *L, State *state, int index, const char *name);
void unlink_handle(Handle *handle);  // from the state's list
void free_handle(State *state, Handle *handle);
void free_handles(lua_State *L, State *state, uint64_t mark);  // those made since the mark
void spare_handles(State *state, uint64_t mark);
void push_shape(lua_State *L, const Array *a);
void read_layout(lua_State *L, Array *a);  // from the dtype, shape and stride of the table on top

static inline void set_number(lua_State *L, const char *key, double value) {
  lua_pushnumber(L, value);
  lua_setfield(L, -2, key);
}

static inline void set_string(lua_State *L, const char *key, const char *value) {
  lua_pushstring(L, value);
  lua_setfield(L, -2, key);
}

DType check_dtype(lua_State *L, State *state, int index, const char *name);  // NO_DTYPE for nil
Device check_device(lua_State *L, State *state, int index, const char *name);

// Stores the function at `index` until the tape forgets it.
int keep_closure(lua_State *L, State *state, int index);
void push_closure(lua_State *L, State *state, int closure);  // nil for 0

// Each sets its fields in the table on top of the stack. The state is at index 1.
void add_functions(lua_State *L, const luaL_Reg *functions);
void open_handles(lua_State *L, State *state);
void open_ops(lua_State *L);
void open_absent(lua_State *L, State *state);

void open_slots(lua_State *L, State *state);
void close_slots(State *state);

extern const luaL_Reg tensor_functions[], value_functions[], gradient_functions[], rule_functions[],
    error_functions[], device_functions[], stream_functions[], trace_functions[],
    storage_functions[], program_functions[], profile_functions[], file_functions[],
    exchange_functions[], json_functions[], bpe_functions[], job_functions[];

extern const luaL_Reg interrupt_functions[], output_functions[], image_functions[];

enum { CDATA = 10 };  // LuaJIT's type for FFI values, which complex numbers are

extern const luaL_Reg complex_functions[], transform_functions[], generated_functions[];

Error run_generated(Call *call);

// Pushes a table with what a step has of the call, but for its operands.
void push_step(lua_State *L, const Call *call);
void set_numbers(lua_State *L, const char *key, int count, const double *values);

// Replaces the stack by the results of the formula `name` on it, and returns their count.
int call_complex(lua_State *L, State *state, const char *name);
Error run_complex(Call *call);

// Pushes the inputs or the attributes, as the op's Lua function takes them.
void push_arguments(lua_State *L, State *state, const Call *call, bool are_inputs);

// Pushes a value of the op's attribute `named`.
void push_attr(lua_State *L, State *state, const Op *op, int named, double value);

int run_rule_protected(lua_State *L);
Error run_rule(void *self, Turn *turn);
Error touch_leaf(Tape *tape, Node *leaf, const Array *layout, Device device, bool reads);
