// JSON text into Lua values, by way of Jansson.
#include <jansson.h>
#include <math.h>

#include "lua/binding.h"

enum { TEXT = 1, NULL_VALUE, LIST_METATABLE, LAYOUTS };  // the arguments of `parse_json`

// Pushes the table that `parent` has under the key on top of the stack, in place of that key.
static void push_subtable(lua_State *L, int parent) {
  lua_pushvalue(L, -1);
  lua_rawget(L, parent);
  if (lua_isnil(L, -1)) {
    lua_newtable(L);
    lua_replace(L, -2);
    lua_pushvalue(L, -2);
    lua_pushvalue(L, -2);
    lua_rawset(L, parent);
  }
  lua_replace(L, -2);
}

// With a table and a key on top of the stack, notes in its layout a float that Lua shows as whole.
static void note_float(lua_State *L, json_t *value) {
  if (!json_is_real(value) || json_real_value(value) != floor(json_real_value(value))) return;
  int key = lua_gettop(L);
  lua_pushvalue(L, key - 1);
  push_subtable(L, LAYOUTS);
  lua_pushliteral(L, "floats");
  push_subtable(L, key + 1);
  lua_pushvalue(L, key);
  lua_pushboolean(L, true);
  lua_rawset(L, -3);
  lua_settop(L, key);
}

// Gives the object on top of the stack a layout that lists its keys.
static void note_keys(lua_State *L, json_t *object) {
  lua_pushvalue(L, -1);
  lua_createtable(L, (int)json_object_size(object), 0);
  int count = 0;
  for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
    lua_pushstring(L, json_object_iter_key(at));
    lua_rawseti(L, -2, ++count);
  }
  lua_rawset(L, LAYOUTS);
}

// Jansson limits the depth.
static void push_json(lua_State *L, json_t *value, bool tells_floats) {
  luaL_checkstack(L, 8, "JSON nests too deeply");
  if (json_is_object(value)) {
    lua_createtable(L, 0, (int)json_object_size(value));
    if (json_object_size(value) != 1) note_keys(L, value);
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
      lua_pushstring(L, json_object_iter_key(at));
      if (tells_floats) note_float(L, json_object_iter_value(at));
      push_json(L, json_object_iter_value(at), tells_floats);
      lua_rawset(L, -3);
    }
  } else if (json_is_array(value)) {
    lua_createtable(L, (int)json_array_size(value), 0);
    for (size_t i = 0; i < json_array_size(value); i++) {
      lua_pushinteger(L, (lua_Integer)i + 1);
      if (tells_floats) note_float(L, json_array_get(value, i));
      push_json(L, json_array_get(value, i), tells_floats);
      lua_rawset(L, -3);
    }
    lua_pushvalue(L, LIST_METATABLE);
    lua_setmetatable(L, -2);
  } else if (json_is_string(value)) {
    lua_pushlstring(L, json_string_value(value), json_string_length(value));
  } else if (json_is_number(value)) {
    lua_pushnumber(L, json_number_value(value));
  } else if (json_is_boolean(value)) {
    lua_pushboolean(L, json_is_true(value));
  } else {
    lua_pushvalue(L, NULL_VALUE);
  }
}

static int free_document(lua_State *L) {
  json_t **document = lua_touserdata(L, 1);
  json_decref(*document);
  *document = NULL;
  return 0;
}

// parse_json(text, null, list_metatable, layouts) gives the value, or nil and the cause.
static int parse_json(lua_State *L) {
  size_t length = 0;
  const char *text = luaL_checklstring(L, TEXT, &length);
  luaL_checktype(L, LIST_METATABLE, LUA_TTABLE);
  luaL_checktype(L, LAYOUTS, LUA_TTABLE);
  json_t **document = lua_newuserdata(L, sizeof(json_t *));
  *document = NULL;
  lua_newtable(L);
  lua_pushcfunction(L, free_document);
  lua_setfield(L, -2, "__gc");
  lua_setmetatable(L, -2);

  json_error_t error;
  size_t flags = JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL;
  *document = json_loadb(text, length, flags, &error);
  // An integer past 64 bits, such as Transformers' model_max_length, can only be read as a float.
  bool overflows = !*document && json_error_code(&error) == json_error_numeric_overflow;
  if (overflows) *document = json_loadb(text, length, flags | JSON_DECODE_INT_AS_REAL, &error);
  if (!*document) {
    lua_pushnil(L);
    lua_pushfstring(L, "%s (line %d, column %d)", error.text, error.line, error.column);
    return 2;
  }
  push_json(L, *document, !overflows);
  json_decref(*document);
  *document = NULL;
  return 1;
}

const luaL_Reg json_functions[] = {{"parse_json", parse_json}, {NULL, NULL}};
