// Readers and writers. A function that fails for the file's sake gives nil and the cause, to which
// lua/neap/io/file.lua adds the file's name.
#include <errno.h>
#include <unistd.h>
#include <zlib.h>

#include "io/tokens.h"
#include "io/writer.h"
#include "lua/binding.h"

#define READER "neap.reader"
#define TOKENS "neap.tokens"
#define WRITER "neap.writer"

int answer(lua_State *L, Error error) {
  if (!error) return 1;
  lua_pushnil(L);
  lua_pushstring(L, error);
  return 2;
}

static int answer_number(lua_State *L, Error error, int64_t number) {
  lua_pushnumber(L, (double)number);
  return answer(L, error);
}

// Anything that is no size of a file becomes -1.
static int64_t to_size(lua_State *L, int index) {
  double size = luaL_checknumber(L, index);
  return size >= 0 && size <= 0x1p53 ? (int64_t)size : -1;
}

void *push_object(lua_State *L, size_t size, const char *type, lua_CFunction close) {
  if (luaL_newmetatable(L, type)) {
    lua_pushcfunction(L, close);
    lua_setfield(L, -2, "__gc");
  }
  void *object = lua_newuserdata(L, size);
  lua_insert(L, -2);
  lua_setmetatable(L, -2);
  return object;
}

static int close_reader(lua_State *L) {
  reader_close(luaL_checkudata(L, 1, READER));
  return 0;
}

// open_reader(path)
static int open_reader(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  return answer(L, reader_open(push_object(L, sizeof(Reader), READER, close_reader), path));
}

// reader_status(reader) gives the file's size and the range's CRC-32 so far.
static int reader_status(lua_State *L) {
  const Reader *reader = luaL_checkudata(L, 1, READER);
  lua_pushnumber(L, (double)reader->size);
  lua_pushnumber(L, reader->crc);
  return 2;
}

// read_range(reader, offset, bytes, is_summing)
static int read_range(lua_State *L) {
  Error error = reader_range(luaL_checkudata(L, 1, READER), to_size(L, 2), to_size(L, 3),
                             lua_toboolean(L, 4));
  return answer_number(L, error, 0);
}

// redirect_reader(reader, pull, source) takes two addresses.
static int redirect_reader(lua_State *L) {
  uintptr_t pull = (uintptr_t)luaL_checknumber(L, 2), source = (uintptr_t)luaL_checknumber(L, 3);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  reader_redirect(luaL_checkudata(L, 1, READER), (Pull)pull, (void *)source);
  return 0;
}

// read_string(reader, bytes)
static int read_string(lua_State *L) {
  Reader *reader = luaL_checkudata(L, 1, READER);
  int64_t bytes = to_size(L, 2);
  luaL_argcheck(L, bytes >= 0, 2, "not a size");
  char *buffer = lua_newuserdata(L, (size_t)bytes);
  Error error = reader_bytes(reader, buffer, bytes);
  if (!error) lua_pushlstring(L, buffer, (size_t)bytes);
  return answer(L, error);
}

// Reads a dtype at `index`, and a shape after it.
static Error to_layout(lua_State *L, State *state, int index, Array *layout) {
  DType dtype = check_dtype(L, state, index, "load");
  luaL_argcheck(L, dtype != NO_DTYPE && lua_istable(L, index + 1), index, "not a layout");
  int64_t shape[MAX_DIMS];
  int ndim = (int)lua_objlen(L, index + 1);
  if (ndim > MAX_DIMS) return fail("it has %d dimensions; the limit is %d", ndim, MAX_DIMS);
  for (int d = 0; d < ndim; d++) {
    lua_rawgeti(L, index + 1, d + 1);
    shape[d] = to_size(L, -1);
    lua_pop(L, 1);
    if (shape[d] < 0) return "its shape is too large; the limit is 2^48 elements";
  }
  array_init(layout, dtype, ndim, shape);
  return array_check_size(layout);
}

// read_tensor(reader, dtype, shape, unsigned_size or nil, is_big_endian, may_map)
static int read_tensor(lua_State *L) {
  State *state = enter(L);
  Reader *reader = luaL_checkudata(L, 1, READER);
  Array layout = {0};
  Error error = to_layout(L, state, 2, &layout);
  if (error) return answer(L, error);
  int size = dtype_size(layout.dtype);
  Encoding encoding = {luaL_optint(L, 4, size), !lua_isnoneornil(L, 4), lua_toboolean(L, 5)};
  luaL_argcheck(L, encoding.size > 0 && encoding.size <= size, 4, "wider than the dtype");
  bool may_map = lua_toboolean(L, 6);
  Handle *handle = push_handle(L, state);
  Heap *heap = &state->tape.context.heap;
  return answer(L, reader_tensor(reader, heap, &layout, encoding, may_map, &handle->tensor));
}

static int close_tokens(lua_State *L) {
  tokens_close(luaL_checkudata(L, 1, TOKENS));
  return 0;
}

