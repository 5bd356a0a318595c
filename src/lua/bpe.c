// A tokenizer's encoder as a userdata. Ids count from 1 on Lua's side of these functions.
#include "tokenizer/bpe.h"

#include <inttypes.h>

#include "core/device.h"
#include "lua/binding.h"
#include "tokenizer/batch.h"

#define BATCH "neap.batch"
#define BPE "neap.bpe"
#define NAME "tokenizer"

// The lists hold results until Lua has them, so that an error leaks nothing.
typedef struct Box {
  Bpe bpe;
  Encoder encoder;  // for the short texts of `locate`, which share their words
  Ids ids;
  Ranges offsets;
  Bytes bytes, text;
  Merges learned;
} Box;

static Box *check_box(lua_State *L) { return luaL_checkudata(L, 1, BPE); }

static Span check_span(lua_State *L, int index) {
  Span span = {0};
  span.data = luaL_checklstring(L, index, &span.length);
  return span;
}

static int32_t check_id(lua_State *L, int index) {
  lua_Number id = luaL_checknumber(L, index);
  luaL_argcheck(L, id >= 1 && id <= MAX_VOCABULARY, index, "no such id");
  return (int32_t)id - 1;
}

static int free_box(lua_State *L) {
  Box *box = check_box(L);
  bpe_free(&box->bpe);
  encoder_free(&box->encoder);
  free(box->ids.at);
  free(box->offsets.at);
  free(box->bytes.at);
  free(box->text.at);
  free(box->learned.at);
  *box = (Box){box->bpe};
  return 0;
}

// add_token(bpe, id, bytes)
static int add_token(lua_State *L) {
  check(L, enter(L), NAME, bpe_add_token(&check_box(L)->bpe, check_id(L, 2), check_span(L, 3)));
  return 0;
}

// define(bpe, id, text, is_special, is_byte)
static int define(lua_State *L) {
  Bpe *bpe = &check_box(L)->bpe;
  check(L, enter(L), NAME, bpe_define(bpe, check_id(L, 2), check_span(L, 3), lua_toboolean(L, 4)));
  bpe->tokens.at[check_id(L, 2)].is_byte = lua_toboolean(L, 5);
  return 0;
}

// add_merge(bpe, left, right, joined)
static int add_merge(lua_State *L) {
  Merge merge = {check_id(L, 2), check_id(L, 3), check_id(L, 4)};
  check(L, enter(L), NAME, bpe_add_merge(&check_box(L)->bpe, merge));
  return 0;
}

// add_added(bpe, id, text, is_special, is_normalised, strips_left, strips_right, is_single_word)
static int add_added(lua_State *L) {
  Splitter *splitter = &check_box(L)->bpe.splitter;
  Added token = {check_id(L, 2),      lua_toboolean(L, 4), lua_toboolean(L, 5),
                 lua_toboolean(L, 6), lua_toboolean(L, 7), lua_toboolean(L, 8)};
  check(L, enter(L), NAME, splitter_add_token(splitter, check_span(L, 3), token));
  return 0;
}

static Span optional_span(lua_State *L, int index) {
  return lua_isnoneornil(L, index) ? LITERAL("") : check_span(L, index);
}

// add_edit(bpe, kind, from?, to?)
static int add_edit(lua_State *L) {
  static const char *const kinds[] = {"NFC",
                                      "NFD",
                                      "NFKC",
                                      "NFKD",
                                      "prepend",
                                      "replace",
                                      "replace_matches",
                                      "charsmap",
                                      "strip_left",
                                      "strip_right",
                                      "lowercase",
                                      "drop_marks",
                                      "drop_nonspacing_marks",
                                      "clean_as_bert",
                                      "clean_as_nmt",
                                      "space_ideographs",
                                      NULL};
  Normalizer *normalizer = &check_box(L)->bpe.splitter.normalizer;
  EditKind kind = luaL_checkoption(L, 2, NULL, kinds);
  Span from = optional_span(L, 3), to = optional_span(L, 4);
  check(L, enter(L), NAME, normalizer_add(normalizer, kind, from, to));
  return 0;
}

