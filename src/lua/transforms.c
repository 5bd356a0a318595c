// What lua/neap/transforms is made of: batched tensors, and links in the gradient graph.
#include "lua/binding.h"

typedef struct Request {
  State *state;
  Call *call;
  uint32_t level;
} Request;

// The fields of `BatchedCall` in lua/neap/transforms/batch.lua.
static void push_description(lua_State *L, const Request *request) {
  const Call *call = request->call;
  lua_createtable(L, 0, 12);
  set_string(L, "name", call->op->name);
  set_string(L, "compute", dtype_name(call->compute));
  set_number(L, "level", request->level);
  unsigned flags = call->op->flags;
  set_string(L, "kind", flags & VIEW ? "view" : flags & ELEMENTWISE ? "elementwise" : "other");
  if (call->into) {
    push_handle(L, request->state)->tensor = tensor_retain(call->into);
    lua_setfield(L, -2, "into");
  }
  lua_createtable(L, call->outputs, 0);
  for (int k = 0; k < call->outputs; k++) {
    Array a = call->result[k];
    lua_createtable(L, 0, 3);
    set_string(L, "dtype", dtype_name(a.dtype));
    push_shape(L, &a);
    lua_setfield(L, -2, "shape");
    for (int d = 0; d < a.ndim; d++) a.shape[d] = a.stride[d];
    push_shape(L, &a);
    lua_setfield(L, -2, "stride");
    lua_rawseti(L, -2, k + 1);
  }
  lua_setfield(L, -2, "results");
}

static int batch_protected(lua_State *L) {
  const Request *request = lua_touserdata(L, 1);
  Call *call = request->call;
  const Op *op = call->op;
  luaL_checkstack(L, op->input.count + op->attr.count + call->outputs + 8, op->name);
  push_kept(L, request->state, KEPT_BATCHER);
  push_description(L, request);
  push_arguments(L, request->state, call, true);
  push_arguments(L, request->state, call, false);
  lua_call(L, 1 + op->input.count + op->attr.count, call->outputs);
  for (int k = 0; k < call->outputs; k++)
    call->out[k] = check_tensor(L, request->state, 2 + k, op->name);
  for (int k = 0; k < call->outputs; k++) tensor_retain(call->out[k]);
  return 0;
}

static Error run_batcher(Call *call, uint32_t level) {
  State *state = (State *)call->context;
  lua_State *L = state->thread;
  uint64_t mark = state->serial;
  if (!lua_checkstack(L, 4)) return OUT_OF_HOST_MEMORY;
  Request request = {state, call, level};
  Error error = lua_cpcall(L, batch_protected, &request) ? catch_error(L, state) : NULL;
  if (state->thread != L) switch_thread(L, state);
  free_handles(L, state, mark);
  return error;
}

// set_batcher(fn): fn(description, inputs..., attributes...) gives the outputs of each call that
// has a batched operand.
static int set_batcher(lua_State *L) {
  State *state = enter(L);
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_settop(L, 1);
  pop_kept(L, state, KEPT_BATCHER);
  state->tape.context.batch = run_batcher;
  return 0;
}

// batch(examples, level) gives a tensor that stands for each of them.
static int batch(lua_State *L) {
  State *state = enter(L);
  uint32_t level = (uint32_t)luaL_checknumber(L, 2);
  luaL_argcheck(L, level > 0 && state->tape.context.batch, 2, "no such level");
  Handle *handle = push_handle(L, state);
  check(L, state, "vmap", tensor_batch(check_tensor(L, state, 1, "vmap"), level, &handle->tensor));
  return 1;
}

// level(x) gives 0 for any value but a batched tensor.
static int level(lua_State *L) {
  const Handle *handle = to_handle(L, enter(L), 1);
  lua_pushnumber(L, handle && handle->tensor ? handle->tensor->level : 0);
  return 1;
}

// examples(x) undoes `batch`.
static int examples(lua_State *L) {
  State *state = enter(L);
  Handle *handle = push_handle(L, state);
  handle->tensor = tensor_retain(check_tensor(L, state, 1, "vmap")->examples);
  luaL_argcheck(L, handle->tensor, 1, "not batched");
  return 1;
}

// link(x, sources, rule) gives a tensor like x, whose gradient `rule` turns into those of the
// sources.
static int link(lua_State *L) {
  State *state = enter(L);
  const char *name = "gradients";
  luaL_checktype(L, 2, LUA_TTABLE);
  size_t count = lua_objlen(L, 2);
  luaL_argcheck(L, count >= 1 && count <= MAX_INPUTS, 2, "too few or too many");
  Handle *handle = push_handle(L, state);
  Tensor *sources[MAX_INPUTS];
  for (int i = 0; i < (int)count; i++) {
    lua_rawgeti(L, 2, i + 1);
    sources[i] = check_tensor(L, state, -1, name);
    lua_pop(L, 1);
  }
  check(L, state, name, tensor_twin(check_tensor(L, state, 1, name), &handle->tensor));
  int closure = keep_closure(L, state, 3);
  check(L, state, name, tape_link(&state->tape, handle->tensor, (int)count, sources, closure));
  return 1;
}

// ancestry(x, first) gives the two fields of `Ancestry`.
static int ancestry(lua_State *L) {
  State *state = enter(L);
  uint64_t first = (uint64_t)luaL_checknumber(L, 2);
  Ancestry found;
  check(L, state, "gradients",
        tape_ancestry(&state->tape, check_tensor(L, state, 1, "gradients"), first, &found));
  lua_pushboolean(L, found.has_first);
  lua_pushboolean(L, found.has_others);
  return 2;
}

const luaL_Reg transform_functions[] = {{"set_batcher", set_batcher},
                                        {"batch", batch},
                                        {"level", level},
                                        {"examples", examples},
                                        {"link", link},
                                        {"ancestry", ancestry},
                                        {NULL, NULL}};
