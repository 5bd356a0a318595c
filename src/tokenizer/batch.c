#include "tokenizer/batch.h"

#include <stdio.h>

#include "core/thread.h"

void batch_init(Batch *batch, const Bpe *bpe, int threads) {
  *batch = (Batch){.threads = threads < MAX_WORKERS ? threads : MAX_WORKERS};
  for (int i = 0; i < MAX_WORKERS; i++) batch->workers[i] = (Worker){batch, {bpe}};
  sem_init(&batch->ended, 0, 0);
}

Error batch_add(Batch *batch, Span text, int32_t leader) {
  PUSH(&batch->pieces, (Piece){text, leader});
  return NULL;
}

static Error encode_piece(Encoder *encoder, const Piece *piece, Ids *ids) {
  TRY(RESERVE(ids, piece->text.length / 4));
  if (piece->leader != ABSENT) PUSH(ids, piece->leader);
  return encoder_run(encoder, piece->text, true, piece->leader == ABSENT ? AFTER_TEXT : AT_START,
                     ids);
}

// What changes with every word is copied to the stack, where no other thread shares its cache line.
static void take_pieces(Worker *worker) {
  Batch *batch = worker->batch;
  Encoder encoder = worker->encoder;
  for (size_t at = batch->next++; at < batch->pieces.count; at = batch->next++) {
    Ids ids = {0};
    Error error = encode_piece(&encoder, &batch->pieces.at[at], &ids);
    batch->pieces.at[at].ids = ids;
    if (!error || atomic_exchange(&batch->has_failed, true)) continue;
    batch->failed = at;
    (void)snprintf(batch->cause, sizeof batch->cause, "%s", error);
  }
  worker->encoder = encoder;
}

static void *work(void *worker) {
  take_pieces(worker);
  sem_post(&((Worker *)worker)->batch->ended);
  return NULL;
}

void batch_start(Batch *batch) {
  batch->next = batch->failed = 0;
  batch->has_failed = false;
  for (int i = 1; i < batch->threads && (size_t)i <= batch->pieces.count; i++) {
    batch->running += start_thread(work, &batch->workers[i]) == 0;  // else the rest do its share
  }
}

static void await_workers(Batch *batch) {
  while (batch->running > 0) batch->running -= sem_wait(&batch->ended) == 0;
}

static void drop_pieces(Batch *batch) {
  while (batch->pieces.count > 0) free(batch->pieces.at[--batch->pieces.count].ids.at);
}

static Error pack(Bytes *packed, const Ids *ids, int width) {
  TRY(RESERVE(packed, ids->count * (size_t)width));
  char *to = packed->at + packed->count;
  packed->count += ids->count * (size_t)width;
  if (width == 4) memcpy(to, ids->at, 4 * ids->count);
  for (size_t i = 0; width == 2 && i < ids->count; i++) memcpy(to + 2 * i, &ids->at[i], 2);
  return NULL;
}

Error batch_finish(Batch *batch, int width) {
  take_pieces(&batch->workers[0]);
  await_workers(batch);
  Error error = batch->has_failed ? batch->cause : NULL;
  batch->packed.count = 0;
  for (size_t i = 0; !error && i < batch->pieces.count; i++) {
    error = pack(&batch->packed, &batch->pieces.at[i].ids, width);
  }
  drop_pieces(batch);
  return error;
}

void batch_free(Batch *batch) {
  batch->next = batch->pieces.count;
  await_workers(batch);
  drop_pieces(batch);
  free(batch->pieces.at);
  free(batch->packed.at);
  for (int i = 0; i < MAX_WORKERS; i++) encoder_free(&batch->workers[i].encoder);
  sem_destroy(&batch->ended);
  batch_init(batch, batch->workers[0].encoder.bpe, batch->threads);
}
