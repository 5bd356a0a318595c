// Makes a command fail if its standard output was lost, however it ends. Lua's `print` and the C
// library's `exit` both ignore a write that fails.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lua/binding.h"

static char command[256];
static pid_t process;

static void check_output(int status, void *unused) {
  (void)unused;
  if (status != 0 || process != getpid()) return;
  // Some file systems tell of a full disk only when a descriptor is closed.
  int copy = dup(STDOUT_FILENO);
  int cause = fflush(stdout) != 0 || (copy >= 0 && close(copy) != 0) ? errno : 0;
  if (!cause && !ferror(stdout)) return;
  fprintf(stderr, "%s: cannot write the output%s%s\n", command, cause ? ": " : "",
          cause ? strerror(cause) : "");
  fflush(NULL);
  _exit(1);
}

// A file that was opened later would take a closed stream's number, and what is printed with it.
static void hold_if_closed(int descriptor) {
  if (fcntl(descriptor, F_GETFD) >= 0) return;
  int unwritable = open("/dev/null", O_RDONLY);
  if (unwritable < 0 || unwritable == descriptor) return;
  dup2(unwritable, descriptor);
  close(unwritable);
}

// guard_output(command) takes the name that the message starts with.
static int guard_output(lua_State *L) {
  snprintf(command, sizeof command, "%s", luaL_checkstring(L, 1));
  hold_if_closed(STDOUT_FILENO);
  hold_if_closed(STDERR_FILENO);
  if (!process) on_exit(check_output, NULL);
  process = getpid();
  return 0;
}

const luaL_Reg output_functions[] = {{"guard_output", guard_output}, {NULL, NULL}};
