// Failure as a value. Nothing below the Lua binding jumps or aborts.
#pragma once

#include <stddef.h>

// NULL for success, else a message that lasts until this thread's next `fail`.
typedef const char *Error;

// Formats a message. An argument may be the previous message, to add to it.
Error fail(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull, cold));

#define TRY(expression)         \
  do {                          \
    Error tried = (expression); \
    if (tried) return tried;    \
  } while (0)

#define OUT_OF_HOST_MEMORY "out of host memory"
