// Makes a Lua function of every op record. It takes the inputs, then the attributes; a list is a
// table, or for attributes also separate numbers.
#include <string.h>

#include "lua/binding.h"
#include "ops/quantized.h"

typedef struct Reader {
  lua_State *L;
  State *state;
  Call *call;
  const char *name;
  int next;  // the argument to read
  bool needs_lua;
} Reader;

_Noreturn static void refuse(const Reader *r, int index, const char *what, const char *wanted) {
  raise_error(r->L, r->state, r->name,
              fail("%s must be %s, not %s", what, wanted, luaL_typename(r->L, index)));
}

static void read_input(Reader *r, int index, int named) {
  Call *call = r->call;
  const Op *op = call->op;
  const Handle *handle = to_handle(r->L, r->state, index);
  bool is_listed = op->input.has_list && named == op->input.count - 1;
  if (handle) {
    if (!handle->tensor) check_tensor(r->L, r->state, index, r->name);
  } else if (op->flags & ELEMENTWISE) {
    int type = lua_type(r->L, index);
    bool is_sparse = type == LUA_TTABLE && luaL_getmetafield(r->L, index, "is_sparse");
    if (is_sparse) lua_pop(r->L, 1);
    r->needs_lua |= type == CDATA || is_sparse;
    if (type != LUA_TNUMBER && type != LUA_TBOOLEAN && type != CDATA && !is_sparse)
      refuse(r, index, "each operand", "a tensor or a number");
    call->number[named] =
        type == LUA_TNUMBER ? lua_tonumber(r->L, index) : lua_toboolean(r->L, index);
  } else if (lua_toboolean(r->L, index) || !(is_listed || op->input.marked >> named & 1)) {
    refuse(r, index, is_listed ? "each entry" : op->input.names[named], "a tensor");
  }
  call->given[call->inputs++] = handle ? handle->tensor : NULL;
}

static double read_attr(const Reader *r, int index, int named) {
  const struct Signature *attr = &r->call->op->attr;
  const char *name = attr->names[named];
  if (attr->marked >> named & 1) return lua_toboolean(r->L, index);
  if (strcmp(name, "dtype") == 0) return check_dtype(r->L, r->state, index, r->name);
  if (strcmp(name, "device") == 0) return check_device(r->L, r->state, index, r->name);
  bool is_listed = attr->has_list && named == attr->count - 1;
  if (lua_type(r->L, index) != LUA_TNUMBER)
    refuse(r, index, name, is_listed ? "numbers" : "a number");
  return lua_tonumber(r->L, index);
}

static void check_room(const Reader *r, int used, size_t more, int limit) {
  if (more <= (size_t)(limit - used)) return;
  raise_error(r->L, r->state, r->name,
              fail("a list of %zu is too long; the limit is %d", more, limit - used));
}

static void read_inputs(Reader *r) {
  const struct Signature *input = &r->call->op->input;
  int fixed = input->count - input->has_list;
  for (int i = 0; i < fixed; i++) read_input(r, r->next++, i);
  if (!input->has_list) return;
  int list = r->next++;
  if (!lua_istable(r->L, list)) refuse(r, list, input->names[fixed], "a list of tensors");
  size_t count = lua_objlen(r->L, list);
  check_room(r, fixed, count, MAX_INPUTS);
  for (int i = 1; i <= (int)count; i++) {
    lua_rawgeti(r->L, list, i);
    read_input(r, -1, fixed);
    lua_pop(r->L, 1);
  }
}

static void read_attrs(Reader *r, int top) {
  Call *call = r->call;
  int fixed = call->op->attr.count - call->op->attr.has_list;
  for (int i = 0; i < fixed; i++) call->attr[call->attrs++] = read_attr(r, r->next++, i);
  if (!call->op->attr.has_list || (r->next == top && lua_isnil(r->L, top))) return;
  if (r->next <= top && lua_istable(r->L, r->next)) {
    size_t count = lua_objlen(r->L, r->next);
    check_room(r, fixed, count, MAX_ATTRS);
    for (int i = 1; i <= (int)count; i++) {
      lua_rawgeti(r->L, r->next, i);
      call->attr[call->attrs++] = read_attr(r, -1, fixed);
      lua_pop(r->L, 1);
    }
    r->next++;
    return;
  }
  check_room(r, fixed, (size_t)larger(top - r->next + 1, 0), MAX_ATTRS);
  while (r->next <= top) call->attr[call->attrs++] = read_attr(r, r->next++, fixed);
}

