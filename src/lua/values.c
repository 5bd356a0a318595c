// Elements between Lua values and tensors on the CPU.
#include <inttypes.h>

#include "core/element.h"
#include "lua/binding.h"

enum { MAX_TABLE = 1 << 26 };  // LuaJIT's tables hold about twice this

typedef struct Filler {
  lua_State *L;
  State *state;
  const Array *out;
  int64_t next;
  bool met_cdata;
} Filler;

// Follows first entries down from the value at index 1. Leaves the innermost on the stack.
static void measure(lua_State *L, State *state, Array *layout) {
  int64_t shape[MAX_DIMS];
  int ndim = 0;
  for (lua_pushvalue(L, 1); lua_istable(L, -1); lua_rawgeti(L, -1, 1), lua_remove(L, -2)) {
    if (ndim == MAX_DIMS)
      raise_error(L, state, "tensor", fail("tables nest over %d deep", MAX_DIMS));
    shape[ndim++] = (int64_t)lua_objlen(L, -1);
  }
  array_init(layout, lua_isboolean(L, -1) ? BOOL : FLOAT32, ndim, shape);
}

static Error fill_element(Filler *f) {
  int type = lua_type(f->L, -1);
  f->met_cdata = type == CDATA;
  if (type != LUA_TNUMBER && type != LUA_TBOOLEAN) {
    return fail("element %" PRId64 " is a %s, not a number%s", f->next + 1,
                lua_typename(f->L, type),
                to_handle(f->L, f->state, -1) ? "; join tensors with neap.stack" : "");
  }
  double value = type == LUA_TNUMBER ? lua_tonumber(f->L, -1) : lua_toboolean(f->L, -1);
  if (!dtype_holds(f->out->dtype, value)) {
    return fail("%.17g does not fit in %s", value, dtype_name(f->out->dtype));
  }
  write_double(f->out->data, f->out->dtype, f->next++, value);
  return NULL;
}

// Whether the table on top has only the keys 1 to `length`.
static bool is_list(lua_State *L, int64_t length) {
  int64_t keys = 0;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) keys++;
  return keys == length;
}

static Error fill(Filler *f, int dim) {
  if (dim == f->out->ndim) return fill_element(f);
  int64_t length = f->out->shape[dim];
  if (!lua_istable(f->L, -1) || (int64_t)lua_objlen(f->L, -1) != length) {
    return fail("the table is ragged: every list at depth %d must have %" PRId64 " entries",
                dim + 1, length);
  }
  if (!is_list(f->L, length))
    return fail("a table at depth %d has gaps or keys that are not positions", dim + 1);
  for (int i = 1; i <= length; i++) {
    lua_rawgeti(f->L, -1, i);
    TRY(fill(f, dim + 1));
    lua_pop(f->L, 1);
  }
  return NULL;
}

static int from_complex_table(lua_State *L, State *state) {
  lua_settop(L, 2);
  return call_complex(L, state, "from_table");
}

// from_table(nested, dtype)
static int from_table(lua_State *L) {
  State *state = enter(L);
  DType dtype = check_dtype(L, state, 2, "tensor");
  lua_settop(L, 2);
  Array layout;
  measure(L, state, &layout);
  if (dtype_is_complex(dtype)) return from_complex_table(L, state);
  if (dtype != NO_DTYPE) layout.dtype = dtype;
  Handle *handle = push_handle(L, state);
  Context *context = &state->tape.context;
  uint64_t trace = context->heap.trace;
  context->heap.trace = 0;
  Error error = tensor_new(&context->heap, CPU, &layout, &handle->tensor);
  context->heap.trace = trace;
  check(L, state, "tensor", error);
  lua_pushvalue(L, 1);
  Filler filler = {L, state, &handle->tensor->array};
  error = fill(&filler, 0);
  if (filler.met_cdata) return from_complex_table(L, state);
  check(L, state, "tensor", error);
  lua_pop(L, 1);
  if (trace) {  // each replay starts from a copy, which it may change
    Tensor *copy = NULL;
    check(L, state, "tensor", copy_as(context, handle->tensor, &layout, &copy));
    tensor_replace(&handle->tensor, copy);
  }
  return 1;
}

static void push_values(lua_State *L, const Array *a, int dim, int64_t offset) {
  if (dim < a->ndim) {
    lua_createtable(L, (int)a->shape[dim], 0);
    for (int i = 0; i < a->shape[dim]; i++) {
      push_values(L, a, dim + 1, offset + i * a->stride[dim]);
      lua_rawseti(L, -2, i + 1);
    }
  } else if (a->dtype == BOOL) {
    lua_pushboolean(L, (int)read_integer(a->data, BOOL, offset));
  } else {
    double value = read_double(a->data, a->dtype, offset);
    // LuaJIT keeps its type tags among the NaNs, so only the plain one may reach it.
    lua_pushnumber(L, value == value ? value : __builtin_nan(""));
  }
}

// to_table(x)
static int to_table(lua_State *L) {
  State *state = enter(L);
  Tensor *x = check_tensor(L, state, 1, "totable");
  check(L, state, "totable", tensor_check_readable(&state->tape.context.heap, x));
  if (!device_has_host_memory(tensor_device(x)))
    raise_error(L, state, "totable", "the tensor must be on the CPU");
  for (int d = 0; d < x->array.ndim; d++) {
    if (x->array.shape[d] <= MAX_TABLE) continue;
    raise_error(L, state, "totable",
                fail("shape %s is too large; a list holds 2^26 values", SHAPE(&x->array)));
  }
  if (dtype_is_complex(x->array.dtype)) return call_complex(L, state, "to_table");
  push_values(L, &x->array, 0, 0);
  return 1;
}

const luaL_Reg value_functions[] = {
    {"from_table", from_table}, {"to_table", to_table}, {NULL, NULL}};
