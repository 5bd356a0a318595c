// What the eigenvalues and singular values of real matrices that fit the cache are made of. At
// those sizes, LAPACK spends most of its time in scalar rotations, calls and repeated passes.
// Columns are padded to whole vectors, and a reduction works from the last one back, so that every
// loop starts at 0.
#pragma once

#include <math.h>

#include "cpu/linalg/batch.h"
#include "cpu/linalg/lapack.h"
#include "cpu/tile.h"

// Below SMALLEST Jacobi's methods are faster. Above MOST_ROTATED, LAPACK's divide and conquer takes
// the reduced matrix. Above LARGEST the matrix leaves the cache, and LAPACK reduces it in blocks.
enum { SMALLEST = 6, MOST_ROTATED = COMPUTE == FLOAT32 ? 192 : 128, LARGEST = 2048 };

// An element off the diagonal is dropped once it is noise beside its neighbours, or after this
// many sweeps, beside the whole matrix.
enum { PATIENT_SWEEPS = 8 };

enum { SWEEPS_PER_VALUE = 30 };  // as in LAPACK, more is a failure

#define EPSILON (COMPUTE == FLOAT32 ? 0x1p-24 : 0x1p-53)

// In a matrix whose largest element is near 1, anything below this counts as 0.
#define NEGLIGIBLE (COMPUTE == FLOAT32 ? 1e-30 : 1e-130)

#define AT(pointer) (*(Vector *)(pointer))

typedef struct Columns {
  real *data;
  int64_t pitch;
} Columns;

INLINE real *column_of(Columns m, int64_t j) { return m.data + j * m.pitch; }

// Long columns are an odd number of cache lines apart, so that a row uses all of the cache's sets.
INLINE int64_t pitch_of(int64_t rows) {
  int64_t line = 64 / sizeof(real);
  return rows <= MOST_ROTATED ? round_up(rows, LANES) : round_up(rows, line) | line;
}

static inline void reserve_columns(Job *job, int64_t rows, int64_t count) {
  reserve(job, COMPUTE, pitch_of(rows) * count);
}

static inline Columns take_zeros(char **scratch, int64_t rows, int64_t count) {
  int64_t pitch = pitch_of(rows);
  return (Columns){memset(take(scratch, COMPUTE, pitch * count), 0, sizeof(real) * pitch * count),
                   pitch};
}

// Divides by a power of 2 that brings the largest element near 1, and gives that, or NaN.
static inline double normalise(Columns m, int64_t count) {
  Vector most = {0}, poison = {0};
  for (int64_t i = 0; i < m.pitch * count; i += LANES) {
    most = vector_best(most, vector_best(AT(m.data + i), -AT(m.data + i), true), true);
    poison += AT(m.data + i) * 0;
  }
  if (lane_sum(poison) != 0) return NAN;
  int limit = COMPUTE == FLOAT32 ? 120 : 1000;
  double unit = ldexp(1, (int)larger(-limit, smaller(ilogb(lane_best(most, true)), limit)));
  for (int64_t i = 0; i < m.pitch * count; i += LANES) AT(m.data + i) *= (real)(1 / unit);
  return unit;
}

// Turns the first `count` elements into the v of the reflector I - tau·v·vᵀ that leaves only the
// last of them, and gives what that becomes. The rest of the column is cleared, and all of it
// where tau is 0.
static inline double make_reflector(real *v, int count, int64_t pitch, real *tau) {
  double last = v[count - 1], rest = 0;
#pragma omp simd reduction(+ : rest)
  for (int i = 0; i < count - 1; i++) rest += (double)v[i] * v[i];
  *tau = 0;
  if (rest < NEGLIGIBLE * NEGLIGIBLE) {
    memset(v, 0, sizeof(real) * (size_t)pitch);
    return last;
  }
  double left = -copysign(sqrt(last * last + rest), last);
  *tau = (real)(1 - last / left);
  memset(v + count, 0, sizeof(real) * (size_t)(pitch - count));
  for (int i = 0; i < count; i += LANES) AT(v + i) *= (real)(1 / (last - left));
  v[count - 1] = 1;
  return left;
}

INLINE real padded_dot(const real *x, const real *y, int count) {
  Vector sums = {0};
  for (int i = 0; i < count; i += LANES) sums += AT(x + i) * AT(y + i);
  return lane_sum(sums);
}

// Reflects the first `count` rows of some columns.
static inline void reflect_columns(Columns m, int first, int end, const real *v, int count,
                                   real tau) {
  for (int j = first; j < end && tau != 0; j++) {
    real *x = column_of(m, j), along = padded_dot(v, x, count) * tau;
    for (int i = 0; i < count; i += LANES) AT(x + i) -= along * AT(v + i);
  }
}

// A step of a reduction is one pass over the leading block of `a`, which makes the update that the
// step before left in `old_v` and `w`, and multiplies by the new reflector. The columns are dealt
// into shares, each with its own sum. Only the size decides how many, so threads change no result.
typedef struct Pass {
  Columns a, sums;
  const real *v, *old_v;
  real *w, *row, tau;
  int rows, columns, shares;
} Pass;

enum { MOST_SHARES = 8, DEALT = 16 };

// Defines a task from `name_columns(pass, sum, first, count)`, whose count is `width` or 1.
#define DEFINE_PASS(name, width)                                                     \
  static void name(const void *data, int64_t share, int64_t end, int part) {         \
    (void)part;                                                                      \
    const Pass p = *(const Pass *)data;                                              \
    for (; share < end; share++) {                                                   \
      real *sum = column_of(p.sums, share);                                          \
      memset(sum, 0, sizeof(real) * (size_t)round_up(p.rows, LANES));                \
      for (int at = (int)share * DEALT; at < p.columns; at += p.shares * DEALT) {    \
        int j = at, stop = (int)smaller(at + DEALT, p.columns);                      \
        for (; j + (width) <= stop; j += (width)) name##_columns(&p, sum, j, width); \
        for (; j < stop; j++) name##_columns(&p, sum, j, 1);                         \
      }                                                                              \
    }                                                                                \
  }