// Reads the arguments from `first` on. Returns the op's name, or NULL if an operand is a complex
// number or a sparse matrix, which only Lua can read.
static const char *read_call(lua_State *L, State *state, Call *call, int first) {
  call_init(call, &state->tape.context, *(Op **)lua_touserdata(L, lua_upvalueindex(2)));
  Reader reader = {L, state, call, call->op->name, first};
  int top = lua_gettop(L);
  read_inputs(&reader);
  if (call->op->attr.count) read_attrs(&reader, top);
  for (int i = reader.next; i <= top; i++) {
    if (lua_isnil(L, i)) continue;
    if (lua_istable(L, i) && i == reader.next) {  // {} is "no options"
      lua_pushnil(L);
      if (!lua_next(L, i)) continue;
      if (lua_type(L, -2) == LUA_TSTRING) {
        raise_error(L, state, reader.name,
                    fail("unknown option '%.40s'; it takes none", lua_tostring(L, -2)));
      }
    }
    raise_error(L, state, reader.name, fail("argument %d is one too many", i));
  }
  return reader.needs_lua ? NULL : reader.name;
}

static int call_with_numbers(lua_State *L, State *state, const Op *op, bool is_in_place) {
  lua_pushboolean(L, is_in_place);
  lua_insert(L, 1);
  lua_pushstring(L, op->name);
  lua_insert(L, 1);
  return call_complex(L, state, "with_numbers");
}

static int call_op(lua_State *L) {
  State *state = enter(L);
  Call call;
  const char *name = read_call(L, state, &call, 1);
  if (!name) return call_with_numbers(L, state, call.op, false);
  const struct Signature *output = &call.op->output;
  // A list of outputs has one for each entry of the list of attributes.
  int outputs = output->has_list ? call.attrs - call.op->attr.count + 1 : output->count;
  Handle *handles[MAX_ATTRS];
  if (outputs > 8) luaL_checkstack(L, outputs + 8, name);
  for (int k = 0; k < outputs; k++) handles[k] = push_handle(L, state);
  check(L, state, name, apply(&call));
  for (int k = 0; k < outputs && k < call.outputs; k++) handles[k]->tensor = call.out[k];
  lua_pop(L, outputs - call.outputs);  // the last may be left out
  return call.outputs;
}

// The first argument is the destination, and but for `copy` also the first input.
static int call_in_place(lua_State *L) {
  State *state = enter(L);
  const Op *op = *(Op **)lua_touserdata(L, lua_upvalueindex(2));
  Call call;
  const char *name = read_call(L, state, &call, op == known_ops.copy ? 2 : 1);
  if (!name) return call_with_numbers(L, state, op, true);
  call.into = check_tensor(L, state, 1, name);
  check(L, state, name, tape_write(&call));
  tensor_release(call.out[0]);
  lua_settop(L, 1);
  return 1;
}

// Lua gives unary minus its operand twice.
static int negate(lua_State *L) {
  lua_settop(L, 1);
  return call_op(L);
}

static void push_op(lua_State *L, Op *op, lua_CFunction function) {
  lua_pushvalue(L, 1);
  *(Op **)lua_newuserdata(L, sizeof(Op *)) = op;
  lua_pushcclosure(L, function, 2);
}

// variant(name) gives the number by which an op's kernel knows it.
static int variant(lua_State *L) {
  const Op *op = op_find(luaL_checkstring(L, 1));
  if (op) lua_pushinteger(L, op->variant);
  return op != NULL;
}

// weight_types() gives, by name, each type's number and the values and bytes of its block.
static int list_weight_types(lua_State *L) {
  lua_newtable(L);
  for (int id = 0; id < WEIGHT_TYPES; id++) {
    lua_newtable(L);
    set_number(L, "id", id);
    set_number(L, "values", weight_types[id].values);
    set_number(L, "bytes", weight_types[id].bytes);
    lua_setfield(L, -2, weight_types[id].name);
  }
  return 1;
}

void open_ops(lua_State *L) {
  lua_createtable(L, 0, op_count());
  lua_newtable(L);
  for (int id = 0; id < op_count(); id++) {
    Op *op = op_at(id);
    push_op(L, op, call_op);
    lua_setfield(L, -3, op->name);
    if (!(op->flags & ELEMENTWISE) || op == known_ops.full) continue;
    push_op(L, op, call_in_place);
    lua_setfield(L, -2, op->name);
  }
  lua_setfield(L, -3, "in_place");
  lua_setfield(L, -2, "ops");
  push_op(L, op_find("neg"), negate);
  lua_setfield(L, -2, "negate");
  lua_pushcfunction(L, variant);
  lua_setfield(L, -2, "variant");
  lua_pushcfunction(L, list_weight_types);
  lua_setfield(L, -2, "weight_types");
}
