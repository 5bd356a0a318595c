// How a thread finds its part of one side of a window.
#pragma once

#include "cuda/pack.cuh"
#include "ops/window.h"

// A pack of channels at a point.
struct Spot : Point {
  int64_t pack;
};

// Numbers the items of [N, depth, height, width, across], the last fastest.
struct Pixels {
  Divider across, width, height, depth;
  int64_t items;

  Pixels() = default;
  Pixels(const int64_t *shape, int64_t packs)
      : across(packs),
        width(shape[3]),
        height(shape[2]),
        depth(shape[1]),
        items(shape[0] * shape[1] * shape[2] * shape[3] * packs) {}

  INLINE Spot spot(int64_t item) const {
    return items <= INT32_MAX ? spot_of((uint32_t)item) : spot_of(item);
  }

 private:
  static INLINE int64_t split(const Divider &d, int64_t &n) { return d.split(n); }

  // The high half of the 64-bit multiplier, rounded up, serves for numbers under 2^31.
  static INLINE uint32_t split(const Divider &d, uint32_t &n) {
    uint32_t whole = (__umulhi(n, (uint32_t)(d.magic >> 32) + 1) + n) >> d.shift;
    uint32_t rest = n - whole * (uint32_t)d.by;
    n = whole;
    return rest;
  }

  template <typename Index>
  INLINE Spot spot_of(Index n) const {
    int64_t pack = split(across, n);
    int x = (int)split(width, n), y = (int)split(height, n), z = (int)split(depth, n);
    return {{n, z, y, x}, pack};
  }
};
