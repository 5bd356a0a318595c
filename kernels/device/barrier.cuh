// What Hopper's TMA needs: a description of its source, and a barrier to tell when it is done.
#pragma once

#include "device/either.cuh"

// See `describe_to_tma` in cuda/jit.cuh.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

// True for one thread of a warp, the same one each time.
INLINE bool is_elected() {
  uint32_t is_chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p;}" : "=r"(is_chosen));
  return is_chosen;
}

#define ON_BARRIER(text, ...) asm volatile(text ::"r"(at), ##__VA_ARGS__ : "memory")

// A barrier in shared memory. Its phases alternate, and `turn` counts them.
struct Barrier {
  uint32_t at;

  INLINE void init(int count) const {
    ON_BARRIER("mbarrier.init.shared.b64 [%0], %1;", "r"(count));
  }
  INLINE void arrive() const { ON_BARRIER("mbarrier.arrive.shared.b64 _, [%0];"); }

  // With no branch, after which the compiler could not tell that a warp's threads agree.
  INLINE void arrive_if(bool condition) const {
    ON_BARRIER("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}",
               "r"((int)condition));
  }

  INLINE void arrive_in(int block) const {
    ON_BARRIER(
        "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [a];}",
        "r"(block));
  }

  // Arrives, and keeps the phase open until so many bytes have come.
  INLINE void expect(int bytes) const {
    ON_BARRIER("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(bytes));
  }

  // Waits for the end of that turn. Turn -1 has ended already.
  INLINE void await(int turn) const {
    ON_BARRIER(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}",
        "r"(turn & 1));
  }
};
