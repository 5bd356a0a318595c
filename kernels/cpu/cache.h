// What the processor's last-level cache can hold.
#pragma once

#include "core/backend.h"

// Whether the first output is large and is not an input, and the operands together would push most
// of it out of the cache.
bool outgrows_cache(const Launch *launch);
