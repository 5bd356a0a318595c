// UTF-8, and Unicode's tables through utf8proc, which is opened when first needed.
#pragma once

#include "tokenizer/text.h"

#define REPLACEMENT ((Span){"\xef\xbf\xbd", 3})  // U+FFFD

// How many bytes the character at `at` has.
size_t character_length(Span text, size_t at);

// How many bytes at the start of `text` are ASCII.
size_t ascii_length(Span text);

// How many bytes at the start of `text` are whole, well-formed characters.
size_t utf8_valid_length(Span text);

// Appends `text` with U+FFFD for each ill-formed sequence, or each byte of one. Unless `is_final`,
// it holds back an unfinished last character, and `*held` is the length of that.
Error utf8_repair(Span text, bool is_final, bool marks_bytes, Bytes *out, size_t *held);

// Reads the character at `*at` in well-formed text, and moves past it.
static inline int32_t next_code(Span text, size_t *at) {
  int32_t code = (uint8_t)text.data[(*at)++];
  if (code < 0x80) return code;
  int more = code < 0xe0 ? 1 : code < 0xf0 ? 2 : 3;
  for (code &= 0x3f >> more; more > 0; more--) code = code << 6 | (text.data[(*at)++] & 0x3f);
  return code;
}

// A character as UTF-8, in `room`.
Span spell_code(int32_t code, char room[4]);

bool is_space(int32_t code);

// The lengths of the white space at each end of well-formed text.
size_t leading_space(Span text);
size_t trailing_space(Span text);

// Due before any of the functions below is given this text, or a character of it.
Error open_tables_for(Span text);

// CONTROL includes format characters and those for private use. All ASCII symbols are PUNCTUATION.
typedef enum Class { ORDINARY, CONTROL, PUNCTUATION, NONSPACING, MARK } Class;

Class class_of(int32_t code);

// Gives how many characters there are in `lower`.
int lower_case(int32_t code, int32_t lower[2]);

// Where the grapheme cluster that starts at `at` ends.
size_t end_of_cluster(Span text, size_t at);

// Writes a normal form.
Error normalise(Rewriter *writer, bool is_compatible, bool composes);
