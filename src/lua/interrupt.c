// Turns Ctrl-C into a Lua error, for the prompt. The first press waits until the user's own code
// is running, so that it never lands halfway through an optimizer's step. A second does not wait.
// A training job has the signal noted instead, and stops when it has saved its work.
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "core/clock.h"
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

static const int STOPS[] = {SIGINT, SIGTERM};
static struct sigaction hosts[2];
static atomic_int noting;  // how many jobs are under way
static volatile sig_atomic_t noted;
static volatile double noted_at;

// Launchers may send one signal twice, so only a later Ctrl-C means "now".
static void note(int number) {
  if (!noted) {
    noted_at = clock_seconds();
    noted = number;
  } else if (number == SIGINT && clock_seconds() - noted_at > 1) {
    sigaction(SIGINT, &hosts[0], NULL);
    raise(SIGINT);
  }
}

// note_signals(is_on), in pairs that may nest.
static int note_signals(lua_State *L) {
  bool is_on = lua_toboolean(L, 1);
  if (is_on ? noting++ > 0 : --noting > 0) return 0;
  noted = 0;
  struct sigaction own = {.sa_handler = note, .sa_flags = SA_RESTART};
  for (int i = 0; i < 2; i++)
    sigaction(STOPS[i], is_on ? &own : &hosts[i], is_on ? &hosts[i] : NULL);
  return 0;
}

// noted_signal() gives its number, or nothing.
static int noted_signal(lua_State *L) {
  lua_pushinteger(L, noted);
  return noted != 0;
}

const luaL_Reg interrupt_functions[] = {
    {"catch_interrupts", catch_interrupts},
    {"note_signals", note_signals},
    {"noted_signal", noted_signal},
    {NULL, NULL},
};
