// This process as one rank of a job.
#include "runtime/job.h"

#include "lua/binding.h"

// join() gives the rank, the number of ranks, and the rank on this machine. They count from 1.
static int join(lua_State *L) {
  check(L, enter(L), "distributed", job_join());
  const Ranks *ranks = job_ranks();
  lua_pushinteger(L, ranks->rank + 1);
  lua_pushinteger(L, ranks->size);
  lua_pushinteger(L, ranks->local + 1);
  return 3;
}

// agree(name, text, group?)
static int agree(lua_State *L) {
  int group = (int)luaL_optinteger(L, 3, WORLD);
  check(L, enter(L), luaL_checkstring(L, 1), job_agree(group, luaL_checkstring(L, 2)));
  return 0;
}

// split_ranks(colour) gives the number of the new group.
static int split_ranks(lua_State *L) {
  int group = 0;
  check(L, enter(L), "distributed", job_split((int)luaL_checkinteger(L, 1), &group));
  lua_pushinteger(L, group);
  return 1;
}

// set_timeout(seconds)
static int set_timeout(lua_State *L) {
  job_set_timeout(luaL_checknumber(L, 1));
  return 0;
}

const luaL_Reg job_functions[] = {{"join", join},
                                  {"agree", agree},
                                  {"split_ranks", split_ranks},
                                  {"set_timeout", set_timeout},
                                  {NULL, NULL}};
