// Memory that crosses to and from the host. Addresses are Lua numbers.
#include "io/exchange.h"

#include "lua/binding.h"

static void *check_address(lua_State *L, int index) {
  return (void *)(uintptr_t)luaL_checknumber(L, index);  // NOLINT(performance-no-int-to-ptr)
}

static Tensor *check_readable(lua_State *L, State *state, const char *name) {
  Tensor *x = check_tensor(L, state, 1, name);
  check(L, state, name, tensor_check_readable(&state->tape.context.heap, x));
  return x;
}

// A recording would keep the address, and not the values.
static Heap *check_untraced(lua_State *L, State *state, const char *name) {
  Heap *heap = &state->tape.context.heap;
  if (!heap->trace) return heap;
  raise_error(L, state, name, "a function given to compile cannot do this; pass it the tensor");
}

// address(x)
static int address(lua_State *L) {
  Tensor *x = check_readable(L, enter(L), "data_ptr");
  lua_pushnumber(L, (double)(uintptr_t)x->array.data);
  return 1;
}

// borrow(address, layout)
static int borrow(lua_State *L) {
  State *state = enter(L);
  Heap *heap = check_untraced(L, state, "from_pointer");
  luaL_checktype(L, 2, LUA_TTABLE);
  lua_settop(L, 2);
  Array given, a;
  read_layout(L, &given);
  array_init(&a, given.dtype, given.ndim, given.shape);
  a.data = check_address(L, 1);
  Handle *handle = push_handle(L, state);
  check(L, state, "from_pointer", tensor_borrow(heap, CPU, &a, (Lender){0}, &handle->tensor));
  return 1;
}

// to_pack(x)
static int to_pack(lua_State *L) {
  State *state = enter(L);
  Pack *pack = NULL;
  check(L, state, "to_dlpack", tensor_to_pack(check_readable(L, state, "to_dlpack"), &pack));
  lua_pushnumber(L, (double)(uintptr_t)pack);
  return 1;
}

// from_pack(address) also says whether the memory is borrowed.
static int from_pack(lua_State *L) {
  State *state = enter(L);
  Heap *heap = check_untraced(L, state, "from_dlpack");
  Pack *pack = check_address(L, 1);
  Handle *handle = push_handle(L, state);
  check(L, state, "from_dlpack", tensor_from_pack(heap, pack, &handle->tensor));
  lua_pushboolean(L, handle->tensor->storage->is_borrowed);
  return 2;
}

const luaL_Reg exchange_functions[] = {{"address", address},
                                       {"borrow", borrow},
                                       {"to_pack", to_pack},
                                       {"from_pack", from_pack},
                                       {NULL, NULL}};
