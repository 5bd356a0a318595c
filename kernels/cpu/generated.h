// A section of generated code as the hole of another kernel. It has one store, to the launch's last
// input, which is absent.
#pragma once

#include "core/backend.h"
#include "cpu/tile_ops.h"

int64_t section_scratch(const double *section);  // in bytes

// Fills `to` with the section's values from this row and column on. It must be as wide as a tile.
void section_fill(const Launch *launch, const double *section, char *scratch, int64_t row,
                  int64_t column, Block to);
