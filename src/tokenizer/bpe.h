// A vocabulary, and byte-pair encoding or another model over it. Ids count from 0 here, as in the
// files.
#pragma once

#include "tokenizer/lexicon.h"
#include "tokenizer/splitter.h"

enum { MAX_VOCABULARY = 1 << 22 };

// A token within a word, in a list that merges shorten.
typedef struct Symbol {
  int32_t id;              // ABSENT once it has joined the one before
  int32_t previous, next;  // places, or ABSENT at the ends of the word
} Symbol;

typedef LIST(Symbol) Symbols;

typedef struct Merge {
  int32_t left, right, joined;
} Merge;

typedef LIST(Merge) Merges;

typedef struct TokenText {
  size_t start, length;  // in `texts`
  bool is_defined, is_special;
  bool is_byte;  // it stands for a byte of a character that has no token
} TokenText;

typedef enum Model { MERGES, WORD_PIECE, UNIGRAM } Model;

// Whether a token's offsets leave out its spaces. The last keeps one that starts the text.
typedef enum Trimming { KEEPS_SPACES, TRIMS_SPACES, TRIMS_BUT_PREFIX } Trimming;

typedef struct Bpe {
  Splitter splitter;
  Model model;
  Trimming trimming;
  Lexicon lexicon;   // of the models that have no merges
  Dictionary ids;    // bytes -> id
  Dictionary ranks;  // pair of ids -> place in `merges`
  Merges merges;
  int32_t byte_ids[256];
  bool takes_whole_words;  // a word that is a token needs no merges
  // As in SentencePiece, a word may start as characters. One with no token is then its bytes, if
  // they all have one, or else `unknown`, if that is not ABSENT.
  bool is_of_characters, fuses_unknown;
  int32_t unknown;
  LIST(TokenText) tokens;  // by id
  Bytes texts;
} Bpe;

void bpe_init(Bpe *bpe);
void bpe_free(Bpe *bpe);

// Says what an id decodes to.
Error bpe_define(Bpe *bpe, int32_t id, Span text, bool is_special);

// Defines a token that words are made of.
Error bpe_add_token(Bpe *bpe, int32_t id, Span bytes);

// The same where words start as characters. The token decodes to `text`, which may be one byte.
// Only Unigram has scores.
Error bpe_add_piece(Bpe *bpe, int32_t id, Span spelling, Span text, bool is_byte, double score);

// Earlier merges are applied first.
Error bpe_add_merge(Bpe *bpe, Merge merge);

// What one thread encodes with. It starts as all zeros but for `bpe`.
typedef struct Encoder {
  const Bpe *bpe;
  Ids *ids;         // being appended to
  Ranges *offsets;  // if set, it gets the source of each id of the next run
  Symbols symbols;
  Ranges extents;  // of the symbols in their word, if there are `offsets`
  Parts parts;
  Paths paths;
  Queue queue;      // ranks and places of merges, some of which no longer apply
  Dictionary seen;  // word -> place in `runs`, so that a word is merged once
  Ids runs;         // each is a count, and that many ids
} Encoder;

// Appends to `ids`. A byte that has no token is left out.
Error encoder_run(Encoder *encoder, Span text, bool splits_special, Start start, Ids *ids);
void encoder_free(Encoder *encoder);

// Learns merges from `text` until there are `size` tokens or no pairs. `bpe` has a token for each
// byte, and no merges. The commonest pair goes first, and among equals, that of the lowest ids.
// Memory grows with the bytes of the distinct words, so the text is left once they pass `most`.
Error bpe_train(Bpe *bpe, Span text, size_t most, int32_t size, Merges *merges);

// Makes the symbol at `place` and the next into one.
static inline void join_symbols(Symbol *symbols, int32_t place, int32_t id) {
  Symbol *left = &symbols[place], *right = &symbols[left->next];
  left->id = id;
  left->next = right->next;
  right->id = ABSENT;
  if (right->next != ABSENT) symbols[right->next].previous = place;
}

// Whether this pair starts at `place`.
static inline bool has_pair(const Symbol *symbols, int32_t place, int32_t left, int32_t right) {
  const Symbol *first = &symbols[place];
  return first->id == left && first->next != ABSENT && symbols[first->next].id == right;
}

// Appends a word's bytes, linked to each other.
Error append_symbols(const Bpe *bpe, Span word, Symbols *symbols);
