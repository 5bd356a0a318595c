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

// agree(name, text)
static int agree(lua_State *L) {
  check(L, enter(L), luaL_checkstring(L, 1), job_agree(luaL_checkstring(L, 2)));
  return 0;
}

// set_timeout(seconds)
static int set_timeout(lua_State *L) {
  job_set_timeout(luaL_checknumber(L, 1));
  return 0;
}

const luaL_Reg job_functions[] = {
    {"join", join}, {"agree", agree}, {"set_timeout", set_timeout}, {NULL, NULL}};
