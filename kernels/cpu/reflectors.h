// What the eigenvalues and singular values of real matrices that fit the cache are made of. At
// those sizes, LAPACK spends most of its time in scalar rotations and in calls. Columns are padded
// to whole vectors, and a reduction works from the last one back, so that every loop starts at 0.
#pragma once

#include <math.h>

#include "cpu/linalg/batch.h"
#include "cpu/tile.h"

// Below these sizes Jacobi's methods are faster, and above them LAPACK's divide and conquer.
enum { SMALLEST = 6, LARGEST = COMPUTE == FLOAT32 ? 192 : 128 };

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

static inline void reserve_columns(Job *job, int64_t rows, int64_t count) {
  reserve(job, COMPUTE, round_up(rows, LANES) * count);
}

static inline Columns take_zeros(char **scratch, int64_t rows, int64_t count) {
  int64_t pitch = round_up(rows, LANES);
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
// last of them, and gives what that becomes. The rest of the column is cleared.
static inline double make_reflector(real *v, int count, int64_t pitch, real *tau) {
  double last = v[count - 1], rest = 0;
#pragma omp simd reduction(+ : rest)
  for (int i = 0; i < count - 1; i++) rest += (double)v[i] * v[i];
  *tau = 0;
  if (rest < NEGLIGIBLE * NEGLIGIBLE) return last;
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

// w = tau·m·v, over a leading block. The rest of the last vector of w is cleared.
static inline void multiply_block(real *w, Columns m, int rows, int columns, const real *v,
                                  real tau) {
  for (int i = 0; i < rows; i += LANES) {
    Vector sums[4] = {{0}};
    int j = 0;
    for (; j + 4 <= columns; j += 4) {
#pragma GCC unroll 4
      for (int s = 0; s < 4; s++) sums[s] += AT(column_of(m, j + s) + i) * v[j + s];
    }
    for (; j < columns; j++) sums[0] += AT(column_of(m, j) + i) * v[j];
    AT(w + i) = (Vector)((Mask)((sums[0] + sums[1] + (sums[2] + sums[3])) * tau) &
                         (lane_numbers() < rows - i));
  }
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
