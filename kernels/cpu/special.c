// Special functions, and draws with parameters. They branch on each element, so one build serves.
#include "ops/special.h"

#include "cpu/pool.h"
#include "ops/variates.h"

enum { COST = 64 };

static void special_span(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  Special special = special_of(launch);
  for (int64_t i = begin; i < end; i++) special.out[i] = special_at(launch->variant, &special, i);
}

static Error special(const Launch *launch) {
  parallel_for(array_count(launch->out), COST, special_span, launch);
  return NULL;
}

static void variate_span(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  Draw draw = draw_open(launch->in[0]->data, (uint64_t)launch->attr[0]);
  const double *a = (const double *)launch->in[1]->data;
  const double *b = (const double *)launch->in[launch->inputs - 1]->data;
  double *out = (double *)launch->out->data;
  for (int64_t i = begin; i < end; i++) out[i] = variate_at(launch->variant, draw, a, b, i);
}

static Error variate(const Launch *launch) {
  parallel_for(array_count(launch->out), COST, variate_span, launch);
  return NULL;
}

const Kernel special_kernels[] = {{"special", special}, {"variate", variate}, {0}};
