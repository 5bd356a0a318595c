#include "tokenizer/bpe.h"

void bpe_init(Bpe *bpe) {
  *bpe = (Bpe){0};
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

enum { MOST_SEEN = 1 << 16, LONGEST_SEEN = 64 };  // words, and bytes of one

typedef struct Run {
  size_t start, count;  // in the encoder's `ids`
} Run;

typedef struct Encoder {
  const Bpe *bpe;
  Ids *ids;
  Symbols symbols;
  Queue queue;      // ranks and places of merges, some of which no longer apply
  Dictionary seen;  // word -> place in `runs`, so that a word is merged once
  LIST(Run) runs;
} Encoder;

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
  TRY(append_symbols(bpe, word, &encoder->symbols));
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

static Error take_word(void *context, Span word) {
  Encoder *encoder = context;
  const Bpe *bpe = encoder->bpe;
  Ids *ids = encoder->ids;
  int32_t whole = bpe->takes_whole_words ? dictionary_get(&bpe->ids, word) : ABSENT;
  if (whole != ABSENT) return take_id(encoder, whole);
  if (word.length == 1 || word.length > LONGEST_SEEN) return merge_word(encoder, word);

  int32_t place = dictionary_get(&encoder->seen, word);
  if (place != ABSENT) {
    Run run = encoder->runs.at[place];
    TRY(RESERVE(ids, run.count));
    for (size_t i = 0; i < run.count; i++) ids->at[ids->count++] = ids->at[run.start + i];
    return NULL;
  }
  size_t start = ids->count;
  TRY(merge_word(encoder, word));
  if (encoder->runs.count == MOST_SEEN) return NULL;
  PUSH(&encoder->runs, (Run){start, ids->count - start});
  return dictionary_set(&encoder->seen, word, (int32_t)encoder->runs.count - 1);
}

Error bpe_encode(Bpe *bpe, Span text, bool splits_special, Ids *ids) {
  Encoder encoder = {bpe, ids};
  Error error =
      splitter_run(&bpe->splitter, text, &(Sink){take_word, take_id, &encoder, splits_special});
  free(encoder.symbols.at);
  free(encoder.queue.at);
  dictionary_free(&encoder.seen);
  free(encoder.runs.at);
  return error;
}
