// Runs the gradient rules, which are Lua functions. A rule's parameters say by their names what
// it needs, and so what the forward pass must save; lua/neap/ops/rule.lua lists the names.
#include <stdlib.h>
#include <string.h>

#include "core/device.h"
#include "lua/binding.h"

typedef enum Kind {
  UPSTREAM,
  UPSTREAMS,
  WANTED,
  INPUT,
  OUTPUT,
  ATTR,
  SHAPE_OF,
  DTYPE_OF,
  DEVICE_OF
} Kind;

enum { MAX_PARAMETERS = 16 };

// An op has a formula for each named input, or one for all of them, at ALL_INPUTS.
typedef struct Formula {
  bool exists;
  int count;
  struct Parameter {
    Kind kind;
    int index;
  } parameters[MAX_PARAMETERS];
} Formula;

static int formula_key(const Op *op, int which) { return op->id * (ALL_INPUTS + 1) + which + 1; }

static int find_name(const struct Signature *signature, const char *name, const char *suffix) {
  for (int i = 0; i < signature->count; i++) {
    size_t length = strlen(signature->names[i]);
    if (strncmp(name, signature->names[i], length) == 0 && strcmp(name + length, suffix) == 0)
      return i;
  }
  return -1;
}

static bool resolve(const Op *op, const char *name, struct Parameter *out) {
  const int found[] = {
      [UPSTREAM] = strcmp(name, "g") == 0 ? 0 : -1,
      [UPSTREAMS] = strcmp(name, "gs") == 0 ? 0 : -1,
      [WANTED] = strcmp(name, "wanted") == 0 ? 0 : -1,
      [INPUT] = find_name(&op->input, name, ""),
      [OUTPUT] = find_name(&op->output, name, ""),
      [ATTR] = find_name(&op->attr, name, ""),
      [SHAPE_OF] = find_name(&op->input, name, "_shape"),
      [DTYPE_OF] = find_name(&op->input, name, "_dtype"),
      [DEVICE_OF] = find_name(&op->input, name, "_device"),
  };
  for (int kind = UPSTREAM; kind <= DEVICE_OF; kind++) {
    *out = (struct Parameter){(Kind)kind, found[kind]};
    if (found[kind] >= 0) return true;
  }
  return false;
}

static Op *check_op(lua_State *L) {
  Op *op = op_find(luaL_checkstring(L, 1));
  if (!op) luaL_argerror(L, 1, "not an op");
  return op;
}

// set_rule(op, input or nil for all, function, parameter names...)
static int set_rule(lua_State *L) {
  State *state = enter(L);
  const Op *op = check_op(L);
  int which = (int)luaL_optinteger(L, 2, ALL_INPUTS + 1) - 1;
  Formula formula = {true, lua_gettop(L) - 3, {{UPSTREAM, 0}}};
  luaL_checktype(L, 3, LUA_TFUNCTION);
  luaL_argcheck(L, which >= 0 && which <= ALL_INPUTS && formula.count <= MAX_PARAMETERS, 2,
                "out of range");
  unsigned saves = 0;
  for (int i = 0; i < formula.count; i++) {
    struct Parameter *p = &formula.parameters[i];
    if (!resolve(op, luaL_checkstring(L, 4 + i), p)) {
      raise_error(L, state, op->name,
                  fail("its rule asks for the unknown '%s'", lua_tostring(L, 4 + i)));
    }
    if (p->kind == INPUT || p->kind == OUTPUT)
      saves |= 1U << (p->index + (p->kind == OUTPUT) * SAVED_OUTPUT);
  }
  push_kept(L, state, KEPT_RULES);
  lua_pushvalue(L, 3);
  lua_rawseti(L, -2, formula_key(op, which));
  Formula **formulas = &state->formulas[op->id];
  if (!*formulas) *formulas = calloc(ALL_INPUTS + 1, sizeof formula);
  if (!*formulas) raise_error(L, state, op->name, OUT_OF_HOST_MEMORY);
  (*formulas)[which] = formula;
  tape_set_rule(&state->tape, op, which, saves);
  return 0;
}

// is_constant(op) gives whether its record says that no gradient flows through it.
static int is_constant(lua_State *L) {
  lua_pushboolean(L, op_is_constant(check_op(L)));
  return 1;
}

static void push_saved(lua_State *L, State *state, const Turn *turn, int slot) {
  check(L, state, "backward", node_unpack(turn->node, slot, &push_handle(L, state)->tensor));
}

void push_attr(lua_State *L, State *state, const Op *op, int named, double value) {
  const struct Signature *attr = &op->attr;
  if (attr->marked >> named & 1) {
    lua_pushboolean(L, value != 0);
  } else if (strcmp(attr->names[named], "dtype") == 0) {
    lua_pushstring(L, value == NO_DTYPE ? NULL : dtype_name((DType)value));
  } else if (strcmp(attr->names[named], "device") == 0) {
    lua_pushstring(L, device_name((Device)value));
  } else if (strcmp(attr->names[named], "closure") == 0) {
    push_closure(L, state, (int)value);
  } else {
    lua_pushnumber(L, value);
  }
}