// normalise(bpe, text), where the text is UTF-8
static int normalise_text(lua_State *L) {
  Splitter *splitter = &check_box(L)->bpe.splitter;
  Text text = {check_span(L, 2)};
  luaL_argcheck(L, utf8_valid_length(text.span) == text.span.length, 2, "not UTF-8");
  check(L, enter(L), NAME, normalizer_run(&splitter->normalizer, true, &text, &splitter->scratch));
  lua_pushlstring(L, text.span.data, text.span.length);
  return 1;
}

// add_stage(bpe, kind, behavior?, pattern?, is_inverted)
static int add_stage(lua_State *L) {
  static const char *const kinds[] = {"pattern", "white_space", "punctuation", "mark", "space",
                                      "never",   "first",       "always",      NULL};
  static const char *const behaviours[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                           "MergedWithNext", "Contiguous", NULL};
  Splitter *splitter = &check_box(L)->bpe.splitter;
  Stage stage = {luaL_checkoption(L, 2, NULL, kinds),
                 luaL_checkoption(L, 3, "Isolated", behaviours), lua_toboolean(L, 5)};
  check(L, enter(L), NAME, splitter_add_stage(splitter, stage, optional_span(L, 4)));
  return 0;
}

// add_piece(bpe, id, spelling, score, text, is_byte)
static int add_piece(lua_State *L) {
  Bpe *bpe = &check_box(L)->bpe;
  Span spelling = check_span(L, 3), text = check_span(L, 5);
  double score = luaL_checknumber(L, 4);
  check(L, enter(L), NAME,
        bpe_add_piece(bpe, check_id(L, 2), spelling, text, lua_toboolean(L, 6), score));
  return 0;
}

// limit_words(bpe, prefix, longest), for WordPiece, once the pieces are added.
static int limit_words(lua_State *L) {
  Lexicon *lexicon = &check_box(L)->bpe.lexicon;
  Span prefix = check_span(L, 2);
  bool is_text = utf8_valid_length(prefix) == prefix.length;
  lexicon->inner_root = is_text ? lexicon_find(lexicon, prefix) : ABSENT;
  lexicon->longest_word = (size_t)luaL_checknumber(L, 3);
  return 0;
}

// trim_offsets(bpe, keeps_prefix)
static int trim_offsets(lua_State *L) {
  check_box(L)->bpe.trimming = lua_toboolean(L, 2) ? TRIMS_BUT_PREFIX : TRIMS_SPACES;
  return 0;
}

// use_characters(bpe, byte_ids, unknown?, fuses_unknown, keeps_words), once the pieces are added.
// The ids are by byte, from 0. With `keeps_words`, words are not cut at their joints.
static int use_characters(lua_State *L) {
  Bpe *bpe = &check_box(L)->bpe;
  luaL_checktype(L, 2, LUA_TTABLE);
  bpe->is_of_characters = true;
  bpe->unknown = lua_toboolean(L, 3) ? check_id(L, 3) : ABSENT;
  bpe->fuses_unknown = lua_toboolean(L, 4);
  if (lua_toboolean(L, 5)) dictionary_free(&bpe->splitter.joints);
  for (int byte = 0; byte < 256; byte++) {
    lua_rawgeti(L, 2, byte);
    bpe->byte_ids[byte] = lua_toboolean(L, -1) ? check_id(L, -1) : ABSENT;
    lua_pop(L, 1);
  }
  return 0;
}

// find(bpe, bytes) gives an id or nothing.
static int find(lua_State *L) {
  int32_t id = dictionary_get(&check_box(L)->bpe.ids, check_span(L, 2));
  lua_pushinteger(L, id + 1);
  return id != ABSENT;
}

static const TokenText *token_of(const Bpe *bpe, int64_t id) {
  bool is_inside = id >= 1 && (size_t)id <= bpe->tokens.count;
  return is_inside && bpe->tokens.at[id - 1].is_defined ? &bpe->tokens.at[id - 1] : NULL;
}

