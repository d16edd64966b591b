// Counters in global memory, by which a block tells others that its results are there. They order
// bulk copies as well as ordinary loads and stores.
#pragma once

#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda::hopper {

// If true, this thread's later loads and copies see what was counted.
LEVATTN_INLINE bool has_count(const int* count, int wanted) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  if (seen < wanted) return false;
  asm volatile("fence.proxy.async.global;" ::: "memory");
  return true;
}

LEVATTN_INLINE void await_count(const int* count, int wanted) {
  while (!has_count(count, wanted)) continue;
}

LEVATTN_INLINE void count_in(int* count, int amount) {
  asm volatile("fence.proxy.async.global;" ::: "memory");
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(count), "r"(amount) : "memory");
}

}  // namespace levattn::cuda::hopper
