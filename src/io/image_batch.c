#include "io/image_batch.h"

#include <math.h>

#include "core/philox.h"
#include "core/thread.h"

enum { BOX_TRIES = 10, FLIP_PLACE = BOX_TRIES };

static double between(double low, double high, uint32_t bits) {
  return low + (high - low) * bits * 0x1p-32;
}

static int64_t up_to(int64_t most, uint32_t bits) { return (most + 1) * bits >> 32; }

// A half goes to the even side, as in torchvision.
static int64_t middle(int64_t spare) { return llrint((double)spare / 2); }

Box random_box(int64_t height, int64_t width, BoxRanges r, uint64_t seed, int64_t number) {
  double high = (double)height, wide = (double)width;
  for (int attempt = 0; attempt < BOX_TRIES; attempt++) {
    Bits128 bits = philox((Draw){seed, (uint64_t)number}, (uint64_t)attempt);
    double area = high * wide * between(r.scale[0], r.scale[1], bits.word[0]);
    double ratio = exp(between(log(r.ratio[0]), log(r.ratio[1]), bits.word[1]));
    int64_t h = llrint(sqrt(area / ratio)), w = llrint(sqrt(area * ratio));
    if (h < 1 || h > height || w < 1 || w > width) continue;
    return (Box){up_to(height - h, bits.word[2]), up_to(width - w, bits.word[3]), h, w};
  }
  int64_t h = larger(llrint(fmin(high, wide / r.ratio[0])), 1);
  int64_t w = larger(llrint(fmin(wide, high * r.ratio[1])), 1);
  return (Box){(height - h) / 2, (width - w) / 2, h, w};
}

static Error fit(Picture from, const Recipe *r, int64_t number, Picture to) {
  if (r->may_flip && philox((Draw){r->seed, (uint64_t)number}, FLIP_PLACE).word[0] & 1) {
    to = picture_mirror(to);
  }
  if (r->crop == CROP_RANDOM) {
    from = picture_crop(from, random_box(from.height, from.width, r->ranges, r->seed, number));
  }
  if (r->crop != CROP_CENTER) return picture_resize(from, r->filter, to.height, to.width, 0, 0, to);
  int64_t shorter = smaller(from.height, from.width);
  int64_t height = r->shorter_side * from.height / shorter;
  int64_t width = r->shorter_side * from.width / shorter;
  return picture_resize(from, r->filter, height, width, middle(height - to.height),
                        middle(width - to.width), to);
}

static Error make_picture(const ImageBatch *batch, int64_t i) {
  const Recipe *r = &batch->recipe;
  uint8_t *out = batch->out + i * r->channels * r->height * r->width;
  Image image = {0};
  Error error = image_read(&image, batch->paths[i], r->channels);
  Picture to = picture_planar(out, r->channels, r->height, r->width);
  if (!error) error = fit(image.view, r, batch->first + i, to);
  image_free(&image);
  return error;
}

static void take_pictures(ImageBatch *batch) {
  for (int64_t i = batch->next++; i < batch->count && !batch->has_failed; i = batch->next++) {
    if (make_picture(batch, i)) batch->has_failed = true;
  }
}

static void *work(void *batch) {
  take_pictures(batch);
  sem_post(&((ImageBatch *)batch)->ended);
  return NULL;
}

void image_batch_start(ImageBatch *batch, int threads) {
  sem_init(&batch->ended, 0, 0);
  for (int i = 0; i < threads && i < batch->count; i++) {
    batch->running += start_thread(work, batch) == 0;  // else the rest do its share
  }
}

void image_batch_stop(ImageBatch *batch) {
  batch->next = batch->count;
  while (batch->running > 0) batch->running -= sem_wait(&batch->ended) == 0;
}

Error image_batch_finish(ImageBatch *batch, int64_t *failed) {
  take_pictures(batch);
  image_batch_stop(batch);
  if (!batch->has_failed) return NULL;
  // Going through them again in order gives the same error for any number of threads.
  for (*failed = 0; *failed < batch->count; ++*failed) TRY(make_picture(batch, *failed));
  return NULL;
}