// bytes(bpe, id) gives a string and whether the token is special, or nothing.
static int bytes(lua_State *L) {
  const Bpe *bpe = &check_box(L)->bpe;
  const TokenText *token = token_of(bpe, check_id(L, 2) + 1);
  if (!token) return 0;
  lua_pushlstring(L, bpe->texts.at + token->start, token->length);
  lua_pushboolean(L, token->is_special);
  return 2;
}

// encode(bpe, text, splits_special, follows_token)
static int encode(lua_State *L) {
  State *state = enter(L);
  Box *box = check_box(L);
  Span text = check_span(L, 2);
  bool splits_special = lua_toboolean(L, 3);
  Start start = lua_toboolean(L, 4) ? AFTER_TOKEN : AT_START;
  Handle *handle = push_handle(L, state);
  box->ids.count = 0;
  Encoder encoder = {&box->bpe};
  Error error = encoder_run(&encoder, text, splits_special, start, &box->ids);
  encoder_free(&encoder);
  check(L, state, "encode", error);
  Ids ids = box->ids;  // taken out, as a finalizer may run while the tensor is made
  box->ids = (Ids){0};
  Array layout;
  array_init(&layout, INT64, 1, &(int64_t){(int64_t)ids.count});
  error = tensor_new(&state->tape.context.heap, CPU, &layout, &handle->tensor);
  for (size_t i = 0; !error && i < ids.count; i++) {
    ((int64_t *)handle->tensor->array.data)[i] = ids.at[i] + 1;
  }
  free(ids.at);
  check(L, state, "encode", error);
  return 1;
}

// locate(bpe, text, splits_special, wants_offsets) gives a list of ids, and perhaps one of the
// first and last byte of each; or else nil and a cause.
static int locate(lua_State *L) {
  Box *box = check_box(L);
  Span text = check_span(L, 2);
  bool wants_offsets = lua_toboolean(L, 4);
  box->ids.count = box->offsets.count = 0;
  box->encoder.bpe = &box->bpe;
  box->encoder.offsets = wants_offsets ? &box->offsets : NULL;
  Error error = encoder_run(&box->encoder, text, lua_toboolean(L, 3), AT_START, &box->ids);
  if (!error && box->ids.count > 1 << 24) error = "the text has over 2^24 tokens";
  if (error) {
    lua_pushnil(L);
    lua_pushstring(L, error);
    return 2;
  }
  Ids ids = box->ids;  // taken out, as a finalizer may run while the lists are made
  Ranges offsets = box->offsets;
  box->ids = (Ids){0};
  box->offsets = (Ranges){0};
  lua_createtable(L, (int)ids.count, 0);
  for (int i = 0; i < (int)ids.count; i++) {
    lua_pushinteger(L, ids.at[i] + 1);
    lua_rawseti(L, -2, i + 1);
  }
  if (wants_offsets) lua_createtable(L, 2 * (int)offsets.count, 0);
  for (int i = 0; i < 2 * (int)offsets.count; i++) {
    lua_pushinteger(L, i % 2 ? offsets.at[i / 2].end : offsets.at[i / 2].begin + 1);
    lua_rawseti(L, -2, i + 1);
  }
  free(ids.at);
  free(offsets.at);
  return 1 + wants_offsets;
}

// As in the tokenizers library, a run of byte tokens with any flaw is U+FFFD throughout.
static Error end_run(size_t start, Bytes *out) {
  size_t count = out->count - start;
  if (count == 0 || utf8_valid_length((Span){out->at + start, count}) == count) return NULL;
  for (out->count = start; count > 0; count--) TRY(bytes_append(out, REPLACEMENT));
  return NULL;
}

