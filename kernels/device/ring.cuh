// How attention is fed on Hopper. A block stays on its SM and takes one tile of 128 rows after
// another. One thread has TMA fill a ring of slots in shared memory, far ahead of the two groups
// that compute, so that a tile's first loads and last stores hide behind its neighbours' products.
#pragma once

#include "device/early.cuh"
#include "device/scores.cuh"

enum { RING_THREADS = 3 * GROUP };

// A block's tile of rows, and the part of the other side that it goes over. `b` is -1 past the
// last.
struct alignas(16) Work {
  int b, h, first, limit;
};

// Every thread has a copy, and all make the same calls of `take`, `keep` and `put_back`.
template <int D>
struct Ring {
  static constexpr int ROWS = 2 * SQUARE, SLOTS = D == 64 ? 8 : 7, SLOT_BYTES = 2 * ROWS * D;
  // After the slots come their barriers and their works, and then what a kernel adds.
  static constexpr int BARRIERS = SLOTS * SLOT_BYTES, WORKS = BARRIERS + 128, BYTES = WORKS + 128;

  // One use of a slot: its number, plus 8 on every other use.
  struct Slot {
    uint32_t ticket;

    INLINE uint32_t at(int start, int size) const {
      return shared_start() + start + ticket % 8 * size;
    }
    INLINE Tile tile() const { return {at(0, SLOT_BYTES), ROWS * ROW_BYTES}; }
    INLINE Barrier filled() const { return {at(BARRIERS, 16)}; }
    INLINE Barrier emptied() const { return {at(BARRIERS + 8, 16)}; }
    INLINE Work &work() const { return shared_at<Work>(at(WORKS, sizeof(Work))); }

    INLINE void await_empty() const { emptied().await(ticket / 8 + 1); }
    INLINE void await() const { filled().await(ticket / 8); }

    INLINE Work await_work() const {
      await();
      Work w = work();  // the shuffles tell the compiler that a warp has one value
      return {__shfl_sync(~0U, w.b, 0), __shfl_sync(~0U, w.h, 0), __shfl_sync(~0U, w.first, 0),
              __shfl_sync(~0U, w.limit, 0)};
    }

    // Fills one half with the 64 rows from `first` on.
    INLINE void fill(int half, const Source &from, int b, int h, int first) const {
      copy_rows<D>(tile().from_row(half * SQUARE), from, b, h, first, filled());
    }

    INLINE void fill(const Source &from, int b, int h, int first) const {
      filled().expect(SLOT_BYTES);
      UNROLL for (int half = 0; half < 2; half++) fill(half, from, b, h, first + half * SQUARE);
    }

    // Each warp that computes says when it is done with the slot.
    INLINE void release() const {
      __syncwarp();
      emptied().arrive_if(threadIdx.x % WARP == 0);
    }
  };

  uint32_t queue = 0x76543210 & ~0U >> 4 * (8 - SLOTS);  // of tickets, the next one lowest

  // The next slot, which leaves the ring until it is put back. It holds a tile's own rows.
  INLINE Slot keep() {
    Slot slot = {queue % 16};
    queue /= 16;
    return slot;
  }

  // KEPT is how many slots are out, with this one.
  template <int KEPT>
  INLINE void put_back(Slot slot) {
    queue |= (slot.ticket ^ 8) << 4 * (SLOTS - KEPT);
  }

  // The next slot, while KEPT others are out.
  template <int KEPT>
  INLINE Slot take() {
    Slot slot = keep();
    put_back<KEPT + 1>(slot);
    return slot;
  }
};

// Calls Pass::fetch on each tile in one thread, and Pass::compute once in the two groups.
template <typename Pass>
INLINE void run_on_ring(const Attention &job) {
  typename Pass::Slots ring;
  if (threadIdx.x < ring.SLOTS) {
    typename Pass::Slot slot = {threadIdx.x};
    slot.filled().init(1), slot.emptied().init(2 * GROUP / WARP);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  admit_next();
  await_earlier();
  int group = __shfl_sync(~0U, threadIdx.x / GROUP, 0);
  if (group < 2) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Pass::compute(job, ring, group);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (__shfl_sync(~0U, threadIdx.x / WARP, 0) != 2 * GROUP / WARP || !is_elected()) return;
    job.schedule.each([&](int head, int rank) { Pass::fetch(job, ring, head, rank); });
    typename Pass::Slot last = ring.keep();
    last.await_empty();
    last.work().b = -1;
    last.filled().arrive();
  }
}

// A warp's 16 rows of a tile, as the left operand of products.
template <int K>
INLINE Halves<K> load_halves(Tile tile) {
  Halves<K> halves;
  UNROLL for (int k = 0; k < K; k += 16) {
    load_square<K_ACROSS, true>(halves.word[k / 16], tile, threadIdx.x % GROUP / WARP * 16, k);
  }
  return halves;
}

// A group's own 64 rows, by which it multiplies each tile that goes by. Registers spare the
// bandwidth of shared memory, where there are enough of them.
template <DType HALF, int D, bool IN_REGISTERS>
struct OwnRows {
  Tile tile;
  Halves<D> halves;

  INLINE explicit OwnRows(Tile rows) : tile(rows) {
    if constexpr (IN_REGISTERS) halves = load_halves<D>(rows);
  }

  // Starts s = rows otherᵀ.
  template <int N>
  INLINE void multiply_by(Sums<N> &s, Tile other) {
    if constexpr (IN_REGISTERS) multiply<HALF, K_ACROSS>(s, halves, other, false);
    if constexpr (!IN_REGISTERS) multiply<HALF, D, K_ACROSS, K_ACROSS>(s, tile, other, false);
  }
};
