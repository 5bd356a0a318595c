// Traces a function: its launches are described to Lua and not run, and its tensors get no memory.
#include "core/device.h"
#include "lua/binding.h"

typedef struct Notice {
  State *state;
  const Call *call;  // of a launch; else the rest, of a leaf
  Node *leaf;
  const Array *layout;
  Device device;
  bool reads;
} Notice;

void set_numbers(lua_State *L, const char *key, int count, const double *values) {
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushnumber(L, values[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfield(L, -2, key);
}

// The tensors go with no history, so that the tracer holds no graph.
static void set_operands(lua_State *L, State *state, const char *key, int count,
                         Tensor *const *tensors) {
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    const Tensor *x = tensors[i];
    if (x) {
      Handle *handle = push_handle(L, state);
      check(L, state, "compile", tensor_alias(x->storage, &x->array, &handle->tensor));
    } else {
      lua_pushboolean(L, false);
    }
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfield(L, -2, key);
}

// Whether the call writes in place, and the tape will then move its destination's history on.
static bool has_history(const State *state, const Call *call) {
  const Tensor *into = call->into;
  if (!into || !state->tape.recording || !dtype_is_float(into->array.dtype)) return false;
  return (into->base ? into->base : into)->origin || (call->given[0] && call->given[0]->origin);
}

void push_step(lua_State *L, const Call *call) {
  double numbers[MAX_NUMBERS] = {0}, written[MAX_INPUTS];
  int writes = 0;
  for (int i = 0; i < call->inputs; i++) {
    if (call->op->flags & ELEMENTWISE && !call->in[i]) numbers[i] = call->number[i];
    if (call->writes[i / 64] >> i % 64 & 1) written[writes++] = i + 1;
  }
  lua_newtable(L);
  set_string(L, "op", call->op->name);
  set_string(L, "kernel", call->op->kernel ? call->op->kernel : call->op->name);
  set_string(L, "device", device_name(call->device));
  set_string(L, "compute", dtype_name(call->compute));
  set_number(L, "matmul", call->context->matmul);
  set_numbers(L, "attrs", call->attrs, call->attr);
  set_numbers(L, "numbers", MAX_NUMBERS, numbers);
  set_numbers(L, "written", writes, written);
}

static void push_launch(lua_State *L, State *state, const Call *call) {
  push_step(L, call);
  // The tape's next node is this launch's. One in a backward pass belongs to an earlier node.
  set_number(L, "node", (double)(state->tape.in_turn ?: state->tape.sequence + 1));
  lua_pushboolean(L, state->tape.in_turn != 0);
  lua_setfield(L, -2, "is_backward");
  lua_pushboolean(L, has_history(state, call));
  lua_setfield(L, -2, "has_history");
  set_operands(L, state, "inputs", call->inputs, call->in);
  set_operands(L, state, "outputs", call->outputs, call->out);
}

// A tensor with no values that stands for the leaf, and shares its gradient.
static void push_leaf(lua_State *L, const Notice *notice) {
  Handle *handle = push_handle(L, notice->state);
  Heap *heap = &notice->state->tape.context.heap;
  check(L, notice->state, "compile",
        tensor_new(heap, notice->device, notice->layout, &handle->tensor));
  notice->leaf->origin.references++;
  handle->tensor->origin = &notice->leaf->origin;
}

static int tell_protected(lua_State *L) {
  const Notice *notice = lua_touserdata(L, 1);
  push_kept(L, notice->state, KEPT_TRACER);
  lua_getfield(L, -1, notice->call ? "launch" : "leaf");
  if (notice->call) {
    push_launch(L, notice->state, notice->call);
  } else {
    push_leaf(L, notice);
  }
  lua_pushboolean(L, notice->reads);
  lua_call(L, 2, 0);
  return 0;
}

static Error tell(Notice notice) {
  lua_State *L = notice.state->thread;
  if (!lua_checkstack(L, 4)) return OUT_OF_HOST_MEMORY;
  return lua_cpcall(L, tell_protected, &notice) ? catch_error(L, notice.state) : NULL;
}

static Error intercept(Call *call) { return tell((Notice){(State *)call->context, call}); }

Error touch_leaf(Tape *tape, Node *leaf, const Array *layout, Device device, bool reads) {
  return tell((Notice){(State *)tape, NULL, leaf, layout, device, reads});
}

// Calls the function at index 1 with the rest. No coroutine can yield across this, so the ops of
// another cannot stray into a trace.
static int call_in_trace(lua_State *L, State *state, uint64_t trace) {
  Heap *heap = &state->tape.context.heap;
  uint64_t before = heap->trace;
  heap->trace = trace;
  int status = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
  heap->trace = before;
  if (trace) {  // the tracer holds every tensor that the function used
    luaL_checkstack(L, 1, "compile");
    lua_pushnil(L);
    pop_kept(L, state, KEPT_TRACER);
  }
  return status ? lua_error(L) : lua_gettop(L);
}

// trace(tracer, fn, ...) gives fn(...). It calls tracer.launch(step) for each launch, and
// tracer.leaf(x, reads) before a gradient is used.
static int trace(lua_State *L) {
  State *state = enter(L);
  lua_pushvalue(L, 1);
  lua_remove(L, 1);
  pop_kept(L, state, KEPT_TRACER);
  state->tape.context.intercept = intercept;
  return call_in_trace(L, state, ++state->tape.context.heap.serial);
}

// untraced(fn, ...) gives fn(...), which really runs even during a trace.
static int untraced(lua_State *L) { return call_in_trace(L, enter(L), 0); }

// seal(x) gives x, through which no gradient may then pass.
static int seal(lua_State *L) {
  State *state = enter(L);
  check(L, state, "compile", tape_seal(&state->tape, check_tensor(L, state, 1, "compile")));
  lua_settop(L, 1);
  return 1;
}

// leaf_number(x) tells leaves apart, and is larger for a newer one. With no x, it gives the newest.
static int leaf_number(lua_State *L) {
  State *state = enter(L);
  const Tensor *x = lua_isnone(L, 1) ? NULL : check_tensor(L, state, 1, "compile");
  if (x && !is_leaf(x)) return 0;
  lua_pushnumber(L, (double)(x ? node_of(x)->sequence : state->tape.sequence));
  return 1;
}

// held_grad(x) gives a leaf's gradient as it is held, and its deferred factor.
static int held_grad(lua_State *L) {
  State *state = enter(L);
  Handle *grad = push_handle(L, state), *deferred = push_handle(L, state);
  const Tensor *x = check_tensor(L, state, 1, "compile");
  if (!is_leaf(x)) return 0;
  grad->tensor = tensor_retain(node_of(x)->grad);
  deferred->tensor = tensor_retain(node_of(x)->deferred);
  if (!deferred->tensor) lua_pop(L, 1);
  return (grad->tensor != NULL) + (deferred->tensor != NULL);
}

const luaL_Reg trace_functions[] = {{"trace", trace},         {"untraced", untraced},
                                    {"seal", seal},           {"leaf_number", leaf_number},
                                    {"held_grad", held_grad}, {NULL, NULL}};
