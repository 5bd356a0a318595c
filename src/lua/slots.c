// Ties each handle to its userdata. A finalizer for every tensor would cost as much as a small op,
// so the userdata have none: a weak table lists them by slot, and after each cycle of the collector
// one finalizer frees the handles whose entries have gone.
#include <limits.h>
#include <stdlib.h>

#include "lua/binding.h"

// The userdata of a tensor. It may outlive its handle, whose slot then has another serial.
typedef struct Ticket {
  const State *state;
  uint64_t serial;
  size_t slot;
} Ticket;

enum { PAGE_SLOTS = 256 };  // handles come in pages, so that they never move

static Handle *handle_at(const Slots *slots, size_t slot) {
  return &slots->pages[slot / PAGE_SLOTS][slot % PAGE_SLOTS];
}

void unlink_handle(Handle *handle) {
  handle->older->newer = handle->newer;
  handle->newer->older = handle->older;
  handle->older = handle->newer = handle;
}

void free_handle(State *state, Handle *handle) {
  if (!handle->serial) return;
  unlink_handle(handle);
  handle->serial = 0;
  handle->newer = state->slots.vacant;
  state->slots.vacant = handle;
  tensor_replace(&handle->tensor, NULL);
}

// Leaves garbage whose finalizer is `reap`.
static void watch_collector(lua_State *L, State *state) {
  lua_newuserdata(L, 0);
  lua_rawgeti(L, LUA_REGISTRYINDEX, state->slots.watcher);
  lua_setmetatable(L, -2);
  lua_pushnil(L);
  lua_replace(L, -2);  // even above the top, a stack slot could keep it alive
  lua_pop(L, 1);
  state->slots.is_watching = true;
}

// By the end of a cycle, most tensors have left the cache.
static inline __attribute__((always_inline)) void prefetch(const Tensor *later,
                                                           const Tensor *soon) {
  if (later) prefetch_piece(later, sizeof *later);
  if (soon) prefetch_piece(soon->storage, sizeof *soon->storage);
}

static int reap(lua_State *L) {
  State *state = lua_touserdata(L, lua_upvalueindex(1));
  Slots *slots = &state->slots;
  slots->is_watching = false;
  lua_rawgeti(L, LUA_REGISTRYINDEX, slots->tickets);
  for (size_t slot = slots->count; slot-- > 0;) {
    Handle *handle = handle_at(slots, slot);
    if (!handle->serial) continue;
    if (slot >= 16)
      prefetch(handle_at(slots, slot - 16)->tensor, handle_at(slots, slot - 8)->tensor);
    lua_rawgeti(L, -1, handle->slot);
    if (lua_isnil(L, -1)) free_handle(state, handle);
    lua_pop(L, 1);
  }
  if (slots->count) watch_collector(L, state);
  return 0;
}

static Error add_page(Slots *slots) {
  size_t used = slots->count / PAGE_SLOTS;
  if (slots->count > INT_MAX - PAGE_SLOTS) return OUT_OF_HOST_MEMORY;
  Handle **pages = realloc(slots->pages, (used + 1) * sizeof(Handle *));
  if (!pages) return OUT_OF_HOST_MEMORY;
  slots->pages = pages;
  Handle *page = pages[used] = malloc(PAGE_SLOTS * sizeof *page);
  if (!page) return OUT_OF_HOST_MEMORY;
  for (int i = PAGE_SLOTS - 1; i >= 0; i--) {
    page[i] = (Handle){.newer = slots->vacant, .slot = (int)slots->count + i};
    slots->vacant = &page[i];
  }
  slots->count += PAGE_SLOTS;
  return NULL;
}

Handle *push_handle(lua_State *L, State *state) {
  Slots *slots = &state->slots;
  if (!slots->is_watching) watch_collector(L, state);
  Ticket *ticket = lua_newuserdata(L, sizeof *ticket);
  if (!slots->vacant) check(L, state, "tensor", add_page(slots));
  Handle *handle = slots->vacant, *head = &state->handles;
  *ticket = (Ticket){state, ++state->serial, (size_t)handle->slot};
  lua_rawgeti(L, LUA_REGISTRYINDEX, slots->tickets);
  lua_pushvalue(L, -2);
  lua_rawseti(L, -2, handle->slot);  // may raise, but runs no finalizer
  lua_pop(L, 1);
  slots->vacant = handle->newer;
  *handle = (Handle){NULL, head->older, head, ticket->serial, L, handle->slot};
  head->older = head->older->newer = handle;
  lua_rawgeti(L, LUA_REGISTRYINDEX, state->metatable);
  lua_setmetatable(L, -2);
  return handle;
}

Handle *to_handle(lua_State *L, State *state, int index) {
  const Ticket *ticket = lua_touserdata(L, index);
  if (!ticket || lua_objlen(L, index) != sizeof *ticket || ticket->state != state) return NULL;
  Slots *slots = &state->slots;
  if (ticket->slot >= slots->count) return &slots->freed;
  Handle *handle = handle_at(slots, ticket->slot);
  return handle->serial == ticket->serial ? handle : &slots->freed;
}

void open_slots(lua_State *L, State *state) {
  static const luaL_Reg metamethods[] = {{"__gc", reap}, {NULL, NULL}};
  state->handles.older = state->handles.newer = &state->handles;
  push_weak_table(L, "v");
  state->slots.tickets = luaL_ref(L, LUA_REGISTRYINDEX);
  lua_newtable(L);
  add_functions(L, metamethods);
  state->slots.watcher = luaL_ref(L, LUA_REGISTRYINDEX);
}

void close_slots(State *state) {
  Slots *slots = &state->slots;
  for (size_t slot = 0; slot < slots->count; slot++) free_handle(state, handle_at(slots, slot));
  for (size_t page = 0; page < slots->count / PAGE_SLOTS; page++) free(slots->pages[page]);
  free(slots->pages);
  slots->pages = NULL;
  slots->vacant = NULL;
  slots->count = 0;
}