// A model's vocabulary may be padded past its tokenizer's, so an id with no token gives nothing.
static Error gather_bytes(const Bpe *bpe, const Array *ids, bool skips_special, bool is_whole,
                          Bytes *out) {
  bool ends_runs = is_whole && bpe->is_of_characters;
  size_t run = 0;
  for (int64_t i = 0; i < ids->shape[0]; i++) {
    int64_t id = ((const int64_t *)ids->data)[i * ids->stride[0]];
    const TokenText *token = token_of(bpe, id);
    if (id < 1) {
      return fail("no token has id %" PRId64 "; ids are in 1..%zu%s", id, bpe->tokens.count,
                  id == 0 ? " (add 1 to 0-based ids)" : "");
    }
    if (!token || (skips_special && token->is_special)) continue;
    if (ends_runs && !token->is_byte) TRY(end_run(run, out));
    TRY(bytes_append(out, (Span){bpe->texts.at + token->start, token->length}));
    if (!token->is_byte) run = out->count;
  }
  return ends_runs ? end_run(run, out) : NULL;
}

// decode(bpe, ids, skips_special, held, is_final) gives text, and the bytes that are now held back.
static int decode(lua_State *L) {
  State *state = enter(L);
  Box *box = check_box(L);
  const Tensor *ids = check_tensor(L, state, 2, "decode");
  check(L, state, "decode", tensor_check_readable(&state->tape.context.heap, ids));
  luaL_argcheck(L,
                device_has_host_memory(tensor_device(ids)) && ids->array.dtype == INT64 &&
                    ids->array.ndim == 1,
                2, "not an int64 vector on the CPU");
  box->bytes.count = box->text.count = 0;
  check(L, state, "decode", bytes_append(&box->bytes, check_span(L, 4)));
  const Bpe *bpe = &box->bpe;
  bool skips = lua_toboolean(L, 3), is_final = lua_toboolean(L, 5);
  bool is_whole = is_final && box->bytes.count == 0;
  check(L, state, "decode", gather_bytes(bpe, &ids->array, skips, is_whole, &box->bytes));
  Span all = {box->bytes.at, box->bytes.count};
  size_t held = 0;
  check(L, state, "decode", utf8_repair(all, is_final, bpe->is_of_characters, &box->text, &held));
  lua_pushlstring(L, box->text.at, box->text.count);
  lua_pushlstring(L, all.data + all.length - held, held);
  return 2;
}

