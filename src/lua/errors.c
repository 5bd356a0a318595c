// Turns the core's messages into Lua errors that blame the user's line.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lua/binding.h"

static const char caught[] = "a Lua error";

Error catch_error(lua_State *L, State *state) {
  pop_kept(L, state, KEPT_ERROR);
  return caught;
}

// Leaves "file:line: " on the stack. Returns the outermost public function's name, or `name`.
static const char *find_caller(lua_State *L, State *state, const char *name) {
  size_t length = 0;
  const char *root = lua_tolstring(state->store, KEPT_ROOT, &length);
  lua_Debug frame;
  int level = 1;
  for (; lua_getstack(L, level, &frame) && lua_getinfo(L, "S", &frame); level++) {
    if (frame.what[0] != 'C' && !(root && strncmp(frame.source, root, length) == 0)) break;
    push_kept(L, state, KEPT_NAMES);
    lua_getinfo(L, "f", &frame);
    lua_rawget(L, -2);
    if (lua_isstring(L, -1)) name = lua_tostring(L, -1);  // the table keeps it alive
    lua_pop(L, 2);
  }
  luaL_where(L, level);
  return name;
}

// Leaves " (in path)" on the stack if a layer is running, and else "".
static void push_layer(lua_State *L, State *state) {
  push_kept(L, state, KEPT_LOCATOR);
  bool is_known = lua_pcall(L, 0, 1, 0) == 0 && lua_isstring(L, -1);
  lua_pushfstring(L, is_known ? " (in %s)" : "", lua_tostring(L, -1));
  lua_remove(L, -2);
}

_Noreturn void raise_error(lua_State *L, State *state, const char *name, Error error) {
  if (error == caught) {
    push_kept(L, state, KEPT_ERROR);
  } else {
    char message[1024];  // a finalizer could overwrite the core's copy
    snprintf(message, sizeof message, "%s", error);
    luaL_checkstack(L, 6, message);
    name = find_caller(L, state, name);
    lua_pushfstring(L, "%s: %s", name, message);
    push_layer(L, state);
    lua_concat(L, 3);
  }
  lua_error(L);
  abort();
}

// fail(name, message)
static int lua_fail(lua_State *L) {
  raise_error(L, enter(L), luaL_checkstring(L, 1), luaL_checkstring(L, 2));
}

// name_function(fn, name)
static int name_function(lua_State *L) {
  push_kept(L, enter(L), KEPT_NAMES);
  lua_insert(L, 1);
  lua_settop(L, 3);
  lua_rawset(L, 1);
  return 0;
}

// set_root(prefix)
static int set_root(lua_State *L) {
  luaL_checkstring(L, 1);
  lua_settop(L, 1);
  pop_kept(L, enter(L), KEPT_ROOT);
  return 0;
}

// set_locator(fn): as an error is raised, fn() may give the path of the layer that is running.
static int set_locator(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_settop(L, 1);
  pop_kept(L, enter(L), KEPT_LOCATOR);
  return 0;
}

const luaL_Reg error_functions[] = {{"fail", lua_fail},
                                    {"name_function", name_function},
                                    {"set_root", set_root},
                                    {"set_locator", set_locator},
                                    {NULL, NULL}};
