#include "ops/profile.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/clock.h"
#include "core/device.h"
#include "ops/attention.h"
#include "ops/variants.h"
#include "ops/window.h"

static double bytes_of(const Array *a) {
  return a ? (double)smaller(array_count(a), array_span(a)) * dtype_size(a->dtype) : 0;
}

// These read only a few elements of a large input.
static bool picks(const Kernel *kernel) {
  return strcmp(kernel->name, "embedding") == 0 || strcmp(kernel->name, "gather") == 0;
}

static void count_work(Timing *timing, const Kernel *kernel, const Launch *launch) {
  for (int i = 0; i < launch->inputs; i++) {
    int slot = (i - 1) % ADAM_INPUTS;
    bool is_rewritten = strcmp(kernel->name, "adam") == 0 && slot != ADAM_GRAD && slot < ADAM_STEP;
    double bytes = bytes_of(launch->in[i]);
    if (picks(kernel)) bytes = fmin(bytes, bytes_of(launch->out));
    timing->label.bytes += bytes * (1 + is_rewritten);
  }
  for (int k = 0; k < launch->outputs; k++) timing->label.bytes += bytes_of(&launch->out[k]);
  const Array *first = launch->inputs ? launch->in[0] : NULL;
  if (!first) return;
  timing->is_half = dtype_is_half(first->dtype) || dtype_is_float8(first->dtype);
  if (strcmp(kernel->name, "matmul") == 0 || strcmp(kernel->name, "scaled_linear") == 0) {
    timing->label.operations = 2 * (double)array_count(launch->out) * (double)size_back(first, 1);
  } else if (strcmp(kernel->name, "grouped_matmul") == 0) {
    timing->label.operations = 2 * (double)array_count(first) * (double)size_back(launch->out, 1);
  } else if (strcmp(kernel->name, "convolution") == 0) {
    Convolution c = convolution_of(launch);
    double products = (double)array_count(c.stops) * (double)(c.w.taps * c.inputs);
    timing->label.operations = is_depthwise(&c) ? 0 : 2 * products;
  } else if (strcmp(kernel->name, "attention") == 0 ||
             strcmp(kernel->name, "attention_backward") == 0) {
    double keys = (double)launch->in[ATTENTION_K]->shape[2], queries = (double)first->shape[2];
    Band band = attention_band(launch->attr);
    if (launch->attr[ATTENTION_CAUSAL] != 0) keys -= fmin(queries, keys) / 2;
    keys = fmin(keys, (double)band.high - band.low + 1);
    timing->label.operations = (launch->outputs > 2 ? 10 : 4) * (double)array_count(first) * keys;
  }
}

void profile_label_last(Profile *profile, const Label *label) {
  if (profile->count == 0) return;
  Label *last = &profile->timings[profile->count - 1].label;
  memcpy(last->name, label->name, sizeof last->name);
  memcpy(last->lines, label->lines, sizeof last->lines);
  if (label->bytes > 0) last->bytes = label->bytes;
  if (label->operations > 0) last->operations = label->operations;
}

Error profile_launch(Profile *profile, const Kernel *kernel, const Launch *launch) {
  if (profile->count == profile->capacity) {
    Timing *timings = realloc(profile->timings, (2 * profile->capacity + 64) * sizeof *timings);
    if (!timings) return OUT_OF_HOST_MEMORY;
    profile->timings = timings;
    profile->capacity = 2 * profile->capacity + 64;
  }
  Timing *timing = &profile->timings[profile->count++];
  *timing = (Timing){.device = launch->device};
  snprintf(timing->label.name, sizeof timing->label.name, "%s", launch->name);
  count_work(timing, kernel, launch);
  const Events *events = device_backend(launch->device)->events;
  if (events) TRY(events->record(launch->device, launch->stream, &timing->events[0]));
  double begin = clock_seconds();
  TRY(kernel->run(launch));
  timing->seconds = clock_seconds() - begin;
  return events ? events->record(launch->device, launch->stream, &timing->events[1]) : NULL;
}

Error profile_finish(Profile *profile) {
  for (Timing *timing = profile->timings; timing < profile->timings + profile->count; timing++) {
    if (!timing->events[1]) continue;
    const Events *events = device_backend(timing->device)->events;
    bool is_reached = false;
    TRY(events->reached(timing->device, timing->events[1], true, &is_reached));
    TRY(events->elapsed(timing->events[0], timing->events[1], &timing->seconds));
  }
  return NULL;
}

void profile_free(Profile *profile) {
  for (size_t i = 0; i < 2 * profile->count; i++) {
    const Timing *timing = &profile->timings[i / 2];
    void *event = timing->events[i % 2];
    if (event) device_backend(timing->device)->events->forget(event);
  }
  free(profile->timings);
  *profile = (Profile){0};
}
