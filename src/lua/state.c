// Opens the module `neap.core`, and answers what the core asks of its host.
#include <limits.h>
#include <malloc.h>
#include <stdlib.h>

#include "core/device.h"
#include "lua/binding.h"
#include "runtime/job.h"

static atomic_int open_states;

void push_kept(lua_State *L, State *state, int place) {
  lua_pushvalue(state->store, place);
  lua_xmove(state->store, L, 1);
}

void pop_kept(lua_State *L, State *state, int place) {
  lua_xmove(L, state->store, 1);
  lua_replace(state->store, place);
}

// Each coroutine has its own modes, and starts with the defaults.
void switch_thread(lua_State *L, State *state) {
  Tape *tape = &state->tape;
  push_kept(L, state, KEPT_MODES);
  push_kept(L, state, KEPT_THREAD);
  lua_pushinteger(L, tape->context.heap.stream << 8 | tape->context.autocast << 2 |
                         tape->context.detects_nan << 1 | tape->recording);
  lua_rawset(L, -3);
  lua_pushthread(L);
  lua_rawget(L, -2);
  int modes = lua_isnil(L, -1) ? NO_DTYPE << 2 | 1 : (int)lua_tointeger(L, -1);
  lua_pop(L, 2);
  tape->context.heap.stream = modes >> 8;
  tape->context.autocast = (DType)(modes >> 2 & 63);
  tape->context.detects_nan = modes >> 1 & 1;
  tape->recording = modes & 1;
  lua_pushthread(L);
  pop_kept(L, state, KEPT_THREAD);
  state->thread = L;
}

static int full_collection(lua_State *L) { return lua_gc(L, LUA_GCCOLLECT, 0); }

// The core cannot be jumped through, so an error in someone's finalizer is dropped.
static void collect(Heap *heap) {
  State *state = (State *)heap;
  lua_State *L = state->thread;
  if (lua_checkstack(L, 8) && lua_cpcall(L, full_collection, NULL)) lua_pop(L, 1);
  if (state->thread != L) switch_thread(L, state);
}

int keep_closure(lua_State *L, State *state, int index) {
  luaL_checktype(L, index, LUA_TFUNCTION);
  state->last_closure = state->last_closure % INT_MAX + 1;
  push_kept(L, state, KEPT_CLOSURES);
  lua_pushvalue(L, index);
  lua_rawseti(L, -2, state->last_closure);
  lua_pop(L, 1);
  return state->last_closure;
}

void push_closure(lua_State *L, State *state, int closure) {
  push_kept(L, state, KEPT_CLOSURES);
  lua_rawgeti(L, -1, closure);
  lua_remove(L, -2);
}

static void forget_closure(void *self, int closure) {
  lua_State *store = ((State *)self)->store;
  lua_pushnil(store);
  lua_rawseti(store, KEPT_CLOSURES, closure);
}

// The handles that the closure makes are the user's, so the running rule's scope must pass them by.
static Error run_closure(void *self, int closure) {
  State *state = self;
  lua_State *L = state->thread;
  uint64_t mark = state->serial;
  push_closure(L, state, closure);
  Error error = lua_pcall(L, 0, 0, 0) ? catch_error(L, state) : NULL;
  if (state->thread != L) switch_thread(L, state);
  spare_handles(state, mark);
  return error;
}

// The closure gives a tensor like the one that it gets.
static int run_hook_protected(lua_State *L) {
  State *state = lua_touserdata(L, 2);
  Tensor **grad = lua_touserdata(L, 3);
  lua_settop(L, 1);
  push_handle(L, state)->tensor = tensor_retain(*grad);
  lua_call(L, 1, 1);
  if (state->thread != L) switch_thread(L, state);
  Tensor *result = check_tensor(L, state, -1, "backward");
  check(L, state, "backward", tape_refresh(&state->tape, result));
  tensor_replace(grad, tensor_retain(result));
  return 0;
}

