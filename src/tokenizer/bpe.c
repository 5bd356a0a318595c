#include "tokenizer/bpe.h"

void bpe_init(Bpe *bpe) {
  *bpe = (Bpe){.unknown = ABSENT};
  for (int byte = 0; byte < 256; byte++) bpe->byte_ids[byte] = ABSENT;
}

void bpe_free(Bpe *bpe) {
  splitter_free(&bpe->splitter);
  dictionary_free(&bpe->ids);
  dictionary_free(&bpe->ranks);
  free(bpe->merges.at);
  free(bpe->tokens.at);
  free(bpe->texts.at);
  bpe_init(bpe);
}

Error bpe_define(Bpe *bpe, int32_t id, Span text, bool is_special) {
  if (id < 0 || id >= MAX_VOCABULARY) return fail("ids must be below %d", MAX_VOCABULARY);
  while (bpe->tokens.count <= (size_t)id) PUSH(&bpe->tokens, (TokenText){0});
  TRY(bytes_append(&bpe->texts, text));
  bpe->tokens.at[id] = (TokenText){bpe->texts.count - text.length, text.length, true, is_special};
  return NULL;
}

Error bpe_add_token(Bpe *bpe, int32_t id, Span bytes) {
  TRY(bpe_define(bpe, id, bytes, false));
  if (bytes.length == 1) bpe->byte_ids[(uint8_t)bytes.data[0]] = id;
  return dictionary_set(&bpe->ids, bytes, id);
}

Error bpe_add_piece(Bpe *bpe, int32_t id, Span spelling, Span text, bool is_byte) {
  TRY(bpe_define(bpe, id, text, false));
  bpe->tokens.at[id].is_byte = is_byte;
  TRY(splitter_add_joints(&bpe->splitter, spelling));
  return dictionary_set(&bpe->ids, spelling, id);
}

Error bpe_add_merge(Bpe *bpe, Merge merge) {
  PUSH(&bpe->merges, merge);
  int32_t rank = (int32_t)bpe->merges.count - 1;
  return dictionary_set(&bpe->ranks, PAIR_KEY(merge.left, merge.right), rank);
}

Error append_symbols(const Bpe *bpe, Span word, Symbols *symbols) {
  if (symbols->count + word.length > INT32_MAX) return "the text has over 2 GiB of words";
  TRY(RESERVE(symbols, word.length));
  int32_t previous = ABSENT;
  for (size_t i = 0; i < word.length; i++) {
    int32_t id = bpe->byte_ids[(uint8_t)word.data[i]], place = (int32_t)symbols->count;
    if (id == ABSENT) continue;
    symbols->at[symbols->count++] = (Symbol){id, previous, ABSENT};
    if (previous != ABSENT) symbols->at[previous].next = place;
    previous = place;
  }
  return NULL;
}

// Appends to the only word in `symbols`, which has room.
static void link_symbol(Symbols *symbols, int32_t id) {
  int32_t place = (int32_t)symbols->count++;
  symbols->at[place] = (Symbol){id, place - 1, ABSENT};
  if (place > 0) symbols->at[place - 1].next = place;
}

static bool has_bytes(const Bpe *bpe, Span character) {
  for (size_t i = 0; i < character.length; i++) {
    if (bpe->byte_ids[(uint8_t)character.data[i]] == ABSENT) return false;
  }
  return true;
}

// As in the tokenizers library, an unknown token is owed until the next character that has a token.
static Error link_characters(const Bpe *bpe, Span word, Symbols *symbols) {
  if (word.length > INT32_MAX) return "the text has a word of over 2 GiB";
  TRY(RESERVE(symbols, word.length));
  bool is_owed = false;
  for (size_t at = 0, end = 0; at < word.length; at = end) {
    end = at + character_length(word, at);
    Span character = span_part(word, at, end);
    int32_t id = dictionary_get(&bpe->ids, character);
    if (id == ABSENT && has_bytes(bpe, character)) {
      while (at < end) link_symbol(symbols, bpe->byte_ids[(uint8_t)word.data[at++]]);
      continue;
    }
    if (is_owed && (id != ABSENT || !bpe->fuses_unknown)) link_symbol(symbols, bpe->unknown);
    is_owed = id == ABSENT && bpe->unknown != ABSENT;
    if (id != ABSENT) link_symbol(symbols, id);
  }
  if (is_owed) link_symbol(symbols, bpe->unknown);
  return NULL;
}

