// Regular expressions over well-formed UTF-8, through Oniguruma, which is opened when first needed.
// Hugging Face's tokenizers use it too, and other engines read many patterns differently.
#pragma once

#include "tokenizer/list.h"

typedef struct Pattern {
  void *code;
} Pattern;

// What searches work in, so that threads can share a pattern. The first search makes it.
typedef struct Region Region;

typedef struct Match {
  size_t begin, end;  // with no match, both are the text's length
  bool is_found;
} Match;

// `pattern_free` is due even if this fails.
Error pattern_compile(Pattern *pattern, Span source);

// Finds the first match from `from` on, which may be empty.
Error pattern_find(const Pattern *pattern, Region **region, Span text, size_t from, Match *match);

// Whether a match begins at `at`.
Error pattern_holds(const Pattern *pattern, Span text, size_t at, bool *holds);

void pattern_free(Pattern *pattern);
void region_free(Region *region);
