// Pictures. A function that fails for a file's sake gives nil and the cause, to which
// lua/neap/image adds the file's name. Sizes and options have been checked there.
#include "io/image_batch.h"
#include "io/image_formats.h"
#include "io/reader.h"
#include "lua/binding.h"

#define HELD "neap.image_memory"
#define BATCH "neap.image_batch"

static const char *const FILTERS[] = {"nearest", "bilinear", "bicubic", "lanczos", NULL};
static const char *const CROPS[] = {"none", "center", "random", NULL};

// Memory that a function holds while Lua may raise.
typedef struct Held {
  Image image;
  Encoded encoded;
  Taps taps;
} Held;

typedef struct Pending {
  ImageBatch batch;
  Tensor *out;  // which no scope can free under the threads
  const char *paths[];
} Pending;

static void release(Held *held) {
  image_free(&held->image);
  taps_free(&held->taps);
  if (held->encoded.release) held->encoded.release(held->encoded.bytes);
  held->encoded = (Encoded){0};
}

static int collect_held(lua_State *L) {
  release(lua_touserdata(L, 1));
  return 0;
}

static Held *push_held(lua_State *L) {
  Held *held = push_object(L, sizeof *held, HELD, collect_held);
  *held = (Held){0};
  return held;
}

static Error new_bytes(State *state, int ndim, const int64_t *shape, Tensor **out) {
  Array layout;
  array_init(&layout, UINT8, ndim, shape);
  TRY(array_check_size(&layout));
  return tensor_new(&state->tape.context.heap, CPU, &layout, out);
}

static Error new_picture(State *state, int64_t channels, int64_t height, int64_t width,
                         Tensor **out, Picture *view) {
  TRY(picture_check_size(height, width));
  TRY(new_bytes(state, 3, (int64_t[]){channels, height, width}, out));
  *view = picture_planar((uint8_t *)(*out)->array.data, channels, height, width);
  return NULL;
}

static Picture check_picture(lua_State *L, State *state, int index) {
  const Tensor *x = check_tensor(L, state, index, "image");
  check(L, state, "image", tensor_check_readable(&state->tape.context.heap, x));
  const Array *a = &x->array;
  luaL_argcheck(L, device_has_host_memory(tensor_device(x)) && a->dtype == UINT8 && a->ndim == 3,
                index, "not a picture on the CPU");
  return (Picture){(uint8_t *)a->data, a->shape[0],  a->shape[1], a->shape[2],
                   a->stride[0],       a->stride[1], a->stride[2]};
}

// decode_image(text, is_path, channels)
static int decode_image(lua_State *L) {
  State *state = enter(L);
  size_t size = 0;
  const char *text = luaL_checklstring(L, 1, &size);
  int channels = luaL_checkint(L, 3);
  if (state->tape.context.heap.trace) return answer(L, READ_WHILE_TRACING);
  Held *held = push_held(L);
  Handle *handle = push_handle(L, state);
  Error error = lua_toboolean(L, 2)
                    ? image_read(&held->image, text, channels)
                    : image_decode(&held->image, (const uint8_t *)text, size, channels);
  Picture from = held->image.view, to;
  if (!error)
    error = new_picture(state, from.channels, from.height, from.width, &handle->tensor, &to);
  if (!error) picture_copy(from, to);
  release(held);
  return answer(L, error);
}

// encode_image(x, quality) gives the bytes of a JPEG, or with no quality, of a PNG.
static int encode_image(lua_State *L) {
  Picture from = check_picture(L, enter(L), 1);
  int quality = luaL_optint(L, 2, 0);
  Held *held = push_held(L);
  Error error = image_new(&held->image, from.channels, from.height, from.width);
  if (error) return answer(L, error);
  picture_copy(from, held->image.view);
  error = quality ? jpeg_encode(held->image.view, quality, &held->encoded)
                  : png_encode(held->image.view, &held->encoded);
  if (!error) lua_pushlstring(L, held->encoded.bytes, held->encoded.size);
  release(held);
  return answer(L, error);
}

// resize_image(x, height, width, filter)
static int resize_image(lua_State *L) {
  State *state = enter(L);
  int64_t height = luaL_checkinteger(L, 2), width = luaL_checkinteger(L, 3);
  Filter filter = luaL_checkoption(L, 4, NULL, FILTERS);
  Picture from = check_picture(L, state, 1), to;
  Handle *handle = push_handle(L, state);
  check(L, state, "resize", new_picture(state, from.channels, height, width, &handle->tensor, &to));
  check(L, state, "resize", picture_resize(from, filter, height, width, 0, 0, to));
  return 1;
}

