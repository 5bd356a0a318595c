// Hands a call with complex numbers to its formula, in lua/neap/ops/complex.
#include "lua/binding.h"

int call_complex(lua_State *L, State *state, const char *name) {
  push_kept(L, state, KEPT_COMPLEX);
  lua_insert(L, 1);
  lua_pushstring(L, name);
  lua_insert(L, 2);
  lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
  return lua_gettop(L);
}

static void push_input(lua_State *L, State *state, const Call *call, int i) {
  if (call->in[i]) {
    push_handle(L, state)->tensor = tensor_retain(call->in[i]);
  } else if (call->op->flags & ELEMENTWISE) {
    lua_pushnumber(L, call->number[i]);
  } else if (i >= call->op->input.count - call->op->input.has_list) {
    lua_pushboolean(L, false);  // keeps its place in the list
  } else {
    lua_pushnil(L);
  }
}

void push_arguments(lua_State *L, State *state, const Call *call, bool are_inputs) {
  const struct Signature *names = are_inputs ? &call->op->input : &call->op->attr;
  int fixed = names->count - names->has_list, count = are_inputs ? call->inputs : call->attrs;
  if (!names->has_list) count = fixed;  // `infer` may have added more for the kernel
  for (int i = 0; i <= count; i++) {
    if (i == fixed && names->has_list) lua_newtable(L);
    if (i == count) break;
    if (are_inputs) push_input(L, state, call, i);
    if (!are_inputs) push_attr(L, state, call->op, (int)smaller(i, fixed), call->attr[i]);
    if (i >= fixed) lua_rawseti(L, -2, i - fixed + 1);
  }
}

static int run_protected(lua_State *L) {
  Call *call = lua_touserdata(L, 1);
  State *state = (State *)call->context;
  lua_settop(L, 0);
  luaL_checkstack(L, call->op->input.count + call->op->attr.count + 8, call->op->name);
  push_arguments(L, state, call, true);
  push_arguments(L, state, call, false);
  int count = call_complex(L, state, call->op->name);
  for (int k = 1; k <= count; k++)
    check(L, state, "neap", tape_refresh(&state->tape, check_tensor(L, state, k, "neap")));
  for (; call->outputs < count; call->outputs++) {
    Tensor *out = tensor_retain(to_handle(L, state, call->outputs + 1)->tensor);
    tensor_replace(&out->base, NULL);  // a formula's results have memory of their own
    call->out[call->outputs] = out;
    call->result[call->outputs] = out->array;
  }
  return 0;
}

// A formula may make a NaN and then mask it, and it is never done in half precision.
Error run_complex(Call *call) {
  State *state = (State *)call->context;
  Context *context = call->context;
  lua_State *L = state->thread;
  if (!lua_checkstack(L, 4)) return OUT_OF_HOST_MEMORY;
  uint64_t mark = state->serial;
  DType autocast = context->autocast;
  bool detects_nan = context->detects_nan;
  context->autocast = NO_DTYPE;
  context->detects_nan = false;
  Error error = lua_cpcall(L, run_protected, call) ? catch_error(L, state) : NULL;
  if (state->thread != L) switch_thread(L, state);
  context->autocast = autocast;
  context->detects_nan = detects_nan;
  free_handles(L, state, mark);
  return error;
}

// set_complex(fn): fn(name, ...) is to give what the primitive of that name would.
static int set_complex(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_settop(L, 1);
  pop_kept(L, enter(L), KEPT_COMPLEX);
  return 0;
}

const luaL_Reg complex_functions[] = {{"set_complex", set_complex}, {NULL, NULL}};
