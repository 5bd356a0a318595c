// A hash table from strings of bytes to numbers, which keeps them in the order of arrival.
#pragma once

#include "tokenizer/list.h"

enum { ABSENT = -1 };

typedef struct Definition {
  size_t start;  // in `keys`
  uint32_t length;
  int32_t value;
} Definition;

// All zeros is an empty dictionary.
typedef struct Dictionary {
  Bytes keys;
  LIST(Definition) entries;
  uint64_t *slots;  // 0, or a key's hash above the number of its entry, counted from 1
  size_t slot_count;
} Dictionary;

// The key's value, or ABSENT.
int32_t dictionary_get(const Dictionary *dictionary, Span key);

// Points to the key's value, which is ABSENT for a new key, until the next call.
Error dictionary_place(Dictionary *dictionary, Span key, int32_t **value);

Error dictionary_set(Dictionary *dictionary, Span key, int32_t value);
void dictionary_free(Dictionary *dictionary);

static inline Span dictionary_key(const Dictionary *dictionary, size_t entry) {
  const Definition *found = &dictionary->entries.at[entry];
  return (Span){dictionary->keys.at + found->start, found->length};
}

// Two ids as a key.
#define PAIR_KEY(left, right) ((Span){(const char *)(int32_t[]){left, right}, 2 * sizeof(int32_t)})
