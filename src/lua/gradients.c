// Autograd's entry points: leaves, backward passes, modes and recomputation.
#include "lua/binding.h"
#include "ops/complex.h"

static Tensor *check_current(lua_State *L, State *state, const char *name) {
  Tensor *x = check_tensor(L, state, 1, name);
  check(L, state, name, tape_refresh(&state->tape, x));
  return x;
}

static int requires_grad(lua_State *L) {
  lua_pushboolean(L, check_current(L, enter(L), "requires_grad")->origin != NULL);
  return 1;
}

static int lua_is_leaf(lua_State *L) {
  const Tensor *x = check_current(L, enter(L), "is_leaf");
  lua_pushboolean(L, !x->origin || is_leaf(x));
  return 1;
}

static int set_requires_grad(lua_State *L) {
  State *state = enter(L);
  const char *name = "requires_grad";
  Tensor *x = check_current(L, state, name);
  bool on = lua_toboolean(L, 2);
  if (!lua_isboolean(L, 2))
    raise_error(L, state, name, fail("must be a boolean, not %s", luaL_typename(L, 2)));
  if (on == (x->origin != NULL)) return 0;
  if (on && (!dtype_has_gradient(x->array.dtype) || dtype_is_float8(x->array.dtype))) {
    raise_error(L, state, name,
                fail("a tensor of %s cannot have a gradient", dtype_name(x->array.dtype)));
  }
  if (!on && !is_leaf(x)) raise_error(L, state, name, "this tensor is not a leaf; use x:detach()");
  check(L, state, name, tape_set_leaf(&state->tape, x, on));
  return 0;
}

static int grad(lua_State *L) {
  State *state = enter(L);
  if (!is_leaf(check_tensor(L, state, 1, "grad"))) {
    lua_pushnil(L);
    return 1;
  }
  Handle *handle = push_handle(L, state);
  const Tensor *x = check_tensor(L, state, 1, "grad");
  check(L, state, "grad", tape_get_gradient(&state->tape, x, &handle->tensor));
  handle->is_gradient = true;
  if (handle->tensor) return 1;
  free_handle(state, handle);
  lua_pushnil(L);
  return 1;
}

// set_grad(x, gradient?, deferred factor?)
static int set_grad(lua_State *L) {
  State *state = enter(L);
  const Tensor *x = check_tensor(L, state, 1, "grad");
  const Tensor *g = lua_isnoneornil(L, 2) ? NULL : check_tensor(L, state, 2, "grad");
  const Handle *deferred = to_handle(L, state, 3);
  check(L, state, "grad",
        tape_set_gradient(&state->tape, x, g, deferred ? deferred->tensor : NULL));
  return 0;
}

enum { OBSERVER = 6, RESULTS = 8 };  // places on the stack of `backward`

static Error tell_observer(void *self, uint64_t leaf_number, bool is_final) {
  State *state = self;
  lua_State *L = state->thread;
  lua_pushvalue(L, OBSERVER);
  lua_pushnumber(L, (double)leaf_number);
  lua_pushboolean(L, is_final);
  Error error = lua_pcall(L, 2, 0, 0) ? catch_error(L, state) : NULL;
  if (state->thread != L) switch_thread(L, state);
  return error;
}

// backward(root, upstream, retain_graph, create_graph, targets, observer) gives, if there are
// targets, a list of their gradients, with false where there is none. It calls
// observer(leaf_number, is_final) as `Backward` describes.
static int backward(lua_State *L) {
  State *state = enter(L);
  bool has_targets = lua_istable(L, 5);
  const char *name = has_targets ? "gradients" : "backward";
  int count = has_targets ? (int)lua_objlen(L, 5) : 0;
  lua_settop(L, OBSERVER);
  Tensor **tensors = lua_newuserdata(L, (2 * (size_t)count + 1) * sizeof(Tensor *));
  lua_createtable(L, count, 0);
  for (int t = 0; t < count; t++) {
    push_handle(L, state);
    lua_rawseti(L, RESULTS, t + 1);
    lua_rawgeti(L, 5, t + 1);
    tensors[t] = check_tensor(L, state, -1, name);
    lua_pop(L, 1);
  }
  Backward pass = {
      .root = check_tensor(L, state, 1, name),
      .upstream = lua_isnil(L, 2) ? NULL : check_tensor(L, state, 2, name),
      .target_count = count,
      .targets = has_targets ? tensors : NULL,
      .results = tensors + count,
      .retain_graph = lua_toboolean(L, 3),
      .create_graph = has_targets && lua_toboolean(L, 4),
      .observe = lua_isfunction(L, OBSERVER) ? tell_observer : NULL,
      .observer = state,
  };
  for (int t = 0; t < count; t++) tensor_retain(tensors[t]);  // a user's rule could free them
  Error error = tape_backward(&state->tape, &pass);
  for (int t = 0; t < count; t++) tensor_release(tensors[t]);
  check(L, state, name, error);
  for (int t = 0; t < count; t++) {
    lua_rawgeti(L, RESULTS, t + 1);
    to_handle(L, state, -1)->tensor = pass.results[t];
    lua_pop(L, 1);
    if (pass.results[t]) continue;
    lua_pushboolean(L, false);
    lua_rawseti(L, RESULTS, t + 1);
  }
  return 1;
}