// Leaves the total in `w`, with the rest of its last vector cleared.
INLINE void run_pass(Pass *p, Task task, int elements) {
  int vectors = elements / LANES;
  p->shares = vectors < 4096 ? 1 : vectors < 32768 ? 2 : vectors < 131072 ? 4 : MOST_SHARES;
  if (p->shares == 1) {
    task(p, 0, 1, 0);
  } else {
    parallel_for(p->shares, GRAIN, task, p);
  }
  for (int i = 0; i < p->rows; i += LANES) {
    Vector total = AT(p->sums.data + i);
    for (int s = 1; s < p->shares; s++) total += AT(column_of(p->sums, s) + i);
    AT(p->w + i) = (Vector)((Mask)total & (lane_numbers() < p->rows - i));
  }
}

// Reflectors, each one row longer than the one before, and the columns that they are to turn.
typedef struct Product {
  Columns v, x;
  const real *tau;
  int count, first_length, columns;
  real *work;  // BLOCK * (count + columns)
} Product;

enum { BLOCK = 48, SLICE = 128 };

// A block of reflectors is I - V·L⁻¹·Vᵀ, where L has Vᵀ·V below its diagonal and 1 / tau on it.
static inline void find_triangles(const void *data, int64_t begin, int64_t end, int part) {
  (void)part;
  const Product *p = data;
  for (int64_t i = begin; i < end; i++) {
    int64_t at = i * BLOCK, count = smaller(BLOCK, p->count - at);
    real *l = p->work + at * BLOCK, *v = column_of(p->v, at), one = 1, zero = 0;
    LAPACK(gemm, COMPUTE, "T", "N", INT(count), INT(count), INT(p->first_length + at + count - 1),
           &one, v, INT(p->v.pitch), v, INT(p->v.pitch), &zero, l, INT(BLOCK));
    for (int j = 0; j < count; j++) l[j * BLOCK + j] = p->tau[at + j] == 0 ? 1 : 1 / p->tau[at + j];
  }
}

static inline void reflect_slices(const void *data, int64_t begin, int64_t end, int part) {
  (void)part;
  const Product *p = data;
  for (int64_t first = begin * SLICE; first < end * SLICE; first += SLICE) {
    real *x = column_of(p->x, first), *w = p->work + (p->count + first) * BLOCK;
    real one = 1, zero = 0, minus = -1;
    int width = (int)smaller(SLICE, p->columns - first);
    for (int64_t at = 0; at < p->count; at += BLOCK) {
      int count = (int)smaller(BLOCK, p->count - at), rows = p->first_length + (int)at + count - 1;
      const real *v = column_of(p->v, at);
      LAPACK(gemm, COMPUTE, "T", "N", &count, &width, &rows, &one, v, INT(p->v.pitch), x,
             INT(p->x.pitch), &zero, w, INT(BLOCK));
      LAPACK(trsm, COMPUTE, "L", "L", "N", "N", &count, &width, &one, p->work + at * BLOCK,
             INT(BLOCK), w, INT(BLOCK));
      LAPACK(gemm, COMPUTE, "N", "N", &rows, &width, &count, &minus, v, INT(p->v.pitch), w,
             INT(BLOCK), &one, x, INT(p->x.pitch));
    }
  }
}

static inline void reflect_in_blocks(Product p) {
  parallel_for(ceil_div(p.count, BLOCK), GRAIN, find_triangles, &p);
  parallel_for(ceil_div(p.columns, SLICE), GRAIN, reflect_slices, &p);
}

// The rotation that takes (first, second) to (length, 0).
typedef struct Givens {
  double cosine, sine, length;
} Givens;

INLINE Givens givens(double first, double second) {
  double square = first * first + second * second;
  if (__builtin_expect(square < 1e-280, false)) {
    double length = hypot(first, second);
    return length < 1e-290 ? (Givens){1, 0, first}
                           : (Givens){first / length, second / length, length};
  }
  double length = sqrt(square), inverse = length * (1 / square);  // the two overlap
  return (Givens){first * inverse, second * inverse, length};
}

// Rotates columns i and j, if there are any.
INLINE void rotate(Columns m, int i, int j, Givens by) {
  real cosine = (real)by.cosine, sine = (real)by.sine;
  for (int64_t k = 0; k < m.pitch; k += LANES) {
    Vector x = AT(column_of(m, i) + k), y = AT(column_of(m, j) + k);
    AT(column_of(m, i) + k) = cosine * x + sine * y;
    AT(column_of(m, j) + k) = cosine * y - sine * x;
  }
}

// Whether e[i], which joins d[i] and d[i + 1], is to be dropped. Among equal values a shift is
// only good to a few units in the last place, so the limit grows, up to LAPACK's own.
INLINE bool is_noise(const double *d, const double *e, int i, int sweeps) {
  double least = sweeps < PATIENT_SWEEPS ? NEGLIGIBLE : EPSILON * (double)smaller(sweeps / 2, 100);
  return fabs(e[i]) <= EPSILON * (fabs(d[i]) + fabs(d[i + 1])) + least;
}

// How many of the values come before the jth in rising order.
static inline int64_t rank_of(const double *values, int n, int j) {
  int64_t rank = 0;
  for (int i = 0; i < j; i++) rank += values[i] <= values[j];
  for (int i = j + 1; i < n; i++) rank += values[i] < values[j];
  return rank;
}
