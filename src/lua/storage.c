// What can be asked of the memory behind a tensor.
#include "lua/binding.h"

static const Tensor *tensor_at(lua_State *L, State *state, int index) {
  const Handle *handle = to_handle(L, state, index);
  return handle ? handle->tensor : NULL;
}

// memory_of(x) gives its storage's number, where x begins in that and how far it reaches, the
// storage's size (all three in elements), whether the storage has memory, and how many bytes
// past a multiple of 256 that starts, as borrowed memory may.
static int memory_of(lua_State *L) {
  const Tensor *x = check_tensor(L, enter(L), 1, "compile");
  if (x->examples) raise_error(L, enter(L), "compile", "a tensor of a vmap's examples outlasts it");
  const Storage *storage = x->storage;
  double size = dtype_size(x->array.dtype);
  lua_pushnumber(L, (double)storage->serial);
  lua_pushnumber(L, (double)(x->array.data - storage->data) / size);
  lua_pushnumber(L, (double)array_span(&x->array));
  lua_pushnumber(L, (double)storage->bytes / size);
  lua_pushboolean(L, !storage->trace);
  lua_pushnumber(L, storage->trace ? 0 : (double)((uintptr_t)storage->data % 256));
  return 6;
}

// layout(x) gives a string that differs if the device, dtype, shape or strides do, or whether x is
// a leaf, has a history or a hook, or has none. It gives nil for a freed tensor, or any other
// value.
static int layout(lua_State *L) {
  const Tensor *x = tensor_at(L, enter(L), 1);
  lua_pushnil(L);
  if (!x) return 1;
  const Array *a = &x->array;
  int64_t words[1 + 2 * MAX_DIMS];
  words[0] = tensor_device(x) | a->dtype << 8 | a->ndim << 16 | (!!x->origin + is_leaf(x)) << 24 |
             !!tape_hook(x) << 26 | !!x->examples << 27;
  for (int d = 0; d < a->ndim; d++) {
    words[1 + 2 * d] = a->shape[d];
    words[2 + 2 * d] = a->shape[d] == 1 ? 0 : a->stride[d];
  }
  lua_pushlstring(L, (const char *)words, (size_t)(1 + 2 * a->ndim) * sizeof *words);
  return 1;
}

// identity(x) gives two numbers that change if x comes to show other memory or to be another leaf.
static int identity(lua_State *L) {
  const Tensor *x = tensor_at(L, enter(L), 1);
  lua_pushnumber(L, x ? (double)x->storage->serial : 0);
  lua_pushnumber(L, x ? (double)tape_leaf_number(x) : 0);
  return 2;
}

// fingerprint(tensors, count) gives a string that changes if any of them comes to show other
// memory, or to have another history or hook.
static int fingerprint(lua_State *L) {
  State *state = enter(L);
  luaL_checktype(L, 1, LUA_TTABLE);
  int count = (int)luaL_checkinteger(L, 2);
  luaL_Buffer buffer;
  luaL_buffinit(L, &buffer);
  for (int i = 1; i <= count; i++) {
    lua_rawgeti(L, 1, i);
    const Tensor *x = tensor_at(L, state, -1), *base = x && x->base ? x->base : x;
    uint64_t words[] = {x ? x->storage->serial : 0,
                        base && base->origin ? node_of(base)->sequence : 0,
                        x ? (uint64_t)tape_hook(x) : 0};
    lua_pop(L, 1);
    luaL_addlstring(&buffer, (const char *)words, sizeof words);
  }
  luaL_pushresult(&buffer);
  return 1;
}

// version(x) counts the writes to its storage.
static int version(lua_State *L) {
  lua_pushnumber(L, (double)check_tensor(L, enter(L), 1, "compile")->storage->version);
  return 1;
}

// is_shared(x) says whether another tensor, or another library, sees its storage.
static int is_shared(lua_State *L) {
  const Storage *storage = check_tensor(L, enter(L), 1, "compile")->storage;
  lua_pushboolean(L, storage->references > 1 || storage->holders > 1);
  return 1;
}

// view_of(x, bytes, layout) gives a tensor with no history in the storage of x, which begins that
// many bytes after x does. `layout` has a dtype, a shape and a stride.
static int view_of(lua_State *L) {
  State *state = enter(L);
  luaL_checktype(L, 3, LUA_TTABLE);
  lua_settop(L, 3);
  Array a;
  read_layout(L, &a);
  Handle *handle = push_handle(L, state);
  const Tensor *x = check_tensor(L, state, 1, "compile");
  a.data = x->array.data + (int64_t)luaL_checknumber(L, 2);
  check(L, state, "compile", tensor_alias(x->storage, &a, &handle->tensor));
  return 1;
}

const luaL_Reg storage_functions[] = {
    {"memory_of", memory_of},     {"layout", layout},
    {"identity", identity},       {"version", version},
    {"is_shared", is_shared},     {"view_of", view_of},
    {"fingerprint", fingerprint}, {NULL, NULL},
};
