// Makes programs from Lua's tables, and runs them. lua/neap/compile/ir/step.lua describes the
// tables.
#include "runtime/program.h"

#include <limits.h>
#include <stdio.h>

#include "lua/binding.h"
#include "ops/complex.h"
#include "ops/elementwise.h"

#define PROGRAM "neap.program"

// Each of these reads a field of the table on top of the stack.

static double number_field(lua_State *L, const char *key) {
  lua_getfield(L, -1, key);
  double number = lua_isboolean(L, -1) ? lua_toboolean(L, -1) : lua_tonumber(L, -1);
  lua_pop(L, 1);
  return number;
}

static const char *string_field(lua_State *L, const char *key) {
  lua_getfield(L, -1, key);
  const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "";
  lua_pop(L, 1);  // the table keeps it alive
  return text;
}

static int length_of(lua_State *L, const char *key, int most) {
  lua_getfield(L, -1, key);
  size_t length = lua_objlen(L, -1);
  lua_pop(L, 1);
  if (length > (size_t)most) luaL_error(L, "compile: the list of %s is too long", key);
  return (int)length;
}

static double entry_of(lua_State *L, const char *key, int i) {
  lua_getfield(L, -1, key);
  lua_rawgeti(L, -1, i + 1);
  double number = lua_tonumber(L, -1);
  lua_pop(L, 2);
  return number;
}

void read_layout(lua_State *L, Array *a) {
  a->dtype = dtype_parse(string_field(L, "dtype"));
  a->ndim = length_of(L, "shape", MAX_DIMS);
  for (int d = 0; d < a->ndim; d++) {
    a->shape[d] = (int64_t)entry_of(L, "shape", d);
    a->stride[d] = (int64_t)entry_of(L, "stride", d);
  }
}

// Pops a view, or false.
static void read_operand(lua_State *L, Program *program, Place *place, Array *a, bool is_output) {
  place->slot = -1;
  if (lua_istable(L, -1)) {
    read_layout(L, a);
    bool is_written = is_output || number_field(L, "is_written") != 0;
    place->offset = (int64_t)number_field(L, "offset") * dtype_size(a->dtype);
    lua_getfield(L, -1, "buffer");
    place->offset += (int64_t)number_field(L, "place");
    place->slot = program->slot_count ? (int)number_field(L, "slot") - 1 : 0;
    lua_pop(L, 1);
    if (place->slot < 0 || place->slot > program->slot_count) luaL_error(L, "compile: a bad slot");
    program->slots[place->slot].is_used = true;
    program->slots[place->slot].is_written |= is_written;
  }
  lua_pop(L, 1);
}

static Step *read_step(lua_State *L, State *state, Program *program) {
  Op *op = op_find(string_field(L, "op"));
  if (!op) raise_error(L, state, "compile", fail("there is no op '%s'", string_field(L, "op")));
  lua_getfield(L, -1, "device");
  Device device = check_device(L, state, -1, "compile");
  lua_pop(L, 1);
  Launch launch = {
      .name = *string_field(L, "name") ? string_field(L, "name") : op->name,
      .device = device,
      .matmul = (unsigned)number_field(L, "matmul"),
      .compute = dtype_parse(string_field(L, "compute")),
      .inputs = length_of(L, "inputs", INT_MAX),
      .outputs = length_of(L, "outputs", MAX_OUTPUTS),
      .attrs = length_of(L, "attrs", INT_MAX),
      .accumulates = number_field(L, "accumulates") != 0,
  };
  Step *step = NULL;
  int follows = length_of(L, "follows", program->count);
  check(L, state, "compile", program_add(program, op, &launch, follows, &step));
  const Op *culprit = op_find(string_field(L, "culprit"));
  if (culprit) step->launch.name = step->culprit = culprit->name;
  snprintf(step->label.lines, sizeof step->label.lines, "%s", string_field(L, "where"));
  step->label.bytes = number_field(L, "bytes");
  step->label.operations = number_field(L, "operations");
  for (int i = 0; i < launch.attrs; i++) step->attr[i] = entry_of(L, "attrs", i);
  for (int i = 0; i < follows; i++) step->follow[i] = (int)entry_of(L, "follows", i) - 1;
  for (int i = 0; i < MAX_NUMBERS; i++) step->number[i] = entry_of(L, "numbers", i);
  int operands = launch.inputs + launch.outputs;
  uint64_t complex = (uint64_t)number_field(L, "complex");
  for (int i = 0; i < operands; i++, complex >>= 1) {
    lua_getfield(L, -1, i < launch.inputs ? "inputs" : "outputs");
    lua_rawgeti(L, -1, 1 + (i < launch.inputs ? i : i - launch.inputs));
    read_operand(L, program, &step->places[i], &step->arrays[i], i >= launch.inputs);
    if (complex & 1) array_as_complex(&step->arrays[i]);
    lua_pop(L, 1);
  }
  lua_getfield(L, -1, "workspace");
  read_operand(L, program, &step->places[operands], &(Array){0}, true);
  return step;
}

