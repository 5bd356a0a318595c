// Questions about devices.
#include <malloc.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/device.h"
#include "lua/binding.h"

// gpus(backend = "cuda", is_hardware?) gives how many there are, and if none, why.
static int gpus(lua_State *L) {
  int count = 0;
  Error error = device_count(luaL_optstring(L, 1, "cuda"), lua_toboolean(L, 2), &count);
  lua_pushinteger(L, count);
  lua_pushstring(L, error);
  return 2;
}

// describe(device) gives its name as tensors spell it, its model, its capability, its bytes and
// its SMs.
static int describe(lua_State *L) {
  Device device = check_device(L, enter(L), 1, "device");
  const DeviceInfo *info = device_info(device);
  lua_pushstring(L, device_name(device));
  lua_pushstring(L, info->name);
  lua_pushinteger(L, info->capability);
  lua_pushnumber(L, (double)info->memory);
  lua_pushinteger(L, info->processors);
  return 5;
}

static void set_boolean(lua_State *L, const char *key, bool value) {
  lua_pushboolean(L, value);
  lua_setfield(L, -2, key);
}

static void set_limits(lua_State *L, const char *key, HeadLimits limits) {
  lua_newtable(L);
  if (limits.multiple) set_number(L, "multiple", limits.multiple);
  if (limits.widest) set_number(L, "widest", limits.widest);
  lua_newtable(L);
  for (DType dtype = 0; dtype < NO_DTYPE; dtype++) {
    set_boolean(L, dtype_name(dtype), !(limits.refused_dtypes >> dtype & 1));
  }
  lua_setfield(L, -2, "dtypes");
  lua_setfield(L, -2, key);
}

static void set_by_float(lua_State *L, const char *key, const bool *values) {
  lua_newtable(L);
  set_boolean(L, "float32", values[0]);
  set_boolean(L, "float64", values[1]);
  lua_setfield(L, -2, key);
}

static void set_shape(lua_State *L, const char *key, const int *sizes) {
  if (sizes[0] == 0) return;
  lua_newtable(L);
  for (int i = 0; i < 3; i++) {
    lua_pushinteger(L, sizes[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfield(L, -2, key);
}

static void set_shaders(lua_State *L, const ShaderLimits *limits) {
  lua_newtable(L);
  set_number(L, "warp", limits->warp);
  set_number(L, "most_threads", limits->most_threads);
  set_number(L, "most_blocks", limits->most_blocks);
  set_number(L, "shared_bytes", limits->shared_bytes);
  set_number(L, "pushed_bytes", limits->pushed_bytes);
  set_boolean(L, "has_float64", limits->has_float64);
  set_boolean(L, "has_float16", limits->has_float16);
  set_boolean(L, "has_dot", limits->has_dot);
  set_by_float(L, "preserves_nan", limits->preserves_nan);
  set_by_float(L, "keeps_denormals", limits->keeps_denormals);
  lua_newtable(L);
  set_shape(L, "float16", limits->matrices[0]);
  set_shape(L, "bfloat16", limits->matrices[1]);
  lua_setfield(L, -2, "matrices");
  lua_setfield(L, -2, "shaders");
}

// capabilities(device) gives the table that lua/neap/base/capabilities.lua describes.
static int capabilities(lua_State *L) {
  Device device = check_device(L, enter(L), 1, "device");
  const DeviceInfo *info = device_info(device);
  lua_newtable(L);
  set_boolean(L, "has_host_memory", device_has_host_memory(device));
  set_boolean(L, "has_streams", device_has_streams(device));
  set_boolean(L, "has_graphs", device_has_graphs(device));
  lua_pushstring(L, info->dialect);
  lua_setfield(L, -2, "dialect");
  set_boolean(L, "is_software", info->is_software);
  size_t largest = info->largest_allocation;
  set_number(L, "largest_allocation", largest ? (double)largest : 0x1p53);
  if (info->shaders.warp) set_shaders(L, &info->shaders);
  set_boolean(L, "has_fast_half", info->has_fast_half);
  set_boolean(L, "needs_cudnn", info->needs_cudnn);
  set_limits(L, "attention", info->attention);
  set_limits(L, "attention_step", info->attention_step);
  return 1;
}

static int synchronize(lua_State *L) {
  State *state = enter(L);
  for (Device device = 0; device < MAX_DEVICES; device++) {
    if (!device_is_open(device) || !device_has_streams(device)) continue;
    check(L, state, "synchronize", device_backend(device)->synchronize(device, EVERY_STREAM));
  }
  return 0;
}

// memory(device) gives its live, peak and cached bytes, and its limit or 0.
static int memory(lua_State *L) {
  Memory bytes = allocator_memory(check_device(L, enter(L), 1, "memory"));
  lua_pushnumber(L, (double)bytes.live);
  lua_pushnumber(L, (double)bytes.peak);
  lua_pushnumber(L, (double)bytes.cached);
  lua_pushnumber(L, (double)bytes.limit);
  return 4;
}

// limit_memory(device, bytes)
static int limit_memory(lua_State *L) {
  allocator_limit(check_device(L, enter(L), 1, "set_memory_limit"), (size_t)luaL_checknumber(L, 2));
  return 0;
}

// trim(device)
static int trim(lua_State *L) {
  allocator_trim(check_device(L, enter(L), 1, "empty_cache"));
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  return 0;
}

static int threads(lua_State *L) {
  lua_pushinteger(L, cpu_threads());
  return 1;
}

static int lua_clock(lua_State *L) {
  lua_pushnumber(L, clock_seconds());
  return 1;
}

// is_terminal(descriptor)
static int is_terminal(lua_State *L) {
  lua_pushboolean(L, isatty((int)luaL_checkinteger(L, 1)));
  return 1;
}

const luaL_Reg device_functions[] = {
    {"gpus", gpus},
    {"describe", describe},
    {"capabilities", capabilities},
    {"synchronize", synchronize},
    {"memory", memory},
    {"threads", threads},
    {"clock", lua_clock},
    {"is_terminal", is_terminal},
    {"limit_memory", limit_memory},
    {"trim", trim},
    {NULL, NULL},
};
