// Tensors whose values a Lua function, their keeper, supplies whenever an op needs them. It is
// called as keeper(need, dtype, phase) or keeper("store", whole); see lua/neap/base/absent.lua.
#include "ops/absent.h"

#include <stdlib.h>

#include "core/device.h"
#include "lua/binding.h"

typedef struct Keeper {
  State *state;
  int closure;
} Keeper;

typedef struct Request {
  Storage *storage;
  DType dtype;
  const char *need, *phase;
  Tensor *whole;  // to store; or else NULL, and then the answer
} Request;

static void dismiss(void *loan) {
  Keeper *keeper = loan;
  keeper->state->tape.host.forget_closure(keeper->state, keeper->closure);
  free(keeper);
}

static int ask_protected(lua_State *L) {
  Request *request = lua_touserdata(L, 1);
  const Keeper *keeper = request->storage->keeper.loan;
  State *state = keeper->state;
  push_closure(L, state, keeper->closure);
  lua_pushstring(L, request->need);
  if (request->whole) {
    push_handle(L, state)->tensor = tensor_retain(request->whole);
    lua_call(L, 2, 0);
    return 0;
  }
  lua_pushstring(L, dtype_name(request->dtype));
  lua_pushstring(L, request->phase);
  lua_call(L, 3, 2);
  request->storage->version += lua_toboolean(L, -1);
  request->whole = tensor_retain(check_tensor(L, state, -2, "distributed"));
  return 0;
}

// The keeper's ops are no part of the caller's graph, and its temporaries end with it.
static Error ask(State *state, Request *request) {
  Tape *tape = &state->tape;
  lua_State *L = state->thread;
  if (!lua_checkstack(L, 4)) return OUT_OF_HOST_MEMORY;
  uint64_t mark = state->serial;
  bool recording = tape->recording;
  DType autocast = tape->context.autocast;
  Region *region = tape->region;
  tape->recording = false;
  tape->context.autocast = NO_DTYPE;
  tape->region = NULL;
  Error error = lua_cpcall(L, ask_protected, request) ? catch_error(L, state) : NULL;
  tape->recording = recording;
  tape->context.autocast = autocast;
  tape->region = region;
  free_handles(L, state, mark);
  return error;
}

static Error fetch(Context *context, Storage *storage, DType dtype, Need need, Tensor **out) {
  const char *needs[] = {[TO_READ] = "read", [TO_EDIT] = "edit", [TO_OVERWRITE] = "overwrite"};
  const Tape *tape = (Tape *)context;
  const char *phase = tape->in_turn ? "backward" : tape->recording ? "forward" : "inference";
  Request request = {storage, dtype, needs[need], phase, NULL};
  TRY(ask((State *)context, &request));
  *out = request.whole;
  return NULL;
}

static Error store(Context *context, Storage *storage, Tensor *whole) {
  return ask((State *)context, &(Request){storage, whole->array.dtype, "store", NULL, whole});
}

// Gives the storage the function at index 1 as its keeper.
static Error entrust(lua_State *L, State *state, Storage *storage) {
  int closure = keep_closure(L, state, 1);
  Keeper *keeper = malloc(sizeof *keeper);
  if (!keeper) return OUT_OF_HOST_MEMORY;
  *keeper = (Keeper){state, closure};
  Error error = storage_vacate(storage, (Lender){dismiss, keeper});
  if (error) dismiss(keeper);
  return error;
}

// vacate(keeper, x) frees the memory of x and of all its views, and says whether it could.
static int vacate(lua_State *L) {
  State *state = enter(L);
  lua_pushboolean(L, !entrust(L, state, check_tensor(L, state, 2, "distributed")->storage));
  return 1;
}

// absent(keeper, device, layout) gives a new tensor that never had memory.
static int absent(lua_State *L) {
  State *state = enter(L);
  Device device = check_device(L, state, 2, "distributed");
  luaL_checktype(L, 3, LUA_TTABLE);
  lua_settop(L, 3);
  Array layout;
  read_layout(L, &layout);
  Handle *handle = push_handle(L, state);
  Heap *heap = &state->tape.context.heap;
  uint64_t trace = heap->trace;
  heap->trace = ABSENT_TRACE;
  Error error = tensor_new(heap, device, &layout, &handle->tensor);
  heap->trace = trace;
  check(L, state, "distributed", error ? error : entrust(L, state, handle->tensor->storage));
  return 1;
}

// keeper(x) gives nil unless x is absent.
static int keeper_of(lua_State *L) {
  State *state = enter(L);
  const Tensor *x = check_tensor(L, state, 1, "distributed");
  push_closure(L, state, is_absent(x) ? ((Keeper *)x->storage->keeper.loan)->closure : 0);
  return 1;
}

// await_tensor(x) has the current stream wait now for the work that writes x. At its first use, it
// would also wait for whatever had been queued behind that.
static int await_tensor(lua_State *L) {
  State *state = enter(L);
  Storage *storage = check_tensor(L, state, 1, "distributed")->storage;
  if (storage->trace || !device_has_streams(storage->device)) return 0;
  check(L, state, "distributed", storage_use(storage, state->tape.context.heap.stream));
  return 0;
}

void open_absent(lua_State *L, State *state) {
  static const luaL_Reg functions[] = {{"vacate", vacate},
                                       {"absent", absent},
                                       {"keeper", keeper_of},
                                       {"await_tensor", await_tensor},
                                       {NULL, NULL}};
  state->tape.context.fetch = fetch;
  state->tape.context.store = store;
  add_functions(L, functions);
}