// train(bpe, text, size, most?) gives the left and right ids of each merge, in one list.
static int train(lua_State *L) {
  Box *box = check_box(L);
  Merges *learned = &box->learned;
  learned->count = 0;
  size_t most = (size_t)luaL_optnumber(L, 4, 0x1p53);
  check(L, enter(L), "train",
        bpe_train(&box->bpe, check_span(L, 2), most, check_id(L, 3) + 1, learned));
  lua_createtable(L, 2 * (int)learned->count, 0);
  for (int i = 0; i < 2 * (int)learned->count; i++) {
    lua_pushinteger(L, (i % 2 ? learned->at[i / 2].right : learned->at[i / 2].left) + 1);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

// find_cut(bpe, text, from) gives how many bytes, `from` or more, can be encoded apart, or nothing.
static int find_cut(lua_State *L) {
  const Splitter *splitter = &check_box(L)->bpe.splitter;
  size_t from = (size_t)luaL_checknumber(L, 3), cut = 0;
  check(L, enter(L), "encode", splitter_find_cut(splitter, check_span(L, 2), from, &cut));
  lua_pushnumber(L, (double)cut);
  return cut > 0;
}

// Gives the userdata on top of the stack its methods. The state is at index 1.
static void set_class(lua_State *L, const char *name, const luaL_Reg *methods) {
  if (luaL_newmetatable(L, name)) {
    add_functions(L, methods);
    lua_pushvalue(L, -1);
    lua_setfield(L, -2, "__index");
  }
  lua_setmetatable(L, -2);
}

// start(batch, texts, leaders) begins to encode each text, after its leader if that is an id.
static int start_batch(lua_State *L) {
  Batch *batch = luaL_checkudata(L, 1, BATCH);
  luaL_argcheck(L, batch->pieces.count == 0, 1, "it has not finished");
  luaL_checktype(L, 2, LUA_TTABLE);
  luaL_checktype(L, 3, LUA_TTABLE);
  lua_getfenv(L, 1);
  lua_pushvalue(L, 2);
  lua_rawseti(L, -2, 2);
  for (int i = 1; i <= (int)lua_objlen(L, 2); i++) {
    lua_rawgeti(L, 2, i);
    lua_rawgeti(L, 3, i);
    int32_t leader = lua_toboolean(L, -1) ? check_id(L, -1) : ABSENT;
    check(L, enter(L), "encode", batch_add(batch, check_span(L, -2), leader));
    lua_pop(L, 2);
  }
  batch_start(batch);
  return 0;
}

// finish(batch, width) gives the ids as a token file has them, or nil, a cause and the text's
// place.
static int finish_batch(lua_State *L) {
  Batch *batch = luaL_checkudata(L, 1, BATCH);
  Error error = batch_finish(batch, luaL_checkint(L, 2) == 2 ? 2 : 4);
  if (!error) {
    lua_pushlstring(L, batch->packed.at, batch->packed.count);
    return 1;
  }
  lua_pushnil(L);
  lua_pushstring(L, error);
  lua_pushnumber(L, (double)batch->failed + 1);
  return 3;
}

static int close_batch(lua_State *L) {
  batch_free(luaL_checkudata(L, 1, BATCH));
  return 0;
}

static const luaL_Reg batch_methods[] = {
    {"__gc", close_batch},    {"close", close_batch}, {"start", start_batch},
    {"finish", finish_batch}, {NULL, NULL},
};

// batch(bpe). Its environment keeps the bpe and the texts alive for its threads.
static int new_batch(lua_State *L) {
  const Bpe *bpe = &check_box(L)->bpe;
  lua_settop(L, 1);
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_insert(L, 1);
  batch_init(lua_newuserdata(L, sizeof(Batch)), bpe, cpu_threads());
  set_class(L, BATCH, batch_methods);
  lua_newtable(L);
  lua_pushvalue(L, 2);
  lua_rawseti(L, -2, 1);
  lua_setfenv(L, -2);
  return 1;
}

static const luaL_Reg methods[] = {
    {"__gc", free_box},
    {"add_token", add_token},
    {"define", define},
    {"add_merge", add_merge},
    {"add_added", add_added},
    {"add_stage", add_stage},
    {"find", find},
    {"bytes", bytes},
    {"encode", encode},
    {"decode", decode},
    {"train", train},
    {"find_cut", find_cut},
    {"batch", new_batch},
    {"add_edit", add_edit},
    {"add_piece", add_piece},
    {"use_characters", use_characters},
    {"limit_words", limit_words},
    {"trim_offsets", trim_offsets},
    {"normalise", normalise_text},
    {"locate", locate},
    {NULL, NULL},
};

// new_bpe(model, takes_whole_words)
static int new_bpe(lua_State *L) {
  static const char *const models[] = {"BPE", "WordPiece", "Unigram", NULL};
  Model model = luaL_checkoption(L, 1, NULL, models);
  bool takes_whole_words = lua_toboolean(L, 2);
  lua_settop(L, 0);
  lua_pushvalue(L, lua_upvalueindex(1));
  Box *box = lua_newuserdata(L, sizeof *box);
  *box = (Box){0};
  bpe_init(&box->bpe);
  box->bpe.model = model;
  box->bpe.takes_whole_words = takes_whole_words;
  set_class(L, BPE, methods);
  return 1;
}

// scan_utf8(bytes) gives how many at the start are UTF-8, and how many are ASCII.
static int scan_utf8(lua_State *L) {
  Span text = check_span(L, 1);
  lua_pushnumber(L, (double)utf8_valid_length(text));
  lua_pushnumber(L, (double)ascii_length(text));
  return 2;
}

const luaL_Reg bpe_functions[] = {{"new_bpe", new_bpe}, {"scan_utf8", scan_utf8}, {NULL, NULL}};