// resize_taps(from, to, filter, is_whole) gives lists of the first samples, from 1, and of the
// weights, and what the weights have been multiplied by.
static int resize_taps(lua_State *L) {
  State *state = enter(L);
  int64_t from = luaL_checkinteger(L, 1), to = luaL_checkinteger(L, 2);
  Filter filter = luaL_checkoption(L, 3, NULL, FILTERS);
  bool is_whole = lua_toboolean(L, 4);
  Held *held = push_held(L);
  const Taps *taps = &held->taps;
  check(L, state, "resize", taps_init(&held->taps, filter, from, to));
  lua_newtable(L);
  for (int i = 0; i < to; i++) {
    lua_pushinteger(L, taps->firsts[i] + 1);
    lua_rawseti(L, -2, i + 1);
  }
  lua_newtable(L);
  for (int k = 0; k < to * taps->span; k++) {
    lua_pushnumber(L, is_whole ? taps->whole[k] : taps->weights[k]);
    lua_rawseti(L, -2, k + 1);
  }
  lua_pushinteger(L, is_whole ? 1 << taps->shift : 1);
  release(held);
  return 3;
}

// Reads the four numbers from `index` on.
static BoxRanges check_ranges(lua_State *L, int index) {
  return (BoxRanges){{luaL_checknumber(L, index), luaL_checknumber(L, index + 1)},
                     {luaL_checknumber(L, index + 2), luaL_checknumber(L, index + 3)}};
}

// random_box(height, width, seed, number, ranges...) gives top and left from 1, height and width.
static int draw_box(lua_State *L) {
  Box box = random_box(luaL_checkinteger(L, 1), luaL_checkinteger(L, 2), check_ranges(L, 5),
                       (uint64_t)luaL_checkinteger(L, 3), luaL_checkinteger(L, 4));
  lua_pushinteger(L, box.top + 1);
  lua_pushinteger(L, box.left + 1);
  lua_pushinteger(L, box.height);
  lua_pushinteger(L, box.width);
  return 4;
}

// stop_images(pending)
static int stop_images(lua_State *L) {
  Pending *pending = luaL_checkudata(L, 1, BATCH);
  image_batch_stop(&pending->batch);
  tensor_replace(&pending->out, NULL);
  return 0;
}

// start_images(paths, first, seed, threads, channels, height, width, filter, crop, shorter_side,
// may_flip, ranges...). The list of paths must not change.
static int start_images(lua_State *L) {
  State *state = enter(L);
  luaL_checktype(L, 1, LUA_TTABLE);
  if (state->tape.context.heap.trace) raise_error(L, state, "batches", READ_WHILE_TRACING);
  int count = (int)lua_objlen(L, 1), threads = luaL_checkint(L, 4);
  int64_t first = luaL_checkinteger(L, 2);
  Recipe r = {.seed = (uint64_t)luaL_checkinteger(L, 3),
              .channels = luaL_checkint(L, 5),
              .height = luaL_checkinteger(L, 6),
              .width = luaL_checkinteger(L, 7),
              .filter = luaL_checkoption(L, 8, NULL, FILTERS),
              .crop = luaL_checkoption(L, 9, NULL, CROPS),
              .shorter_side = luaL_checkinteger(L, 10),
              .may_flip = lua_toboolean(L, 11),
              .ranges = check_ranges(L, 12)};
  Pending *p = push_object(L, sizeof *p + (size_t)count * sizeof *p->paths, BATCH, stop_images);
  *p = (Pending){{r, p->paths, count, first}};
  lua_pushvalue(L, 1);
  lua_setfenv(L, -2);  // which keeps the paths alive
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 1, i + 1);
    luaL_checktype(L, -1, LUA_TSTRING);
    p->paths[i] = lua_tostring(L, -1);
    lua_pop(L, 1);
  }
  int64_t shape[] = {count, r.channels, r.height, r.width};
  check(L, state, "batches", new_bytes(state, 4, shape, &p->out));
  p->batch.out = (uint8_t *)p->out->array.data;
  image_batch_start(&p->batch, threads);
  return 1;
}

// finish_images(pending) gives the batch, or nil, the cause and the path.
static int finish_images(lua_State *L) {
  State *state = enter(L);
  Pending *pending = luaL_checkudata(L, 1, BATCH);
  luaL_argcheck(L, pending->out, 1, "stopped");
  if (state->tape.context.heap.trace) raise_error(L, state, "batches", READ_WHILE_TRACING);
  Handle *handle = push_handle(L, state);
  int64_t failed = 0;
  Error error = image_batch_finish(&pending->batch, &failed);
  if (!error) handle->tensor = tensor_retain(pending->out);
  tensor_replace(&pending->out, NULL);
  if (!error) return 1;
  answer(L, error);
  lua_pushstring(L, pending->paths[failed]);
  return 3;
}

const luaL_Reg image_functions[] = {
    {"decode_image", decode_image},
    {"encode_image", encode_image},
    {"resize_image", resize_image},
    {"resize_taps", resize_taps},
    {"random_box", draw_box},
    {"start_images", start_images},
    {"finish_images", finish_images},
    {"stop_images", stop_images},
    {NULL, NULL},
};
