// A growing array, and a priority queue kept in one.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

// All zeros is an empty list.
#define LIST(Type)          \
  struct {                  \
    Type *at;               \
    size_t count, capacity; \
  }

typedef LIST(char) Bytes;
typedef LIST(int32_t) Ids;

typedef struct Span {
  const char *data;
  size_t length;
} Span;

static inline Span span_part(Span text, size_t begin, size_t end) {
  return (Span){text.data + begin, end - begin};
}

static inline bool starts_with(Span text, Span start) {
  return text.length >= start.length && memcmp(text.data, start.data, start.length) == 0;
}

// Returns `at` as it is if there is no memory for more.
static inline void *list_grown(void *at, size_t *capacity, size_t needed, size_t size) {
  if (needed < *capacity) return at;
  size_t wanted = needed + needed / 2 + 16;
  void *moved = realloc(at, wanted * size);
  if (moved) *capacity = wanted;
  return moved ? moved : at;
}

// Makes room for `more` items past the end. Gives an Error.
#define RESERVE(list, more)                                                                      \
  ((list)->at =                                                                                  \
       list_grown((list)->at, &(list)->capacity, (list)->count + (more), sizeof((list)->at[0])), \
   (list)->at && (list)->count + (more) < (list)->capacity ? NULL : OUT_OF_HOST_MEMORY)

// Adds an item, or returns from the caller with an Error.
#define PUSH(list, ...)                          \
  do {                                           \
    TRY(RESERVE(list, 1));                       \
    (list)->at[(list)->count++] = (__VA_ARGS__); \
  } while (0)

static inline Error bytes_append(Bytes *bytes, Span text) {
  TRY(RESERVE(bytes, text.length));
  if (text.length) memcpy(bytes->at + bytes->count, text.data, text.length);
  bytes->count += text.length;
  return NULL;
}

// The least `order` leaves a queue first, and among equals, the least `tie`.
typedef struct Ranked {
  int64_t order, tie;
} Ranked;

typedef LIST(Ranked) Queue;  // a heap

enum { FAN = 4 };  // children of a place in the heap: they share a line of the cache, or two

static inline bool goes_before(Ranked a, Ranked b) {
  return (a.order < b.order) | ((a.order == b.order) & (a.tie < b.tie));
}

static inline Error queue_add(Queue *queue, Ranked item) {
  TRY(RESERVE(queue, 1));
  size_t hole = queue->count++;
  for (; hole > 0 && goes_before(item, queue->at[(hole - 1) / FAN]); hole = (hole - 1) / FAN) {
    queue->at[hole] = queue->at[(hole - 1) / FAN];
  }
  queue->at[hole] = item;
  return NULL;
}

static inline Ranked queue_take(Queue *queue) {
  Ranked *at = queue->at, first = at[0], last = at[--queue->count];
  size_t hole = 0;
  for (size_t child = 1; child < queue->count; hole = child, child = FAN * hole + 1) {
    size_t end = child + FAN < queue->count ? child + FAN : queue->count;
    for (size_t other = child + 1; other < end; other++) {
      child = goes_before(at[other], at[child]) ? other : child;
    }
    if (!goes_before(at[child], last)) break;
    at[hole] = at[child];
  }
  at[hole] = last;
  return first;
}
