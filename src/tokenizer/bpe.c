#include "tokenizer/bpe.h"

void bpe_init(Bpe *bpe) {
  *bpe = (Bpe){.unknown = ABSENT};
  for (int byte = 0; byte < 256; byte++) bpe->byte_ids[byte] = ABSENT;
}

void bpe_free(Bpe *bpe) {
  splitter_free(&bpe->splitter);
  lexicon_free(&bpe->lexicon);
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

Error bpe_add_piece(Bpe *bpe, int32_t id, Span spelling, Span text, bool is_byte, double score) {
  TRY(bpe_define(bpe, id, text, false));
  bpe->tokens.at[id].is_byte = is_byte;
  if (bpe->model != MERGES) return lexicon_add(&bpe->lexicon, spelling, id, score);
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

static Error note_extent(Encoder *encoder, size_t begin, size_t end) {
  if (encoder->offsets) PUSH(&encoder->extents, (Range){(uint32_t)begin, (uint32_t)end});
  return NULL;
}

static Error link_bytes(Encoder *encoder, Span word) {
  for (size_t at = 0; encoder->offsets && at < word.length; at++) {
    if (encoder->bpe->byte_ids[(uint8_t)word.data[at]] == ABSENT) continue;
    TRY(note_extent(encoder, at, at + 1));
  }
  return append_symbols(encoder->bpe, word, &encoder->symbols);
}

// Appends to the only word in the symbols, which have room.
static Error link_symbol(Encoder *encoder, int32_t id, size_t begin, size_t end) {
  Symbols *symbols = &encoder->symbols;
  int32_t place = (int32_t)symbols->count++;
  symbols->at[place] = (Symbol){id, place - 1, ABSENT};
  if (place > 0) symbols->at[place - 1].next = place;
  return note_extent(encoder, begin, end);
}

static bool has_bytes(const Bpe *bpe, Span character) {
  for (size_t i = 0; i < character.length; i++) {
    if (bpe->byte_ids[(uint8_t)character.data[i]] == ABSENT) return false;
  }
  return true;
}

// As in the tokenizers library, an unknown token is owed until the next character that has a token.
static Error link_characters(Encoder *encoder, Span word) {
  const Bpe *bpe = encoder->bpe;
  if (word.length > INT32_MAX) return "the text has a word of over 2 GiB";
  TRY(RESERVE(&encoder->symbols, word.length));
  size_t owed_begin = 0, owed_end = 0;  // which is 0 while nothing is owed
  for (size_t at = 0, end = 0; at < word.length; at = end) {
    end = at + character_length(word, at);
    Span character = span_part(word, at, end);
    int32_t id = dictionary_get(&bpe->ids, character);
    if (id == ABSENT && has_bytes(bpe, character)) {
      for (; at < end; at++) {
        TRY(link_symbol(encoder, bpe->byte_ids[(uint8_t)word.data[at]], at, at + 1));
      }
      continue;
    }
    if (owed_end && (id != ABSENT || !bpe->fuses_unknown)) {
      TRY(link_symbol(encoder, bpe->unknown, owed_begin, owed_end));
      owed_end = 0;
    }
    if (id != ABSENT) {
      TRY(link_symbol(encoder, id, at, end));
    } else if (bpe->unknown != ABSENT) {
      owed_begin = owed_end ? owed_begin : at;
      owed_end = end;
    }
  }
  return owed_end ? link_symbol(encoder, bpe->unknown, owed_begin, owed_end) : NULL;
}

enum { MOST_SEEN = 1 << 17, LONGEST_SEEN = 64 };  // words, and bytes of one

static Error offer_pair(Encoder *encoder, int32_t place) {
  const Symbol *symbols = encoder->symbols.at;
  if (place == ABSENT || symbols[place].next == ABSENT) return NULL;
  int32_t rank = dictionary_get(&encoder->bpe->ranks,
                                PAIR_KEY(symbols[place].id, symbols[symbols[place].next].id));
  return rank == ABSENT ? NULL : queue_add(&encoder->queue, (Ranked){rank, place});
}

// Leaves out the source of the spaces at each end of a token. In a word of bytes, only U+0020
// counts.
static Range trim(const Encoder *encoder, Text token, bool is_of_bytes) {
  Span text = token.span;
  size_t begin = 0, end = text.length;
  if (is_of_bytes) {
    while (begin < text.length && text.data[begin] == ' ') begin++;
    while (end > 0 && text.data[end - 1] == ' ') end--;
  } else {
    begin = leading_space(text);
    end -= trailing_space(text);
  }
  Range range = {token.sources[0].begin, token.sources[text.length - 1].end};
  bool is_first = encoder->offsets->count == 0 || range.begin == 0;
  bool is_prefix = encoder->bpe->trimming == TRIMS_BUT_PREFIX && is_first;
  if (begin > 0 && !(is_prefix && begin == character_length(text, 0))) {
    range.begin = token.sources[begin - 1].end;
  }
  if (end < text.length) range.end = token.sources[end].begin;
  if (range.end < range.begin) range.end = range.begin;
  return range;
}

static Error take_token(Encoder *encoder, int32_t id, Text token, bool is_of_bytes) {
  PUSH(encoder->ids, id);
  if (!encoder->offsets || !token.sources) return NULL;
  Range range = {token.sources[0].begin, token.sources[token.span.length - 1].end};
  if (encoder->bpe->trimming != KEEPS_SPACES) range = trim(encoder, token, is_of_bytes);
  PUSH(encoder->offsets, range);
  return NULL;
}

static Error take_added(void *context, int32_t id, Text text) {
  return take_token(context, id, text, false);
}

static Error merge_word(Encoder *encoder, Text word) {
  const Bpe *bpe = encoder->bpe;
  encoder->symbols.count = encoder->extents.count = 0;
  TRY((bpe->is_of_characters ? link_characters : link_bytes)(encoder, word.span));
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
    Text token = word;
    if (encoder->offsets) {
      int32_t last = (symbols[place].next == ABSENT ? count : symbols[place].next) - 1;
      Range first = encoder->extents.at[place], final = encoder->extents.at[last];
      token = text_part(word, first.begin, final.end > first.end ? final.end : first.end);
    }
    TRY(take_token(encoder, symbols[place].id, token, true));
  }
  return NULL;
}

static Error take_unknown(Encoder *encoder, Text text) {
  const Bpe *bpe = encoder->bpe;
  if (bpe->unknown == ABSENT)
    return "the text has a character with no token, and there is no unk_id";
  if (!has_bytes(bpe, text.span)) return take_token(encoder, bpe->unknown, text, true);
  for (size_t at = 0; at < text.span.length; at++) {
    TRY(take_token(encoder, bpe->byte_ids[(uint8_t)text.span.data[at]], text, true));
  }
  return NULL;
}

static Error encode_word(Encoder *encoder, Text word) {
  const Bpe *bpe = encoder->bpe;
  if (bpe->model == MERGES) return merge_word(encoder, word);
  Parts *parts = &encoder->parts;
  parts->count = 0;
  TRY(bpe->model == WORD_PIECE
          ? lexicon_cut_greedily(&bpe->lexicon, word.span, parts)
          : lexicon_cut_by_score(&bpe->lexicon, word.span, bpe->unknown, &encoder->paths, parts));
  for (size_t i = 0; i < parts->count; i++) {
    Text token = text_part(word, i ? parts->at[i - 1].end : 0, parts->at[i].end);
    int32_t id = parts->at[i].id;
    TRY(id == ABSENT ? take_unknown(encoder, token) : take_token(encoder, id, token, true));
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

static Error take_word(void *context, Text text) {
  Span word = text.span;
  Encoder *encoder = context;
  const Bpe *bpe = encoder->bpe;
  Ids *ids = encoder->ids;
  int32_t whole = bpe->takes_whole_words ? dictionary_get(&bpe->ids, word) : ABSENT;
  if (whole != ABSENT) return take_token(encoder, whole, text, true);
  if (word.length == 1 || word.length > LONGEST_SEEN || encoder->offsets) {
    return encode_word(encoder, text);
  }

  int32_t place = dictionary_get(&encoder->seen, word);
  if (place != ABSENT) {
    const int32_t *run = &encoder->runs.at[place];
    TRY(RESERVE(ids, (size_t)run[0]));
    for (int32_t i = 1; i <= run[0]; i++) ids->at[ids->count++] = run[i];
    return NULL;
  }
  size_t start = ids->count;
  TRY(encode_word(encoder, text));
  return remember_word(encoder, word, start);
}

Error encoder_run(Encoder *encoder, Span text, bool splits_special, Start start, Ids *ids) {
  encoder->ids = ids;
  Sink sink = {take_word, take_added, encoder, splits_special, start, encoder->offsets != NULL};
  Error error = splitter_run(&encoder->bpe->splitter, text, &sink);
  free(encoder->symbols.at);  // these are as large as the longest word needed
  free(encoder->queue.at);
  free(encoder->extents.at);
  free(encoder->parts.at);
  free(encoder->paths.at);
  *encoder = (Encoder){encoder->bpe, .seen = encoder->seen, .runs = encoder->runs};
  return error;
}

void encoder_free(Encoder *encoder) {
  dictionary_free(&encoder->seen);
  free(encoder->runs.at);
  *encoder = (Encoder){encoder->bpe};
}