enum { MOST_SEEN = 1 << 17, LONGEST_SEEN = 64 };  // words, and bytes of one

static Error offer_pair(Encoder *encoder, int32_t place) {
  const Symbol *symbols = encoder->symbols.at;
  if (place == ABSENT || symbols[place].next == ABSENT) return NULL;
  int32_t rank = dictionary_get(&encoder->bpe->ranks,
                                PAIR_KEY(symbols[place].id, symbols[symbols[place].next].id));
  return rank == ABSENT ? NULL : queue_add(&encoder->queue, (Ranked){rank, place});
}

static Error take_id(void *context, int32_t id) {
  PUSH(((Encoder *)context)->ids, id);
  return NULL;
}

static Error merge_word(Encoder *encoder, Span word) {
  const Bpe *bpe = encoder->bpe;
  encoder->symbols.count = 0;
  TRY((bpe->is_of_characters ? link_characters : append_symbols)(bpe, word, &encoder->symbols));
  Symbol *symbols = encoder->symbols.at;
  int32_t count = (int32_t)encoder->symbols.count;
  for (int32_t place = 0; place < count; place++) TRY(offer_pair(encoder, place));
  while (encoder->queue.count > 0) {
    Ranked best = queue_take(&encoder->queue);
    const Merge *merge = &bpe->merges.at[best.order];
    int32_t place = (int32_t)best.tie;
    if (!has_pair(symbols, place, merge->left, merge->right)) continue;
    join_symbols(symbols, place, merge->joined);
    TRY(offer_pair(encoder, symbols[place].previous));
    TRY(offer_pair(encoder, place));
  }
  for (int32_t place = count ? 0 : ABSENT; place != ABSENT; place = symbols[place].next) {
    PUSH(encoder->ids, symbols[place].id);
  }
  return NULL;
}

static Error remember_word(Encoder *encoder, Span word, size_t start) {
  Ids *ids = encoder->ids, *runs = &encoder->runs;
  if (encoder->seen.entries.count == MOST_SEEN) {  // the common words soon come back
    dictionary_free(&encoder->seen);
    runs->count = 0;
  }
  int32_t place = (int32_t)runs->count;
  PUSH(runs, (int32_t)(ids->count - start));
  for (size_t i = start; i < ids->count; i++) PUSH(runs, ids->at[i]);
  return dictionary_set(&encoder->seen, word, place);
}

static Error take_word(void *context, Span word) {
  Encoder *encoder = context;
  const Bpe *bpe = encoder->bpe;
  Ids *ids = encoder->ids;
  int32_t whole = bpe->takes_whole_words ? dictionary_get(&bpe->ids, word) : ABSENT;
  if (whole != ABSENT) return take_id(encoder, whole);
  if (word.length == 1 || word.length > LONGEST_SEEN) return merge_word(encoder, word);

  int32_t place = dictionary_get(&encoder->seen, word);
  if (place != ABSENT) {
    const int32_t *run = &encoder->runs.at[place];
    TRY(RESERVE(ids, (size_t)run[0]));
    for (int32_t i = 1; i <= run[0]; i++) ids->at[ids->count++] = run[i];
    return NULL;
  }
  size_t start = ids->count;
  TRY(merge_word(encoder, word));
  return remember_word(encoder, word, start);
}

Error encoder_run(Encoder *encoder, Span text, bool splits_special, Start start, Ids *ids) {
  encoder->ids = ids;
  Sink sink = {take_word, take_id, encoder, splits_special, start};
  Error error = splitter_run(&encoder->bpe->splitter, text, &sink);
  free(encoder->symbols.at);  // these two are as large as the longest word needed
  free(encoder->queue.at);
  *encoder = (Encoder){encoder->bpe, .seen = encoder->seen, .runs = encoder->runs};
  return error;
}

void encoder_free(Encoder *encoder) {
  dictionary_free(&encoder->seen);
  free(encoder->runs.at);
  *encoder = (Encoder){encoder->bpe};
}
