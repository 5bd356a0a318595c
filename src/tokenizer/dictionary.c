#include "tokenizer/dictionary.h"

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
  return hash ^ hash >> 32;
}

static uint32_t hash_of(Span key) {
  uint64_t hash = key.length, word = 0;
  size_t at = 0;
  for (; at + sizeof word <= key.length; at += sizeof word) {
    memcpy(&word, key.data + at, sizeof word);
    hash = mix(hash, word);
  }
  for (word = 0; at < key.length; at++) word = word << 8 | (uint8_t)key.data[at];
  return (uint32_t)mix(hash, word);
}

// The key's slot, or the empty one where it would go.
static uint64_t *slot_of(const Dictionary *dictionary, Span key, uint32_t hash) {
  for (size_t at = hash;; at++) {
    uint64_t *slot = &dictionary->slots[at & (dictionary->slot_count - 1)];
    if (!*slot) return slot;
    if (*slot >> 32 != hash) continue;
    Span held = dictionary_key(dictionary, (uint32_t)*slot - 1);
    if (held.length == key.length && memcmp(held.data, key.data, key.length) == 0) return slot;
  }
}

int32_t dictionary_get(const Dictionary *dictionary, Span key) {
  if (!dictionary->slots) return ABSENT;
  uint64_t slot = *slot_of(dictionary, key, hash_of(key));
  return slot ? dictionary->entries.at[(uint32_t)slot - 1].value : ABSENT;
}

static Error double_slots(Dictionary *dictionary) {
  size_t count = dictionary->slot_count ? 2 * dictionary->slot_count : 64;
  uint64_t *slots = calloc(count, sizeof *slots);
  if (!slots) return OUT_OF_HOST_MEMORY;
  for (size_t i = 0; i < dictionary->slot_count; i++) {
    if (!dictionary->slots[i]) continue;
    size_t at = dictionary->slots[i] >> 32;
    while (slots[at & (count - 1)]) at++;
    slots[at & (count - 1)] = dictionary->slots[i];
  }
  free(dictionary->slots);
  dictionary->slots = slots;
  dictionary->slot_count = count;
  return NULL;
}

Error dictionary_place(Dictionary *dictionary, Span key, int32_t **value) {
  if (2 * dictionary->entries.count >= dictionary->slot_count) TRY(double_slots(dictionary));
  uint32_t hash = hash_of(key);
  uint64_t *slot = slot_of(dictionary, key, hash);
  if (!*slot) {
    Definition entry = {dictionary->keys.count, (uint32_t)key.length, ABSENT};
    TRY(bytes_append(&dictionary->keys, key));
    PUSH(&dictionary->entries, entry);
    *slot = (uint64_t)hash << 32 | dictionary->entries.count;
  }
  *value = &dictionary->entries.at[(uint32_t)*slot - 1].value;
  return NULL;
}

Error dictionary_set(Dictionary *dictionary, Span key, int32_t value) {
  int32_t *place = NULL;
  TRY(dictionary_place(dictionary, key, &place));
  *place = value;
  return NULL;
}

void dictionary_free(Dictionary *dictionary) {
  free(dictionary->keys.at);
  free(dictionary->entries.at);
  free(dictionary->slots);
  *dictionary = (Dictionary){0};
}
