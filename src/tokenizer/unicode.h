// UTF-8, and Unicode's normal forms through utf8proc, which is opened when first needed.
#pragma once

#include "tokenizer/list.h"

#define REPLACEMENT ((Span){"\xef\xbf\xbd", 3})  // U+FFFD

typedef enum NormalForm { AS_WRITTEN, NFC, NFD, NFKC, NFKD } NormalForm;

// How many bytes the character at `at` has.
size_t character_length(Span text, size_t at);

// How many bytes at the start of `text` are ASCII.
size_t ascii_length(Span text);

// How many bytes at the start of `text` are whole, well-formed characters.
size_t utf8_valid_length(Span text);

// Appends `text` with U+FFFD for each ill-formed sequence, or each byte of one. Unless `is_final`,
// it holds back an unfinished last character, and `*held` is the length of that.
Error utf8_repair(Span text, bool is_final, bool marks_bytes, Bytes *out, size_t *held);

// The lengths of the white space at each end of well-formed text.
size_t leading_space(Span text);
size_t trailing_space(Span text);

// Points `*text` at its normal form, which may lie in `buffer`.
Error normalise(NormalForm form, Span *text, Bytes *buffer);
