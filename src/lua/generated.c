// Eager calls on a device that has no kernels of its own. The compiler makes a program of a call,
// in lua/neap/compile/eager.lua, and later calls with the same layouts and numbers use it again.
#include <string.h>

#include "lua/binding.h"
#include "runtime/program.h"

// A slot starts at most so many bytes before its operand, so a program knows how that is aligned.
enum { ALIGNMENT = 64 };
enum { MOST_PLANS = 4096, MOST_OPERANDS = MAX_INPUTS + MAX_OUTPUTS };

// The inputs, and then the outputs. NULL for one that is absent or a number.
static const Array *operand(const Call *call, int i) {
  if (i >= call->inputs) return &call->result[i - call->inputs];
  return call->in[i] ? &call->in[i]->array : NULL;
}

static size_t excess(const Array *a) { return (uintptr_t)a->data % ALIGNMENT; }

// Operands that start at the same element share the slot of the first.
static int slot_of(const Call *call, int i) {
  const Array *a = operand(call, i);
  int slot = 0;
  for (const Array *b; slot < i; slot++) {
    if ((b = operand(call, slot)) && b->data == a->data && b->dtype == a->dtype) break;
  }
  return slot;
}

static void push_key(lua_State *L, const Call *call) {
  luaL_Buffer key;
  luaL_buffinit(L, &key);
  int head[] = {call->op->id, call->device, call->compute,
                call->inputs, call->attrs,  (int)call->context->matmul};
  luaL_addlstring(&key, (const char *)head, sizeof head);
  luaL_addlstring(&key, (const char *)call->attr, (size_t)call->attrs * sizeof(double));
  for (int i = 0; i < call->inputs + call->outputs; i++) {
    const Array *a = operand(call, i);
    int layout[] = {a ? slot_of(call, i) : -1, a ? (int)a->dtype : 0, a ? a->ndim : 0,
                    a ? (int)excess(a) : 0};
    luaL_addlstring(&key, (const char *)layout, sizeof layout);
    if (a) luaL_addlstring(&key, (const char *)a->shape, (size_t)a->ndim * sizeof(int64_t));
    if (a) luaL_addlstring(&key, (const char *)a->stride, (size_t)a->ndim * sizeof(int64_t));
    if (!a && call->op->flags & ELEMENTWISE)
      luaL_addlstring(&key, (const char *)&call->number[i], sizeof(double));
  }
  luaL_pushresult(&key);
}

static void set_views(lua_State *L, const Call *call, const char *key, int first, int count) {
  lua_createtable(L, count, 0);
  for (int i = first; i < first + count; i++) {
    const Array *a = operand(call, i);
    a ? lua_newtable(L) : lua_pushboolean(L, false);
    if (a) {
      double shape[MAX_DIMS], stride[MAX_DIMS];
      for (int d = 0; d < a->ndim; d++)
        shape[d] = (double)a->shape[d], stride[d] = (double)a->stride[d];
      set_numbers(L, "shape", a->ndim, shape);
      set_numbers(L, "stride", a->ndim, stride);
      set_string(L, "dtype", dtype_name(a->dtype));
      set_number(L, "offset", (double)excess(a) / dtype_size(a->dtype));
      set_number(L, "buffer", slot_of(call, i) + 1);
    }
    lua_rawseti(L, -2, i - first + 1);
  }
  lua_setfield(L, -2, key);
}

// Pushes a list of the call's program and the scratch bytes that it needs.
static void push_plan(lua_State *L, State *state, const Call *call) {
  if (state->plans % MOST_PLANS == 0) {
    lua_newtable(L);
    pop_kept(L, state, KEPT_PLANS);
    state->plans = 1;
  }
  push_kept(L, state, KEPT_PLANS);
  push_key(L, call);
  lua_pushvalue(L, -1);
  lua_rawget(L, -3);
  if (!lua_isnil(L, -1)) return;
  push_kept(L, state, KEPT_PLANNER);
  push_step(L, call);
  set_views(L, call, "inputs", 0, call->inputs);
  set_views(L, call, "outputs", call->inputs, call->outputs);
  lua_call(L, 1, 1);
  lua_pushvalue(L, -3);
  lua_pushvalue(L, -2);
  lua_rawset(L, -6);
  state->plans++;
}

typedef struct Attempt {
  const Call *call;
  Error error;
} Attempt;

static Error launch(const Call *call, Program *program, size_t bytes) {
  char *slots[MOST_OPERANDS + 1];
  int count = call->inputs + call->outputs;
  Storage *scratch = NULL;
  if (bytes > 0) TRY(storage_new(&call->context->heap, call->device, bytes, &scratch));
  for (int i = 0; i < count; i++) {
    const Array *a = operand(call, i);
    slots[i] = a && a->data ? a->data - excess(a) : NOWHERE;
  }
  slots[count] = scratch ? scratch->data : NOWHERE;
  Error error = program_launch(program, call->context, slots);
  storage_release(scratch);  // the next user of this memory is queued behind the launches
  return error;
}

static int run_protected(lua_State *L) {
  Attempt *attempt = lua_touserdata(L, 1);
  push_plan(L, (State *)attempt->call->context, attempt->call);
  lua_rawgeti(L, -1, 1);
  lua_rawgeti(L, -2, 2);
  attempt->error = launch(attempt->call, lua_touserdata(L, -2), (size_t)lua_tonumber(L, -1));
  return 0;
}

Error run_generated(Call *call) {
  State *state = (State *)call->context;
  lua_State *L = state->thread;
  Attempt attempt = {call};
  if (!lua_checkstack(L, 4)) return OUT_OF_HOST_MEMORY;
  return lua_cpcall(L, run_protected, &attempt) ? catch_error(L, state) : attempt.error;
}

// set_planner(fn): fn(step) is to give the list above.
static int set_planner(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_settop(L, 1);
  pop_kept(L, enter(L), KEPT_PLANNER);
  return 0;
}

const luaL_Reg generated_functions[] = {{"set_planner", set_planner}, {NULL, NULL}};
