// The one thread pool. Its threads start at the first large op, and sleep when there is no work.
#pragma once

#include "core/backend.h"

// About how many elements of cheap work repay handing them to another thread.
enum { GRAIN = 16384 };

enum { MAX_PARTS = 256 };  // and so the most threads

// Does items [begin, end). `part` tells apart the ranges of one loop, for their scratch memory.
typedef void (*Task)(const void *job, int64_t begin, int64_t end, int part);

// Into how many ranges a loop of `count` items is cut, if each costs as much as `cost` elements.
// It depends on nothing else but the number of threads, so neither do the results.
int parallel_parts(int64_t count, int64_t cost);

void parallel_for(int64_t count, int64_t cost, Task task, const void *job);