static Error run_hook(void *self, int closure, Tensor **grad) {
  State *state = self;
  lua_State *L = state->thread;
  uint64_t mark = state->serial;
  lua_pushcfunction(L, run_hook_protected);
  push_closure(L, state, closure);
  lua_pushlightuserdata(L, state);
  lua_pushlightuserdata(L, grad);
  Error error = lua_pcall(L, 3, 0, 0) ? catch_error(L, state) : NULL;
  if (state->thread != L) switch_thread(L, state);
  spare_handles(state, mark);
  return error;
}

// Freeing a GPU's memory waits for all its work, which would upset another state's capture of a
// graph, and could wait for ever on another rank.
static void return_memory(bool is_last_state) {
  int devices = is_last_state && job_ranks()->size == 0 ? MAX_DEVICES : CPU + 1;
  for (int device = CPU; device < devices; device++) {
    if (device_is_open((Device)device)) allocator_trim((Device)device);
  }
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

static int close_state(lua_State *L) {
  State *state = lua_touserdata(L, 1);
  close_slots(state);
  spares_close(&state->tape.context.heap.spares);
  for (int id = 0; id < MAX_OPS; id++) free(state->formulas[id]);
  return_memory(--open_states == 0);
  return 0;
}

void add_functions(lua_State *L, const luaL_Reg *functions) {
  for (; functions->name; functions++) {
    lua_pushvalue(L, 1);
    lua_pushcclosure(L, functions->func, 1);
    lua_setfield(L, -2, functions->name);
  }
}

void push_weak_table(lua_State *L, const char *mode) {
  lua_newtable(L);
  lua_newtable(L);
  lua_pushstring(L, mode);
  lua_setfield(L, -2, "__mode");
  lua_setmetatable(L, -2);
}

// Leaves the state at index 1. The registry keeps it, and its store, until Lua closes.
static State *new_state(lua_State *L) {
  lua_settop(L, 0);
  State *state = lua_newuserdata(L, sizeof *state);
  *state = (State){.thread = L};
  tape_init(&state->tape,
            (Host){state, run_rule, run_closure, run_hook, forget_closure, touch_leaf});
  state->tape.context.heap.collect = collect;
  state->tape.context.run_complex = run_complex;
  state->tape.context.generate = run_generated;
  lua_newtable(L);
  lua_pushcfunction(L, close_state);
  lua_setfield(L, -2, "__gc");
  lua_setmetatable(L, 1);
  open_states++;
  lua_pushvalue(L, 1);
  state->store = lua_newthread(L);
  lua_rawset(L, LUA_REGISTRYINDEX);

  lua_pushthread(L);
  push_weak_table(L, "k");
  lua_newtable(L);
  lua_newtable(L);
  push_weak_table(L, "k");
  lua_pushnil(L);
  lua_pushvalue(L, 1);
  lua_pushcclosure(L, run_rule_protected, 1);
  for (int place = KEPT_RUN_RULE; place < KEPT_COUNT; place++) lua_pushnil(L);
  lua_xmove(L, state->store, KEPT_COUNT);
  return state;
}

__attribute__((visibility("default"))) int luaopen_neap_core(lua_State *L) {
  State *state = new_state(L);
  Device device = CPU;
  check(L, state, "neap", device_open("cpu", &device));
  lua_newtable(L);
  open_handles(L, state);
  open_ops(L);
  open_absent(L, state);
  add_functions(L, error_functions);
  add_functions(L, interrupt_functions);
  add_functions(L, output_functions);
  add_functions(L, tensor_functions);
  add_functions(L, value_functions);
  add_functions(L, complex_functions);
  add_functions(L, generated_functions);
  add_functions(L, gradient_functions);
  add_functions(L, rule_functions);
  add_functions(L, transform_functions);
  add_functions(L, device_functions);
  add_functions(L, stream_functions);
  add_functions(L, trace_functions);
  add_functions(L, storage_functions);
  add_functions(L, program_functions);
  add_functions(L, profile_functions);
  add_functions(L, file_functions);
  add_functions(L, image_functions);
  add_functions(L, exchange_functions);
  add_functions(L, json_functions);
  add_functions(L, bpe_functions);
  add_functions(L, job_functions);
  return 1;
}
