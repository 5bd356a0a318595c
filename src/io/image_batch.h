// Decodes, crops and resizes a list of files on threads, while the caller does something else. Each
// picture depends only on its file, the recipe and its own number, whichever thread takes it.
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "io/image_resize.h"

// The ranges of a random box's share of the area, and of its width over its height.
typedef struct BoxRanges {
  double scale[2], ratio[2];
} BoxRanges;

typedef enum Crop { CROP_NONE, CROP_CENTER, CROP_RANDOM } Crop;

typedef struct Recipe {
  int channels;
  int64_t height, width;
  Filter filter;
  Crop crop;
  int64_t shorter_side;  // before a crop of the centre; no less than the height and the width
  BoxRanges ranges;
  bool may_flip;
  uint64_t seed;
} Recipe;

typedef struct ImageBatch {
  Recipe recipe;
  const char **paths;
  int64_t count;
  int64_t first;  // the number of the first picture
  uint8_t *out;   // [count, channels, height, width]
  atomic_llong next;
  atomic_bool has_failed;
  int running;
  sem_t ended;
} ImageBatch;

// Drawn as by torchvision's RandomResizedCrop.
Box random_box(int64_t height, int64_t width, BoxRanges ranges, uint64_t seed, int64_t number);

// Set the fields down to `out` first, and the rest to zero. They must last until it is stopped.
void image_batch_start(ImageBatch *batch, int threads);
// Helps the threads to the end. After a failure, `*failed` is the first picture that is bad.
Error image_batch_finish(ImageBatch *batch, int64_t *failed);
// Waits only for the pictures that are under way. It may be called again.
void image_batch_stop(ImageBatch *batch);
