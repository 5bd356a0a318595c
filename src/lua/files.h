// The binding of src/io.
#pragma once

#include "lua/binding.h"

extern const luaL_Reg file_functions[], json_functions[], bpe_functions[];
