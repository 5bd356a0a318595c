// The vocabulary of a WordPiece or Unigram model as a trie of characters, and how each model cuts a
// word into its tokens. A word takes time in its length times that of the longest token.
#pragma once

#include "tokenizer/dictionary.h"
#include "tokenizer/unicode.h"

enum { MAX_PIECE_LENGTH = 1024 };

typedef struct Prefix {
  int32_t id;  // ABSENT if no token ends here
  double score;
} Prefix;

// All zeros is an empty lexicon.
typedef struct Lexicon {
  Dictionary children;  // a node and a character -> a node; the root is 0
  LIST(Prefix) nodes;
  double least_score;
  int32_t inner_root;   // WordPiece: the node of the prefix that tokens within a word have
  size_t longest_word;  // WordPiece: in characters
} Lexicon;

// A token of a word, which begins where the one before ends. ABSENT stands for unknown text.
typedef struct Part {
  int32_t id;
  uint32_t end;
} Part;

typedef LIST(Part) Parts;

// A later token of the same spelling takes the place of an earlier.
Error lexicon_add(Lexicon *lexicon, Span spelling, int32_t id, double score);

// The node that a spelling leads to, or ABSENT.
int32_t lexicon_find(const Lexicon *lexicon, Span spelling);

// WordPiece: takes the longest token again and again. If that fails, all the word is unknown.
Error lexicon_cut_greedily(const Lexicon *lexicon, Span word, Parts *parts);

// The best way to reach a place in a word.
typedef struct Path {
  double score;
  int32_t id;
  uint32_t length;  // of its last token; 0 until there is a way
} Path;

typedef LIST(Path) Paths;

// Unigram: takes the tokens of the highest total score. Neighbours that are unknown, or that are
// the token `unknown`, become one part.
Error lexicon_cut_by_score(const Lexicon *lexicon, Span word, int32_t unknown, Paths *paths,
                           Parts *parts);

void lexicon_free(Lexicon *lexicon);
