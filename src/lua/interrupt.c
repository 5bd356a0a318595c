// Turns Ctrl-C into a Lua error, for the prompt. The first press waits until the user's own code
// is running, so that it never lands halfway through an optimizer's step. A second does not wait.
#include <signal.h>
#include <string.h>

#include "lua/binding.h"

static lua_State *target;
static const char *root;  // kept alive by the state
static volatile sig_atomic_t presses, is_armed;

static void stop(lua_State *L, lua_Debug *frame) {
  lua_getinfo(L, "S", frame);
  if (presses < 2 && strncmp(frame->source, root, strlen(root)) == 0) return;
  lua_sethook(L, NULL, 0, 0);
  lua_pushliteral(L, "interrupted");
  lua_error(L);
}

static void on_signal(int number) {
  (void)number;
  presses++;
  if (is_armed) lua_sethook(target, stop, LUA_MASKCOUNT, 1);
}

// catch_interrupts(is_armed) gives the number of presses since the last call. Unless it is armed,
// a press only ends a blocking read.
static int catch_interrupts(lua_State *L) {
  State *state = enter(L);
  is_armed = false;
  if (lua_gethook(L) == stop) lua_sethook(L, NULL, 0, 0);
  target = L;
  root = lua_tostring(state->store, KEPT_ROOT);
  lua_pushinteger(L, presses);
  presses = 0;
  is_armed = lua_isboolean(L, 1) && lua_toboolean(L, 1);
  sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);
  return 1;
}

const luaL_Reg interrupt_functions[] = {{"catch_interrupts", catch_interrupts}, {NULL, NULL}};