// modes() gives whether ops are being recorded, the dtype that autocast casts to, and whether it
// does large products in float8. set_modes takes the same three.
static int modes(lua_State *L) {
  const Tape *tape = &enter(L)->tape;
  lua_pushboolean(L, tape->recording);
  DType dtype = autocast_dtype(&tape->context);
  lua_pushstring(L, dtype == NO_DTYPE ? NULL : dtype_name(dtype));
  lua_pushboolean(L, tape->context.autocast == FLOAT8_E4M3);
  return 3;
}

static int set_modes(lua_State *L) {
  State *state = enter(L);
  state->tape.context.autocast =
      lua_toboolean(L, 3) ? FLOAT8_E4M3 : check_dtype(L, state, 2, "autocast");
  state->tape.recording = lua_toboolean(L, 1);
  return 0;
}

// detect_nan(on?) gives the setting, and changes it if a new one is given.
static int detect_nan(lua_State *L) {
  Context *context = &enter(L)->tape.context;
  bool on = lua_isnone(L, 1) ? context->detects_nan : lua_toboolean(L, 1);
  lua_pushboolean(L, context->detects_nan);
  context->detects_nan = on;
  return 1;
}

// recompute(again, fn, ...) gives fn(...), and has backward call again() for the saved values.
static int recompute(lua_State *L) {
  State *state = enter(L);
  luaL_checktype(L, 2, LUA_TFUNCTION);
  check(L, state, "recompute", region_begin(&state->tape, keep_closure(L, state, 1)));
  int status = lua_pcall(L, lua_gettop(L) - 2, LUA_MULTRET, 0);
  region_end(&state->tape);
  return status ? lua_error(L) : lua_gettop(L) - 1;
}

// closure(fn) gives the number under which the `custom` op is to keep fn.
static int closure(lua_State *L) {
  lua_pushinteger(L, keep_closure(L, enter(L), 1));
  return 1;
}

// hook(x) gives the function that backward hands the gradient of x to, if there is one, and whether
// a pass ends at x.
static int hook(lua_State *L) {
  State *state = enter(L);
  const Tensor *x = check_current(L, state, "tensor");
  bool is_end = x->origin && node_of(x)->inputs == 0;
  push_closure(L, state, tape_hook(x));
  lua_pushboolean(L, is_end);
  return 2;
}

// set_hook(x, fn?). The function must give a tensor like the one that it gets.
static int set_hook(lua_State *L) {
  State *state = enter(L);
  const char *name = "register_hook";
  luaL_argcheck(L, check_current(L, state, name)->origin, 1, "it has no gradient");
  int kept = lua_isnoneornil(L, 2) ? 0 : keep_closure(L, state, 2);
  check(L, state, name, tape_set_hook(&state->tape, check_tensor(L, state, 1, name), kept));
  return 0;
}

// is_repeating() says whether this is the second run of a function given to recompute.
static int is_repeating(lua_State *L) {
  lua_pushboolean(L, region_is_repeating(&enter(L)->tape));
  return 1;
}

const luaL_Reg gradient_functions[] = {
    {"requires_grad", requires_grad},
    {"set_requires_grad", set_requires_grad},
    {"is_leaf", lua_is_leaf},
    {"grad", grad},
    {"set_grad", set_grad},
    {"backward", backward},
    {"modes", modes},
    {"set_modes", set_modes},
    {"detect_nan", detect_nan},
    {"recompute", recompute},
    {"closure", closure},
    {"hook", hook},
    {"set_hook", set_hook},
    {"is_repeating", is_repeating},
    {NULL, NULL},
};
