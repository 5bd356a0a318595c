// Cuts text into added tokens and words, in the order that Hugging Face's tokenizers do: added
// tokens, the normal form, added tokens that are matched after it, then each pattern in turn.
#pragma once

#include "tokenizer/dictionary.h"
#include "tokenizer/pattern.h"
#include "tokenizer/unicode.h"

enum { MAX_ADDED_LENGTH = 1024, MAX_STAGES = 16, MAX_TEXT = 1 << 30 };

typedef struct Added {
  int32_t id;
  bool is_special, is_normalised;
  bool strips_left, strips_right;  // it swallows the white space on that side
  bool is_single_word;             // it counts only with no word character on either side
} Added;

typedef struct Matcher {
  Dictionary places;  // text -> place in the splitter's `added`
  Ids lengths[256];   // of the tokens that begin with each byte, longest first
} Matcher;

typedef struct Stage {
  Pattern pattern;
  bool drops_gaps;  // between the matches
  bool adds_space;  // before a piece that has none; such a stage has no pattern
} Stage;

// All zeros leaves text whole.
typedef struct Splitter {
  NormalForm form;
  LIST(Added) added;
  Matcher raw, normalised;
  Pattern after_word, before_word;  // compiled for the first token that is a single word
  Stage stages[MAX_STAGES];
  int stage_count;
  size_t longest_added;
  Bytes normal;  // of the last token that was added
} Splitter;

// Takes the parts of a text, in order.
typedef struct Sink {
  Error (*word)(void *context, Span word);
  Error (*added)(void *context, int32_t id);
  void *context;
  bool splits_special;  // special tokens are taken as plain text
} Sink;

// Set `form` first.
Error splitter_add_token(Splitter *splitter, Span text, Added token);

// With no pattern (its data is NULL), the stage adds a space.
Error splitter_add_stage(Splitter *splitter, Span pattern, bool drops_gaps);

// Threads may run one splitter at once.
Error splitter_run(const Splitter *splitter, Span text, const Sink *sink);

// Finds a place, from `from` on, where cutting the text changes none of its words, whatever follows
// the text. `*cut` is 0 if there is none. Special tokens are taken as plain text.
Error splitter_find_cut(const Splitter *splitter, Span text, size_t from, size_t *cut);

void splitter_free(Splitter *splitter);
