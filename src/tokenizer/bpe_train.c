// Learns merges. Each distinct word is held once, and each pair knows where it stands, so a merge
// costs only as much as it changes.
#include "tokenizer/bpe.h"

typedef struct Pair {
  int32_t left, right;
  int64_t count;
  Ids places;  // rising; the pair has since left some
} Pair;

typedef struct Trainer {
  Dictionary words;  // word -> how often it comes
  size_t most;       // bytes of those
  Symbols symbols;
  Ids weights;       // for each symbol, how often its word comes
  Dictionary known;  // pair of ids -> place in `pairs`
  LIST(Pair) pairs;
  size_t queued;  // how many of the pairs have entered the queue
  Queue queue;    // a pair's count only falls after it enters, so the queue may overstate it
} Trainer;

static Error count_word(void *context, Text word) {
  Trainer *trainer = context;
  if (trainer->words.keys.count > trainer->most) return NULL;
  int32_t *count = NULL;
  TRY(dictionary_place(&trainer->words, word.span, &count));
  *count = *count == ABSENT ? 1 : *count + 1;
  return NULL;
}

static Error skip_added(void *context, int32_t id, Text text) {
  (void)context, (void)id, (void)text;
  return NULL;
}

// Counts the pair that starts at `place` in (sign 1) or out (-1).
static Error tally(Trainer *trainer, int32_t place, int64_t sign) {
  const Symbol *symbols = trainer->symbols.at;
  if (place == ABSENT || symbols[place].next == ABSENT) return NULL;
  int32_t left = symbols[place].id, right = symbols[symbols[place].next].id, *known = NULL;
  TRY(dictionary_place(&trainer->known, PAIR_KEY(left, right), &known));
  if (*known == ABSENT) {
    *known = (int32_t)trainer->pairs.count;
    PUSH(&trainer->pairs, (Pair){left, right});
  }
  Pair *pair = &trainer->pairs.at[*known];
  pair->count += sign * trainer->weights.at[place];
  if (sign > 0) PUSH(&pair->places, place);
  return NULL;
}

static Error lay_out_words(Trainer *trainer, const Bpe *bpe) {
  for (size_t i = 0; i < trainer->words.entries.count; i++) {
    TRY(append_symbols(bpe, dictionary_key(&trainer->words, i), &trainer->symbols));
    while (trainer->weights.count < trainer->symbols.count) {
      PUSH(&trainer->weights, trainer->words.entries.at[i].value);
    }
  }
  for (size_t place = 0; place < trainer->weights.count; place++) {
    TRY(tally(trainer, (int32_t)place, 1));
  }
  return NULL;
}

static Error enqueue(Trainer *trainer, const Pair *pair) {
  Ranked item = {-pair->count, (int64_t)pair->left << 32 | pair->right};
  return pair->count > 0 ? queue_add(&trainer->queue, item) : NULL;
}

// Leaves `*best` NULL when no pair is left.
static Error find_best(Trainer *trainer, Pair **best) {
  while (trainer->queued < trainer->pairs.count) {
    TRY(enqueue(trainer, &trainer->pairs.at[trainer->queued++]));
  }
  for (*best = NULL; !*best && trainer->queue.count > 0;) {
    Ranked top = queue_take(&trainer->queue);
    Span key = PAIR_KEY((int32_t)(top.tie >> 32), (int32_t)(top.tie & INT32_MAX));
    Pair *pair = &trainer->pairs.at[dictionary_get(&trainer->known, key)];
    if (pair->count == -top.order) *best = pair;
    if (!*best) TRY(enqueue(trainer, pair));
  }
  return NULL;
}

static Error merge_everywhere(Trainer *trainer, Merge merge, Ids places) {
  Symbol *symbols = trainer->symbols.at;
  for (size_t i = 0; i < places.count; i++) {
    int32_t place = places.at[i];
    if (!has_pair(symbols, place, merge.left, merge.right)) continue;
    TRY(tally(trainer, symbols[place].previous, -1));
    TRY(tally(trainer, place, -1));
    TRY(tally(trainer, symbols[place].next, -1));
    join_symbols(symbols, place, merge.joined);
    TRY(tally(trainer, symbols[place].previous, 1));
    TRY(tally(trainer, place, 1));
  }
  return NULL;
}

static Error learn(Trainer *trainer, Bpe *bpe, Span text, int32_t size, Merges *merges) {
  TRY(splitter_run(&bpe->splitter, text, &(Sink){count_word, skip_added, trainer}));
  TRY(lay_out_words(trainer, bpe));
  for (int32_t id = (int32_t)bpe->tokens.count; id < size; id++) {
    Pair *best = NULL;
    TRY(find_best(trainer, &best));
    if (!best) break;
    Merge merge = {best->left, best->right, id};
    PUSH(merges, merge);
    TRY(merge_everywhere(trainer, merge, best->places));
  }
  return NULL;
}

Error bpe_train(Bpe *bpe, Span text, size_t most, int32_t size, Merges *merges) {
  Trainer trainer = {.most = most};
  Error error = learn(&trainer, bpe, text, size, merges);
  for (size_t i = 0; i < trainer.pairs.count; i++) free(trainer.pairs.at[i].places.at);
  dictionary_free(&trainer.words);
  dictionary_free(&trainer.known);
  free(trainer.symbols.at);
  free(trainer.weights.at);
  free(trainer.pairs.at);
  free(trainer.queue.at);
  return error;
}