static int forget(lua_State *L) {
  program_free(lua_touserdata(L, 1));
  return 0;
}

static Program *push_program(lua_State *L, State *state, Device device, int steps, int slots) {
  Program *program = lua_newuserdata(L, sizeof *program + (size_t)slots * sizeof(Tensor *));
  *program = (Program){0};
  if (luaL_newmetatable(L, PROGRAM)) {
    lua_pushcfunction(L, forget);
    lua_setfield(L, -2, "__gc");
  }
  lua_setmetatable(L, -2);
  check(L, state, "compile", program_init(program, device, steps, slots));
  return program;
}

// program(steps, slot_count, device?) gives a program; with a GPU, one that runs as a graph.
static int program(lua_State *L) {
  State *state = enter(L);
  luaL_checktype(L, 1, LUA_TTABLE);
  int count = (int)lua_objlen(L, 1), slots = (int)luaL_checkinteger(L, 2);
  Program *made = push_program(L, state, check_device(L, state, 3, "compile"), count, slots);
  for (int s = 1; s <= count; s++) {
    lua_rawgeti(L, 1, s);
    read_step(L, state, made);
    lua_pop(L, 1);
  }
  return 1;
}

// workspace(step) gives the scratch bytes that it needs.
static int workspace(lua_State *L) {
  State *state = enter(L);
  luaL_checktype(L, 1, LUA_TTABLE);
  Program *single = push_program(L, state, CPU, 1, 0);
  lua_pushvalue(L, 1);
  lua_pushnumber(L, (double)step_workspace(read_step(L, state, single)));
  return 1;
}

// run(program, tensors)
static int run(lua_State *L) {
  State *state = enter(L);
  Program *program = luaL_checkudata(L, 1, PROGRAM);
  luaL_checktype(L, 2, LUA_TTABLE);
  Tensor **tensors = (Tensor **)(program + 1);
  for (int i = 0; i < program->slot_count; i++) {
    if (!program->slots[i].is_used) continue;
    lua_rawgeti(L, 2, i + 1);
    tensors[i] = check_tensor(L, state, -1, "compile");
    if (tensors[i]->examples) raise_error(L, state, "compile", "a program cannot run under vmap");
    lua_pop(L, 1);
  }
  check(L, state, "compile", program_run(program, &state->tape.context, tensors));
  return 0;
}

// elementwise_rows() gives the names in ops/elementwise.h, in order, and a table of the rows by
// name.
static int elementwise_rows(lua_State *L) {
#define ROW_NAME(name, ...) #name " "
  lua_pushstring(L, ELEMENTWISE_OPS(ROW_NAME));
#define ROW_TEXT(name, inputs, rule, on_floats, on_integers) \
  {#name, #on_floats, #on_integers, inputs},
  static const struct {
    const char *name, *on_floats, *on_integers;
    int inputs;
  } rows[] = {ELEMENTWISE_OPS(ROW_TEXT)};
  lua_newtable(L);
  for (int row = 0; row < ROW_COUNT; row++) {
    lua_newtable(L);
    set_number(L, "inputs", rows[row].inputs);
    set_string(L, "on_floats", rows[row].on_floats);
    set_string(L, "on_integers", rows[row].on_integers);
    lua_setfield(L, -2, rows[row].name);
  }
  return 2;
}

const luaL_Reg program_functions[] = {{"elementwise_rows", elementwise_rows},
                                      {"program", program},
                                      {"workspace", workspace},
                                      {"run", run},
                                      {NULL, NULL}};
