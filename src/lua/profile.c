// Times the launches of a function.
#include "ops/profile.h"

#include "core/device.h"
#include "lua/binding.h"

static int forget(lua_State *L) {
  profile_free(lua_touserdata(L, 1));
  return 0;
}

// profile(fn) calls fn, and gives a table for each launch.
static int profile(lua_State *L) {
  State *state = enter(L);
  Context *context = &state->tape.context;
  lua_settop(L, 1);
  Profile *own = lua_newuserdata(L, sizeof *own), *outer = context->profile;
  *own = (Profile){0};
  lua_newtable(L);
  lua_pushcfunction(L, forget);
  lua_setfield(L, -2, "__gc");
  lua_setmetatable(L, 2);
  lua_pushvalue(L, 1);
  context->profile = own;
  int status = lua_pcall(L, 0, 0, 0);
  context->profile = outer;
  if (status) return lua_error(L);
  check(L, state, "profile", profile_finish(own));
  lua_createtable(L, (int)own->count, 0);
  for (size_t i = 0; i < own->count; i++) {
    const Timing *timing = &own->timings[i];
    lua_createtable(L, 0, 6);
    set_string(L, "name", timing->label.name);
    set_string(L, "lines", timing->label.lines);
    set_string(L, "device", device_name(timing->device));
    lua_pushboolean(L, timing->is_half);
    lua_setfield(L, -2, "is_half");
    set_number(L, "seconds", timing->seconds);
    set_number(L, "bytes", timing->label.bytes);
    set_number(L, "operations", timing->label.operations);
    lua_rawseti(L, -2, (int)i + 1);
  }
  profile_free(own);
  return 1;
}

const luaL_Reg profile_functions[] = {{"profile", profile}, {NULL, NULL}};
