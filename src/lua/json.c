// JSON text into Lua values, by way of Jansson.
#include <jansson.h>
#include <math.h>
#include <string.h>

#include "lua/binding.h"

enum { TEXT = 1, NULL_VALUE, LIST_METATABLE, LAYOUTS };  // the arguments of `parse_json`

// "n" for null, "f" for a float that Lua would take for an integer, and "-" for the rest.
static char flag_of(json_t *value, bool tells_floats) {
  if (json_is_null(value)) return 'n';
  bool is_whole = json_is_real(value) && json_real_value(value) == floor(json_real_value(value));
  return is_whole && tells_floats ? 'f' : '-';
}

// Gives the table on top of the stack its layout, which `json.layouts` describes. As a string, one
// layout serves all the rows of a file that are alike.
static void note_layout(lua_State *L, json_t *value, bool tells_floats) {
  bool is_needed = json_is_object(value);
  for (size_t i = 0; !is_needed && i < json_array_size(value); i++) {
    is_needed = flag_of(json_array_get(value, i), tells_floats) != '-';
  }
  if (!is_needed || lua_isnil(L, LAYOUTS)) return;
  lua_pushvalue(L, -1);
  luaL_Buffer layout;
  luaL_buffinit(L, &layout);
  for (size_t i = 0; i < json_array_size(value); i++) {
    luaL_addchar(&layout, flag_of(json_array_get(value, i), tells_floats));
  }
  for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
    luaL_addchar(&layout, flag_of(json_object_iter_value(at), tells_floats));
    luaL_addlstring(&layout, json_object_iter_key(at), strlen(json_object_iter_key(at)) + 1);
  }
  luaL_pushresult(&layout);
  lua_rawset(L, LAYOUTS);
}

// Jansson limits the depth.
static void push_json(lua_State *L, json_t *value, bool tells_floats) {
  luaL_checkstack(L, LUA_MINSTACK, "JSON nests too deeply");
  if (json_is_object(value)) {
    lua_createtable(L, 0, (int)json_object_size(value));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
      lua_pushstring(L, json_object_iter_key(at));
      push_json(L, json_object_iter_value(at), tells_floats);
      lua_rawset(L, -3);
    }
  } else if (json_is_array(value)) {
    lua_createtable(L, (int)json_array_size(value), 0);
    for (size_t i = 0; i < json_array_size(value); i++) {
      push_json(L, json_array_get(value, i), tells_floats);
      lua_rawseti(L, -2, (int)i + 1);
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
  note_layout(L, value, tells_floats);
}

static int free_document(lua_State *L) {
  json_t **document = lua_touserdata(L, 1);
  json_decref(*document);
  *document = NULL;
  return 0;
}

// Whether a value is -0, whose sign an integer would lose. `text` is JSON, and ends in a zero byte.
static bool has_negative_zero(const char *text) {
  if (!strstr(text, "-0")) return false;
  bool is_quoted = false;
  for (const char *at = text; *at; at++) {
    if (*at == '\\')
      at++;
    else if (*at == '"')
      is_quoted = !is_quoted;
    else if (!is_quoted && at[0] == '-' && at[1] == '0' && strchr("]}, \t\r\n", at[2]) &&
             (at == text || !strchr("eE", at[-1])))
      return true;
  }
  return false;
}

// parse_json(text, null, list_metatable, layouts?) gives the value, or nil and the cause.
static int parse_json(lua_State *L) {
  size_t length = 0;
  const char *text = luaL_checklstring(L, TEXT, &length);
  luaL_checktype(L, LIST_METATABLE, LUA_TTABLE);
  lua_settop(L, LAYOUTS);
  if (!lua_isnil(L, LAYOUTS)) luaL_checktype(L, LAYOUTS, LUA_TTABLE);
  json_t **document = lua_newuserdata(L, sizeof(json_t *));
  *document = NULL;
  if (luaL_newmetatable(L, "neap.json")) {
    lua_pushcfunction(L, free_document);
    lua_setfield(L, -2, "__gc");
  }
  lua_setmetatable(L, -2);

  json_error_t error;
  size_t flags = JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL;
  *document = json_loadb(text, length, flags, &error);
  // An integer past 64 bits, such as Transformers' model_max_length, can only be read as a float.
  bool overflows = !*document && json_error_code(&error) == json_error_numeric_overflow;
  bool needs_floats = overflows || (*document && has_negative_zero(text));
  if (needs_floats) {
    json_decref(*document);
    *document = json_loadb(text, length, flags | JSON_DECODE_INT_AS_REAL, &error);
  }
  if (!*document) {
    lua_pushnil(L);
    lua_pushfstring(L, "%s (line %d, column %d)", error.text, error.line, error.column);
    return 2;
  }
  push_json(L, *document, !needs_floats);
  json_decref(*document);
  *document = NULL;
  return 1;
}

const luaL_Reg json_functions[] = {{"parse_json", parse_json}, {NULL, NULL}};
