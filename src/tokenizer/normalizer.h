// What is done to a text before it is split into words: a list of edits, in any order.
#pragma once

#include "tokenizer/pattern.h"
#include "tokenizer/unicode.h"

enum { MAX_EDITS = 32, MAX_EDIT_LENGTH = 64 };
enum { MAX_GROWTH = 6 };  // enough for two edits that make U+2581 of a byte

typedef enum EditKind {
  NFC,
  NFD,
  NFKC,
  NFKD,
  PREPEND,          // `to`
  REPLACE,          // each `from` by `to`
  REPLACE_MATCHES,  // of the pattern `from`
  CHARSMAP,         // SentencePiece's compiled rules, in `from`
  STRIP_LEFT,
  STRIP_RIGHT,
  // The rest look at one character at a time.
  LOWERCASE,
  DROP_MARKS,
  DROP_NONSPACING_MARKS,
  CLEAN_AS_BERT,
  CLEAN_AS_NMT,
  SPACE_IDEOGRAPHS,
} EditKind;

typedef struct Edit {
  EditKind kind;
  Bytes from, to;
  Pattern pattern;
} Edit;

// All zeros changes nothing.
typedef struct Normalizer {
  LIST(Edit) edits;
  size_t growth;  // of a text by REPLACE: the sum of how many times each may lengthen it
} Normalizer;

// What one thread normalises in. It starts as all zeros.
typedef struct Scratch {
  Draft drafts[2];
  Region *region;
} Scratch;

Error normalizer_add(Normalizer *normalizer, EditKind kind, Span from, Span to);

// Points `*text` at its edited form, which may lie in `scratch`.
Error normalizer_run(const Normalizer *normalizer, bool takes_prefix, Text *text, Scratch *scratch);

// Writes `to` for each `from`.
Error replace_all(Rewriter *writer, Span from, Span to);

void normalizer_free(Normalizer *normalizer);
void scratch_free(Scratch *scratch);
