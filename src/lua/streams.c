// A GPU's streams and events, how it multiplies matrices, and kernels compiled at run time.
#include "core/compiling.h"
#include "core/device.h"
#include "lua/binding.h"

#define EVENT "neap.event"

typedef struct Event {
  Device device;
  void *handle;
} Event;

static const Events *events_of(Device device) { return device_backend(device)->events; }

static int check_stream(lua_State *L, int index) {
  lua_Integer stream = luaL_checkinteger(L, index);
  luaL_argcheck(L, stream >= 0 && stream < MAX_STREAMS, index, "no such stream");
  return (int)stream;
}

static Device check_gpu(lua_State *L, State *state, int index, const char *name) {
  Device device = check_device(L, state, index, name);
  if (device == CPU) raise_error(L, state, name, "streams and events are for GPUs, not the cpu");
  return device;
}

// use_stream(stream?) gives the current stream, and changes it if one is given.
static int use_stream(lua_State *L) {
  Heap *heap = &enter(L)->tape.context.heap;
  int before = heap->stream;
  if (!lua_isnoneornil(L, 1)) heap->stream = check_stream(L, 1);
  lua_pushinteger(L, before);
  return 1;
}

// drain(device, stream)
static int drain(lua_State *L) {
  State *state = enter(L);
  Device device = check_gpu(L, state, 1, "synchronize");
  check(L, state, "synchronize", device_backend(device)->synchronize(device, check_stream(L, 2)));
  return 0;
}

static int forget(lua_State *L) {
  Event *event = lua_touserdata(L, 1);
  if (event->handle) events_of(event->device)->forget(event->handle);
  event->handle = NULL;
  return 0;
}

// record(device, stream) gives a new event.
static int record(lua_State *L) {
  State *state = enter(L);
  Device device = check_gpu(L, state, 1, "record");
  int stream = check_stream(L, 2);
  Event *event = lua_newuserdata(L, sizeof *event);
  *event = (Event){device, NULL};
  if (luaL_newmetatable(L, EVENT)) {
    lua_pushcfunction(L, forget);
    lua_setfield(L, -2, "__gc");
  }
  lua_setmetatable(L, -2);
  check(L, state, "record", events_of(device)->record(device, stream, &event->handle));
  return 1;
}

// await(device, stream, event)
static int await(lua_State *L) {
  State *state = enter(L);
  Device device = check_gpu(L, state, 1, "wait");
  const Event *event = luaL_checkudata(L, 3, EVENT);
  if (events_of(device) != events_of(event->device)) {
    raise_error(L, state, "wait",
                fail("a stream on %s cannot wait for an event on %s", device_name(device),
                     device_name(event->device)));
  }
  check(L, state, "wait", events_of(device)->await(device, check_stream(L, 2), event->handle));
  return 0;
}

// reached(event, wait)
static int reached(lua_State *L) {
  State *state = enter(L);
  const Event *event = luaL_checkudata(L, 1, EVENT);
  bool is_reached = false;
  const Events *events = events_of(event->device);
  check(L, state, "event",
        events->reached(event->device, event->handle, lua_toboolean(L, 2), &is_reached));
  lua_pushboolean(L, is_reached);
  return 1;
}

// elapsed(first, second) gives the seconds between two events that have been reached.
static int elapsed(lua_State *L) {
  State *state = enter(L);
  const Event *first = luaL_checkudata(L, 1, EVENT), *second = luaL_checkudata(L, 2, EVENT);
  if (first->device != second->device) {
    raise_error(L, state, "since", "the events are on different GPUs");
  }
  double seconds = 0;
  const Events *events = events_of(first->device);
  check(L, state, "since", events->elapsed(first->handle, second->handle, &seconds));
  lua_pushnumber(L, seconds);
  return 1;
}

// matmul_mode(flags?) gives the flags, and changes them if new ones are given.
static int matmul_mode(lua_State *L) {
  Context *context = &enter(L)->tape.context;
  unsigned before = context->matmul;
  context->matmul = (unsigned)luaL_optinteger(L, 1, before);
  lua_pushinteger(L, before);
  return 1;
}

// The strings of a list, in memory on the stack.
static const char **check_texts(lua_State *L, int index) {
  luaL_checktype(L, index, LUA_TTABLE);
  size_t count = lua_objlen(L, index);
  const char **texts = lua_newuserdata(L, count * sizeof *texts);
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, index, (int)i + 1);
    luaL_checktype(L, -1, LUA_TSTRING);
    texts[i] = lua_tostring(L, -1);  // the table keeps it alive
    lua_pop(L, 1);
  }
  return texts;
}

// Each source has as many kernels as there are names.
typedef struct Sources {
  Device device;
  int count, kernels;
  const char *const *texts, *const *names;
  int *functions;
} Sources;

static Error compile_one(void *context, int i) {
  const Sources *all = context;
  int *functions = all->functions + (ptrdiff_t)i * all->kernels;
  return device_backend(all->device)
      ->compile(all->device, all->texts[i], all->kernels, all->names, functions);
}

static int push_compiled(lua_State *L, State *state, const char *name, Sources *all) {
  int count = all->count * all->kernels;
  all->functions = lua_newuserdata(L, (size_t)count * sizeof(int));
  check(L, state, name, compile_side_by_side(all->count, compile_one, all));
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushinteger(L, all->functions[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

// compile(device, source, names) gives a number for each of the named kernels.
static int compile(lua_State *L) {
  State *state = enter(L);
  Device device = check_gpu(L, state, 1, "kernel");
  const char *source = luaL_checkstring(L, 2), **names = check_texts(L, 3);
  Sources all = {device, 1, (int)lua_objlen(L, 3), &source, names};
  return push_compiled(L, state, "kernel", &all);
}

// compile_shaders(device, sources) compiles them side by side, and gives a number for each.
static int compile_shaders(lua_State *L) {
  State *state = enter(L);
  Device device = check_gpu(L, state, 1, "compile");
  const char *name = "main", **sources = check_texts(L, 2);
  Sources all = {device, (int)lua_objlen(L, 2), 1, sources, &name};
  return push_compiled(L, state, "compile", &all);
}

// precompile(capability, sources) compiles CUDA sources side by side, with or without a GPU.
static int precompile(lua_State *L) {
  State *state = enter(L);
  int capability = (int)luaL_checkinteger(L, 1);
  const char **sources = check_texts(L, 2);
  check(L, state, "compile", cuda_precompile(capability, (int)lua_objlen(L, 2), sources));
  return 0;
}

const luaL_Reg stream_functions[] = {
    {"use_stream", use_stream},
    {"drain", drain},
    {"record", record},
    {"await", await},
    {"reached", reached},
    {"elapsed", elapsed},
    {"matmul_mode", matmul_mode},
    {"compile", compile},
    {"precompile", precompile},
    {"compile_shaders", compile_shaders},
    {NULL, NULL},
};