// open_tokens(reader, offset, width)
static int open_tokens(lua_State *L) {
  const Reader *reader = luaL_checkudata(L, 1, READER);
  int64_t offset = to_size(L, 2);
  int width = luaL_checkint(L, 3);
  luaL_argcheck(L, offset >= 0 && (width == 2 || width == 4), 2, "not a layout");
  Tokens *tokens = push_object(L, sizeof(Tokens), TOKENS, close_tokens);
  return answer(L, tokens_open(tokens, reader, offset, width));
}

// An entry of the list at index 2, counted from 0.
static int64_t start_of(lua_State *L, int run) {
  lua_rawgeti(L, 2, run + 1);
  int64_t start = to_size(L, -1) - 1;
  lua_pop(L, 1);
  return start;
}

// read_tokens(tokens, starts, length) gives a row for each start.
static int read_tokens(lua_State *L) {
  State *state = enter(L);
  const Tokens *tokens = luaL_checkudata(L, 1, TOKENS);
  luaL_checktype(L, 2, LUA_TTABLE);
  if (state->tape.context.heap.trace) return answer(L, READ_WHILE_TRACING);
  int64_t runs = (int64_t)lua_objlen(L, 2), length = to_size(L, 3);
  Array layout;
  array_init(&layout, INT64, 2, (int64_t[]){runs, length});
  Handle *handle = push_handle(L, state);
  Error error = tensor_new(&state->tape.context.heap, CPU, &layout, &handle->tensor);
  if (!error) error = tokens_check(tokens);
  for (int run = 0; run < runs && !error; run++) {
    int64_t *row = (int64_t *)handle->tensor->array.data + run * length;
    error = tokens_read(tokens, start_of(L, run), length, row);
  }
  return answer(L, error);
}

// prefetch_tokens(tokens, starts, length)
static int prefetch_tokens(lua_State *L) {
  const Tokens *tokens = luaL_checkudata(L, 1, TOKENS);
  luaL_checktype(L, 2, LUA_TTABLE);
  for (int run = 0; run < (int)lua_objlen(L, 2); run++) {
    tokens_prefetch(tokens, start_of(L, run), to_size(L, 3));
  }
  return 0;
}

static int close_writer(lua_State *L) {
  writer_close(luaL_checkudata(L, 1, WRITER));
  return 0;
}

// open_writer(path)
static int open_writer(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  return answer(L, writer_open(push_object(L, sizeof(Writer), WRITER, close_writer), path));
}

// write_range(writer, is_summing) gives the file's size and the last range's CRC-32.
static int write_range(lua_State *L) {
  Writer *writer = luaL_checkudata(L, 1, WRITER);
  uint32_t crc = writer->crc;
  writer_range(writer, lua_toboolean(L, 2));
  lua_pushnumber(L, (double)writer->size);
  lua_pushnumber(L, crc);
  return 2;
}

// write_string(writer, bytes, offset or nil) appends, or overwrites at the offset.
static int write_string(lua_State *L) {
  Writer *writer = luaL_checkudata(L, 1, WRITER);
  size_t bytes = 0;
  const char *data = luaL_checklstring(L, 2, &bytes);
  Error error = lua_isnoneornil(L, 3) ? writer_bytes(writer, data, (int64_t)bytes)
                                      : writer_patch(writer, to_size(L, 3), data, (int64_t)bytes);
  return answer_number(L, error, writer->size);
}

// write_tensor(writer, x)
static int write_tensor(lua_State *L) {
  State *state = enter(L);
  Writer *writer = luaL_checkudata(L, 1, WRITER);
  const Tensor *x = check_tensor(L, state, 2, "save");
  check(L, state, "save", tensor_check_readable(&state->tape.context.heap, x));
  const Array *a = &x->array;
  luaL_argcheck(L, device_has_host_memory(tensor_device(x)) && array_is_contiguous(a), 2,
                "not dense on the CPU");
  Error error = writer_bytes(writer, a->data, array_count(a) * dtype_size(a->dtype));
  return answer_number(L, error, writer->size);
}

// commit(writer)
static int commit(lua_State *L) {
  return answer_number(L, writer_commit(luaL_checkudata(L, 1, WRITER)), 0);
}

// crc32(bytes, crc) gives the CRC-32 of what had that one, followed by these bytes.
static int extend_crc(lua_State *L) {
  size_t bytes = 0;
  const char *data = luaL_checklstring(L, 1, &bytes);
  lua_pushnumber(L, (double)crc32_z((uint32_t)to_size(L, 2), (const Bytef *)data, bytes));
  return 1;
}

// exists(path)
static int exists(lua_State *L) {
  lua_pushboolean(
      L, access(luaL_checkstring(L, 1), F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR));
  return 1;
}

const luaL_Reg file_functions[] = {
    {"exists", exists},
    {"crc32", extend_crc},
    {"open_tokens", open_tokens},
    {"read_tokens", read_tokens},
    {"prefetch_tokens", prefetch_tokens},
    {"open_reader", open_reader},
    {"close_reader", close_reader},
    {"reader_status", reader_status},
    {"read_range", read_range},
    {"redirect_reader", redirect_reader},
    {"read_string", read_string},
    {"read_tensor", read_tensor},
    {"open_writer", open_writer},
    {"close_writer", close_writer},
    {"write_range", write_range},
    {"write_string", write_string},
    {"write_tensor", write_tensor},
    {"commit", commit},
    {NULL, NULL},
};
