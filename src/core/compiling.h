// What the backends' compilers share: a cache on disk, and threads.
#pragma once

#include "core/error.h"

// `recipe` is all that the code is made from. Gives the code, for the caller to free, or NULL.
char *compiled_find(const char *recipe, size_t *size);
// A cache that cannot be written is done without.
void compiled_keep(const char *recipe, const char *code, size_t size);

// Calls `compile` with each number below `count`, and stops at an error. It runs on a thread for
// each processor, and not on the caller's, whose stack may be too small for a compiler.
Error compile_side_by_side(int count, Error (*compile)(void *context, int i), void *context);
