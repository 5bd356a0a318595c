// Going through the pixels on one side of a window, in order.
#pragma once

#include "ops/window.h"

static inline Point point_of(const Window *w, int64_t pixel, bool of_places) {
  Point p;
  p.x = (int)(pixel % axis_length(&w->x, of_places));
  pixel /= axis_length(&w->x, of_places);
  p.y = (int)(pixel % axis_length(&w->y, of_places));
  pixel /= axis_length(&w->y, of_places);
  p.z = (int)(pixel % axis_length(&w->z, of_places));
  p.sample = pixel / axis_length(&w->z, of_places);
  return p;
}

static inline void point_advance(const Window *w, Point *p, bool of_places) {
  if (++p->x < axis_length(&w->x, of_places)) return;
  p->x = 0;
  if (++p->y < axis_length(&w->y, of_places)) return;
  p->y = 0;
  if (++p->z < axis_length(&w->z, of_places)) return;
  p->z = 0;
  p->sample++;
}
