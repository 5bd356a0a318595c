// Handles of tensors, and the scopes that free them ahead of the collector.
#include "core/device.h"
#include "lua/binding.h"

Tensor *check_tensor(lua_State *L, State *state, int index, const char *name) {
  const Handle *handle = to_handle(L, state, index);
  if (!handle)
    raise_error(L, state, name, fail("expected a tensor, got %s", luaL_typename(L, index)));
  if (!handle->tensor)
    raise_error(L, state, name,
                "the tensor was freed at the end of its scope, or by free(); a scope keeps what it "
                "returns");
  return handle->tensor;
}

void free_handles(lua_State *L, State *state, uint64_t mark) {
  for (Handle *handle = state->handles.older, *older; handle->serial > mark; handle = older) {
    older = handle->older;
    if (handle->thread == L && !handle->is_spared) free_handle(state, handle);
  }
}

void spare_handles(State *state, uint64_t mark) {
  for (Handle *handle = state->handles.older; handle->serial > mark; handle = handle->older) {
    handle->is_spared = true;
  }
}

// Applies `action` to the handle at `index`, or to those in the tables there, to some depth.
static void each_handle(lua_State *L, State *state, int index, int depth,
                        void (*action)(Handle *, const lua_State *)) {
  Handle *handle = to_handle(L, state, index);
  if (handle) action(handle, L);
  if (!lua_istable(L, index) || depth == 0 || !lua_checkstack(L, 3)) return;
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    each_handle(L, state, lua_gettop(L), depth - 1, action);
  }
}

static void hide(Handle *handle, const lua_State *L) {
  if (handle->thread == L) handle->thread = NULL;
}

static void show(Handle *handle, const lua_State *L) {
  if (!handle->thread) handle->thread = L;
}

// mark() starts a scope.
static int mark(lua_State *L) {
  lua_pushnumber(L, (double)enter(L)->serial);
  return 1;
}

// keep(mark, ...) frees this coroutine's tensors since the mark, except `...`, which it returns.
static int keep(lua_State *L) {
  State *state = enter(L);
  uint64_t since = (uint64_t)luaL_checknumber(L, 1);
  int top = lua_gettop(L);
  for (int i = 2; i <= top; i++) each_handle(L, state, i, 2, hide);
  free_handles(L, state, since);
  for (int i = 2; i <= top; i++) each_handle(L, state, i, 2, show);
  return top - 1;
}

// sweep(mark, list) frees this coroutine's tensors since the mark, spared ones too, except those in
// the list and gradients that their leaves still hold.
static int sweep(lua_State *L) {
  State *state = enter(L);
  uint64_t since = (uint64_t)luaL_checknumber(L, 1);
  each_handle(L, state, 2, 1, hide);
  for (Handle *handle = state->handles.older, *older; handle->serial > since; handle = older) {
    older = handle->older;
    bool is_held = handle->is_gradient && handle->tensor && handle->tensor->references > 1;
    if (handle->thread == L && !is_held) free_handle(state, handle);
  }
  each_handle(L, state, 2, 1, show);
  return 0;
}

// spare(mark, ...) puts the tensors made since the mark beyond the reach of `keep`, and returns
// `...`.
static int spare(lua_State *L) {
  spare_handles(enter(L), (uint64_t)luaL_checknumber(L, 1));
  return lua_gettop(L) - 1;
}

// share(x) gives another handle of the same tensor.
static int share(lua_State *L) {
  State *state = enter(L);
  Handle *handle = push_handle(L, state);
  handle->tensor = tensor_retain(check_tensor(L, state, 1, "share"));
  return 1;
}

// pin(x) puts x beyond the reach of scopes, and returns it.
static int pin(lua_State *L) {
  State *state = enter(L);
  check_tensor(L, state, 1, "pin");
  unlink_handle(to_handle(L, state, 1));
  lua_settop(L, 1);
  return 1;
}

// free(x) lets go of x's tensor now.
static int free_now(lua_State *L) {
  State *state = lua_touserdata(L, lua_upvalueindex(1));
  Handle *handle = to_handle(L, state, 1);
  if (handle) free_handle(state, handle);
  return 0;
}

static int equal(lua_State *L) {
  State *state = enter(L);
  const Handle *a = to_handle(L, state, 1), *b = to_handle(L, state, 2);
  lua_pushboolean(L, a && b && a->tensor && a->tensor == b->tensor);
  return 1;
}

void push_shape(lua_State *L, const Array *a) {
  Array copy = *a;  // a finalizer could free the tensor
  lua_createtable(L, copy.ndim, 0);
  for (int d = 0; d < copy.ndim; d++) {
    lua_pushnumber(L, (double)copy.shape[d]);
    lua_rawseti(L, -2, d + 1);
  }
}

static const char *check_name(lua_State *L, State *state, int index, const char *name,
                              const char *what) {
  if (lua_type(L, index) == LUA_TSTRING) return lua_tostring(L, index);
  raise_error(L, state, name, fail("a %s is a string, not a %s", what, luaL_typename(L, index)));
}

DType check_dtype(lua_State *L, State *state, int index, const char *name) {
  if (lua_isnoneornil(L, index)) return NO_DTYPE;
  const char *text = check_name(L, state, index, name, "dtype");
  DType dtype = dtype_parse(text);
  if (dtype != NO_DTYPE) return dtype;
  raise_error(L, state, name,
              fail("unknown dtype '%.40s'; the dtypes are float64, float32, float16, bfloat16, "
                   "float8_e4m3, float8_e5m2, int64, int32, int16, int8, uint8, bool, "
                   "complex64 and complex128",
                   text));
}

Device check_device(lua_State *L, State *state, int index, const char *name) {
  Device device = CPU;
  if (lua_isnoneornil(L, index)) return device;
  check(L, state, name, device_open(check_name(L, state, index, name, "device"), &device));
  return device;
}

void open_handles(lua_State *L, State *state) {
  static const luaL_Reg functions[] = {{"mark", mark},     {"keep", keep},   {"spare", spare},
                                       {"sweep", sweep},   {"share", share}, {"pin", pin},
                                       {"free", free_now}, {NULL, NULL}};
  static const luaL_Reg metamethods[] = {{"__eq", equal}, {NULL, NULL}};
  open_slots(L, state);
  add_functions(L, functions);
  lua_newtable(L);
  add_functions(L, metamethods);
  lua_pushvalue(L, -1);
  state->metatable = luaL_ref(L, LUA_REGISTRYINDEX);
  lua_setfield(L, -2, "metatable");
}
