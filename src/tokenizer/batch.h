// Encodes a list of texts on several threads, while its caller reads the next. Special tokens are
// taken as plain text.
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "tokenizer/bpe.h"

enum { MAX_WORKERS = 32 };  // more would wait for the one thread that reads

typedef struct Piece {
  Span text;       // the caller's, until `batch_finish`
  int32_t leader;  // an id to go first, or ABSENT if the text goes on from the one before
  Ids ids;
} Piece;

typedef struct Worker {
  struct Batch *batch;
  Encoder encoder;  // which remembers words from one list to the next
} Worker;

typedef struct Batch {
  LIST(Piece) pieces;
  Worker workers[MAX_WORKERS];  // the first is the caller's
  int threads, running;
  atomic_size_t next;  // piece that nobody has taken
  sem_t ended;
  atomic_bool has_failed;
  size_t failed;  // the piece that `cause` is about
  char cause[256];
  Bytes packed;
} Batch;

void batch_init(Batch *batch, const Bpe *bpe, int threads);
Error batch_add(Batch *batch, Span text, int32_t leader);
void batch_start(Batch *batch);

// Joins in the work, and leaves all the ids in `packed`, of `width` bytes each. The list is then
// empty.
Error batch_finish(Batch *batch, int width);

// Stops the threads, and leaves an empty list.
void batch_free(Batch *batch);
