// Regular expressions over well-formed UTF-8, through PCRE2, which is opened when first needed.
#pragma once

#include "tokenizer/list.h"

typedef struct Pattern {
  void *code, *match;
} Pattern;

// `pattern_free` is due even if this fails.
Error pattern_compile(Pattern *pattern, Span source);

// Finds the first match from `from` on that is not empty. With none, both ends are the text's.
Error pattern_find(const Pattern *pattern, Span text, size_t from, size_t *begin, size_t *end);

void pattern_free(Pattern *pattern);
