// What can be asked of a tensor without reading its elements.
#include "core/device.h"
#include "lua/binding.h"

static int shape(lua_State *L) {
  push_shape(L, &check_tensor(L, enter(L), 1, "shape")->array);
  return 1;
}

static int strides(lua_State *L) {
  Array a = check_tensor(L, enter(L), 1, "stride")->array;
  for (int d = 0; d < a.ndim; d++) a.shape[d] = a.stride[d];
  push_shape(L, &a);
  return 1;
}

static int ndim(lua_State *L) {
  lua_pushinteger(L, check_tensor(L, enter(L), 1, "ndim")->array.ndim);
  return 1;
}

static int numel(lua_State *L) {
  lua_pushnumber(L, (double)array_count(&check_tensor(L, enter(L), 1, "numel")->array));
  return 1;
}

static int dtype(lua_State *L) {
  lua_pushstring(L, dtype_name(check_tensor(L, enter(L), 1, "dtype")->array.dtype));
  return 1;
}

static int device(lua_State *L) {
  lua_pushstring(L, device_name(tensor_device(check_tensor(L, enter(L), 1, "device"))));
  return 1;
}

static int is_contiguous(lua_State *L) {
  lua_pushboolean(L, array_is_contiguous(&check_tensor(L, enter(L), 1, "is_contiguous")->array));
  return 1;
}

static int detach(lua_State *L) {
  State *state = enter(L);
  Handle *handle = push_handle(L, state);
  lua_insert(L, 1);
  const Tensor *x = check_tensor(L, state, 2, "detach");
  check(L, state, "detach", tensor_detach(x, &handle->tensor));
  lua_settop(L, 1);
  return 1;
}

// set_data(x, y): the handle of x comes to hold what that of y does. Views of x keep the old data.
static int set_data(lua_State *L) {
  State *state = enter(L);
  check_tensor(L, state, 1, "to");
  tensor_replace(&to_handle(L, state, 1)->tensor, tensor_retain(check_tensor(L, state, 2, "to")));
  return 0;
}

const luaL_Reg tensor_functions[] = {
    {"shape", shape},   {"strides", strides},   {"ndim", ndim},
    {"numel", numel},   {"dtype", dtype},       {"device", device},
    {"detach", detach}, {"set_data", set_data}, {"is_contiguous", is_contiguous},
    {NULL, NULL},
};
