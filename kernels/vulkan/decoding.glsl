// Attention of one query a head to a cache; see ops/attention.c. A block has HEADS queries that
// share their keys, and one part of those. LANES threads take a key, with eight features each.
#include "vulkan/weights.glsl"

const uint GROUPS = THREADS / LANES, AHEAD = 4, PAGE_KEYS = 32;
shared float of_groups[GROUPS][LANES * 8];
#define row_of(x, b, h) (x##_data + (uint64_t(b) * x##_1 + uint64_t(h) * x##_2) * SIZE(X))

// A key's row of the cache, or -1 if it has a bad page.
int place_of(Index b, uint key) {
#ifdef pages
  const uint64_t page = pages(b * pages_1 + key / PAGE_KEYS * pages_2) - 1;
  return page < page_count ? int(uint(page) * PAGE_KEYS + key % PAGE_KEYS) : -1;
#else
  return int(key);
#endif
}

void run(const uint block) {
  const Index part = block % parts, unit = block / parts * HEADS, b = unit / heads;
  const Index head = unit % heads, group = threadIdx.x / LANES, own = head / sharers;
  const uint column = threadIdx.x % LANES * 8, skip = min(column, uint(width) - 8) * SIZE(X);
  const int64_t given = lengths(b * lengths_1);
  const uint used = uint(checked(flag, given, most_keys, given != 0 || APPENDS) + 1);
  const uint begin = used - min(used, uint(window));
  const uint64_t keys = row_of(k, b, own) + skip, values = row_of(v, b, own) + skip;
  const uint64_t query = row_of(q, b, head) + skip;
  mat2x4 queries[HEADS], mixed[HEADS];
  float top[HEADS], sum[HEADS];
  EACH_OF(h, HEADS) {
    queries[h] = floats_at(X, query + uint64_t(h) * q_2 * SIZE(X));
    mixed[h] = mat2x4(0), top[h] = -3.4e38, sum[h] = 0;
  }
  for (uint first = begin + uint(part) * GROUPS * AHEAD; first < used;
       first += uint(parts) * GROUPS * AHEAD) {
    mat2x4 key[AHEAD], value[AHEAD];
    bool is_seen[AHEAD];
    EACH_OF(i, AHEAD) {
      const uint j = first + i * GROUPS + uint(group);
      const int place = place_of(b, min(j, used - 1));
      is_seen[i] = j < used && place >= 0;
#ifdef mask
      is_seen[i] = is_seen[i] && mask(b * mask_1 + head * mask_2 + j * mask_4) != 0;
#endif
      const uint64_t bytes = uint64_t(max(place, 0)) * SIZE(X);
      u64vec2 at = u64vec2(keys + bytes * k_3, values + bytes * v_3);
#ifdef new_k
      if (j + 1 >= used) at = u64vec2(row_of(new_k, b, own), row_of(new_v, b, own)) + skip;
#endif
      key[i] = floats_at(X, at.x);
      value[i] = floats_at(X, is_seen[i] ? at.y : query);  // a hidden one may be NaN
    }
    EACH_OF(h, HEADS) {
      float scores[AHEAD], before = top[h];
      EACH_OF(i, AHEAD) {
        scores[i] = column < width ? add_products(0, queries[h], key[i]) : 0;
        scores[i] = scale * add_across(scores[i], LANES);
#ifdef softcap
        scores[i] = softcap * op_tanh(scores[i] / softcap);
#endif
        scores[i] = is_seen[i] ? scores[i] : -INFINITY, top[h] = max(top[h], scores[i]);
      }
      mixed[h] *= exp(before - top[h]), sum[h] *= exp(before - top[h]);
      EACH_OF(i, AHEAD) scores[i] = exp(scores[i] - top[h]), mixed[h] += scores[i] * value[i];
      EACH_OF(i, AHEAD) sum[h] += scores[i];
    }
  }
#ifdef pages
  for (uint i = threadIdx.x; head + part == 0 && i * PAGE_KEYS < used; i += THREADS)
    checked(flag, pages(b * pages_1 + i * pages_2), page_count, true);
#endif
#ifdef new_k
  const int last = used > 0 && head % sharers + part + group == 0 ? place_of(b, used - 1) : -1;
  if (last >= 0) EACH_OF(i, SIZE(X) / 2) {
    const uint64_t bytes = uint64_t(last) * SIZE(X);
    store16(keys + bytes * k_3 + 16 * i, load16(row_of(new_k, b, own) + skip + 16 * i));
    store16(values + bytes * v_3 + 16 * i, load16(row_of(new_v, b, own) + skip + 16 * i));
  }
#endif
  EACH_OF(h, HEADS) {
    const float highest = maximum_across(top[h], THREADS), share = exp(top[h] - highest);
    EACH_OF(i, 8) of_groups[group][i * LANES + column / 8] = share * mixed[h][i / 4][i % 4];
    const float total = add_across(column == 0 ? share * sum[h] : 0, THREADS);  // and a barrier
    const uint feature = column + threadIdx.x / LANES;
    if (threadIdx.x < LANES * 8 && feature < width) {
      float all = 0;
      EACH_OF(other, GROUPS) all += of_groups[other][threadIdx.x];
      set_result(((unit + h) * width + feature) * parts + part, total == 0 ? 0 : all / total);
#ifdef logs
      if (feature == 0) set_logs((unit + h) * parts + part, highest + log(max(total, 1)));
#endif
    }
  }
}
