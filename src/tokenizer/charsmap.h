// SentencePiece's compiled rules of normalisation: the size of a double-array trie in 4 bytes, the
// trie, and the replacements that it points to, each ended by a zero.
#pragma once

#include "tokenizer/unicode.h"

Error charsmap_check(Span map);

// Applies a checked map as the tokenizers library does, which is not quite as SentencePiece does.
// It stops early once the copy is over `most` bytes.
Error charsmap_apply(Span map, Rewriter *writer, size_t most);
