#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

Error fail(const char *format, ...) {
  static _Thread_local char message[768];
  char text[sizeof message];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  return memcpy(message, text, strlen(text) + 1);
}