static void push_about_input(lua_State *L, State *state, const Turn *turn, Kind kind, int i) {
  const Edge *edge = &turn->edges[i];
  if (!edge->is_tensor && kind == INPUT && turn->op->flags & ELEMENTWISE) {
    lua_pushnumber(L, edge->number);
  } else if (!edge->is_tensor) {
    lua_pushnil(L);
  } else if (kind == INPUT) {
    push_saved(L, state, turn, i);
  } else if (kind == SHAPE_OF) {
    push_shape(L, &edge->layout);
  } else {
    lua_pushstring(L,
                   kind == DTYPE_OF ? dtype_name(edge->layout.dtype) : device_name(edge->device));
  }
}

static void push_entry(lua_State *L, State *state, const Turn *turn, struct Parameter p, int i) {
  switch (p.kind) {
    case UPSTREAM:
    case UPSTREAMS:
      if (turn->upstream[i]) {
        push_handle(L, state)->tensor = tensor_retain(turn->upstream[i]);
      } else {
        lua_pushboolean(L, false);
      }
      break;
    case WANTED: lua_pushboolean(L, turn->wanted[i]); break;
    case OUTPUT: push_saved(L, state, turn, turn->inputs + i); break;
    case ATTR: push_attr(L, state, turn->op, p.index, turn->attr[i]); break;
    default: push_about_input(L, state, turn, p.kind, i);
  }
}

// Where the parameter's entries end if it is a list, or else -1.
static int list_end(const Turn *turn, struct Parameter p) {
  const Op *op = turn->op;
  switch (p.kind) {
    case UPSTREAM:
    case OUTPUT: return -1;
    case UPSTREAMS: return turn->outputs;
    case WANTED: return turn->inputs;
    case ATTR: return op->attr.has_list && p.index == op->attr.count - 1 ? turn->attrs : -1;
    default: return op->input.has_list && p.index == op->input.count - 1 ? turn->inputs : -1;
  }
}

// Takes the results as the gradients of `count` inputs from `first` on.
static void run_formula(lua_State *L, State *state, Turn *turn, int which, int first, int count) {
  const Op *op = turn->op;
  const Formula *formula = &state->formulas[op->id][which];
  if (!formula->exists) {
    raise_error(L, state, "backward",
                fail("%s has no gradient for %s", op->name, op->input.names[which]));
  }
  luaL_checkstack(L, MAX_PARAMETERS + count + 8, op->name);
  push_kept(L, state, KEPT_RULES);
  lua_rawgeti(L, -1, formula_key(op, which));
  for (const struct Parameter *p = formula->parameters; p < formula->parameters + formula->count;
       p++) {
    int end = list_end(turn, *p);
    if (end < 0) push_entry(L, state, turn, *p, p->index);
    if (end >= 0) lua_createtable(L, end - p->index, 0);
    for (int i = p->index; i < end; i++) {
      push_entry(L, state, turn, *p, i);
      lua_rawseti(L, -2, i - p->index + 1);
    }
  }
  lua_call(L, formula->count, count);
  enter(L);
  for (int i = 0; i < count; i++) {
    if (!turn->wanted[first + i] || !lua_toboolean(L, i - count)) continue;
    Tensor *grad = check_tensor(L, state, i - count, "backward");
    check(L, state, "backward", tape_refresh(&state->tape, grad));
    turn->grads[first + i] = tensor_retain(grad);
  }
  lua_pop(L, count + 1);
}

int run_rule_protected(lua_State *L) {
  State *state = enter(L);
  Turn *turn = state->turn;
  if (state->formulas[turn->op->id][ALL_INPUTS].exists) {
    run_formula(L, state, turn, ALL_INPUTS, 0, turn->inputs);
    return 0;
  }
  for (int i = 0; i < turn->inputs; i++) {
    if (turn->wanted[i]) run_formula(L, state, turn, i, i, 1);
  }
  return 0;
}

// Frees the rule's temporaries at once, unless it is a user's, which may have stored some.
Error run_rule(void *self, Turn *turn) {
  State *state = self;
  lua_State *L = state->thread;
  uint64_t mark = state->serial;
  state->turn = turn;
  push_kept(L, state, KEPT_RUN_RULE);
  Error error = lua_pcall(L, 0, 0, 0) ? catch_error(L, state) : NULL;
  if (state->thread != L) switch_thread(L, state);
  if (turn->op != known_ops.custom) free_handles(L, state, mark);
  return error;
}

const luaL_Reg rule_functions[] = {
    {"set_rule", set_rule}, {"is_constant", is_constant}, {NULL, NULL}};
