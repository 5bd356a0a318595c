// Cuts text into added tokens and words, in the order that Hugging Face's tokenizers do: added
// tokens, the normalizer, added tokens that are matched after those, then each stage.
#pragma once

#include "tokenizer/dictionary.h"
#include "tokenizer/normalizer.h"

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

typedef enum StageKind {
  // These cut a text at their matches: those of a pattern, or each such character.
  AT_PATTERN,
  AT_SPACE,
  AT_PUNCTUATION,
  AT_MARK,        // U+2581
  LEADING_SPACE,  // before a piece that has none
  // These write each space as U+2581. The last two put one before a piece that has none: before
  // the first of a text, or before each.
  MARKS,
  MARKS_AND_FIRST,
  MARKS_AND_EACH,
} StageKind;

// What becomes of a match.
typedef enum Behaviour { ISOLATED, REMOVED, JOINS_PREVIOUS, JOINS_NEXT, CONTIGUOUS } Behaviour;

typedef struct Stage {
  StageKind kind;
  Behaviour behaviour;
  bool is_inverted;  // the gaps count as the matches
  Pattern pattern;
} Stage;

// Where a text stands in a longer one, which says whether anything is put before it.
typedef enum Start { AT_START, AFTER_TOKEN, AFTER_TEXT } Start;

// All zeros leaves text whole.
typedef struct Splitter {
  Normalizer normalizer;
  LIST(Added) added;
  Matcher raw, normalised;
  Pattern after_word, before_word;  // compiled for the first token that is a single word
  Stage stages[MAX_STAGES];
  int stage_count;
  Dictionary joints;  // see `splitter_add_joints`
  size_t longest_added;
  Scratch scratch;  // of the last token that was added
} Splitter;

// Takes the parts of a text, in order.
typedef struct Sink {
  Error (*word)(void *context, Text word);
  Error (*added)(void *context, int32_t id, Text text);
  void *context;
  bool splits_special;  // special tokens are taken as plain text
  Start start;
  bool wants_sources;
} Sink;

// Fill the normalizer first.
Error splitter_add_token(Splitter *splitter, Span text, Added token);

Error splitter_add_stage(Splitter *splitter, Stage stage, Span pattern);

// Notes a token of one character, or the pairs of neighbours in a longer one. Once any is noted,
// words are also cut before each character that is a token, unless a token holds it together with
// the one before. No merge could cross there, so text that no stage splits is merged in short runs.
Error splitter_add_joints(Splitter *splitter, Span token);

// Threads may run one splitter at once.
Error splitter_run(const Splitter *splitter, Span text, const Sink *sink);

// Finds a place, from `from` on, where cutting the text changes none of its words, whatever follows
// the text. `*cut` is 0 if there is none. Special tokens are taken as plain text.
Error splitter_find_cut(const Splitter *splitter, Span text, size_t from, size_t *cut);

void splitter_free(Splitter *splitter);
