// Finds where a long text can be cut. Tokenizers have any patterns, so a likely place is tried: the
// text round it must split into the same words whole as in two.
#include "core/digest.h"
#include "tokenizer/splitter.h"

enum {
  REACH = 256,  // bytes on each side of a place, besides the longest added token
  TRIES = 64,   // after so many in vain, the search leaps
  LEAP = 1 << 15,
};

static Error digest_word(void *context, Text word) {
  uint64_t *digest = context;
  *digest = (*digest + digest_of(word.span.data, word.span.length)) * 0x9e3779b97f4a7c15u;
  return NULL;
}

static Error digest_added(void *context, int32_t id, Text text) {
  (void)text;
  return digest_word(context, (Text){{(const char *)&id, sizeof id}});
}

static bool is_inside_character(Span text, size_t at) { return (text.data[at] & 0xc0) == 0x80; }

static size_t character_start(Span text, size_t at) {
  while (at > 0 && is_inside_character(text, at)) at--;
  return at;
}

// Characters of one kind are seldom in different words. Past ASCII, the kind is the first byte.
static int kind_of(char first) {
  uint8_t byte = (uint8_t)first, lower = byte | 0x20;
  if (byte >= 0x80) return byte;
  if (byte <= ' ') return ' ';
  if (byte >= '0' && byte <= '9') return '0';
  return lower >= 'a' && lower <= 'z' ? 'a' : '.';
}

// Two starts, so that a pattern which counts characters from the start does not pass by luck.
static Error try_cut(const Splitter *splitter, Span text, size_t at, size_t reach, bool *holds) {
  size_t begin = character_start(text, at - reach), end = character_start(text, at + reach);
  *holds = true;
  for (int start = 0; start < 2 && *holds; start++, begin += character_length(text, begin)) {
    uint64_t whole = 0, halves = 0;
    Sink sink = {digest_word, digest_added, &whole, true, AFTER_TEXT};
    TRY(splitter_run(splitter, span_part(text, begin, end), &sink));
    sink.context = &halves;
    TRY(splitter_run(splitter, span_part(text, begin, at), &sink));
    TRY(splitter_run(splitter, span_part(text, at, end), &sink));
    *holds = whole == halves;
  }
  return NULL;
}

Error splitter_find_cut(const Splitter *splitter, Span text, size_t from, size_t *cut) {
  size_t reach = REACH + splitter->longest_added, tries = 0;
  for (size_t at = from > reach ? from : reach; at + reach < text.length; at++) {
    if (is_inside_character(text, at)) continue;
    if (kind_of(text.data[at]) == kind_of(text.data[character_start(text, at - 1)])) continue;
    bool holds = false;
    TRY(try_cut(splitter, text, at, reach, &holds));
    *cut = at;
    if (holds) return NULL;
    if (++tries % TRIES == 0) at += LEAP;
  }
  *cut = 0;
  return NULL;
}
