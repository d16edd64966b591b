// What the Hopper kernels have in common: one block on each SM takes work items from a queue until
// it is empty. Its first warpgroup moves data and the others compute.
#pragma once

#include <algorithm>

#include "call.h"
#include "cuda/attention/variants.cuh"
#include "cuda/hopper/ptx/barrier.cuh"
#include "cuda/primitives/host.cuh"
#include "cuda/primitives/section_order.h"

namespace levattn::cuda::hopper {

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kMoverWarps = 4;

constexpr int block_threads(int computing_warpgroups) {
  return (computing_warpgroups + 1) * kWarpgroupThreads;
}

// The movers give most of their registers to the warpgroups that compute.
template <int kWarpgroups>
LEVATTN_INLINE void become_mover() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 2 ? 24 : 32));
}

template <int kWarpgroups>
LEVATTN_INLINE void become_computer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 2 ? 240 : 160));
}

template <class Shared>
LEVATTN_INLINE Shared& initialised_shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    publish_shared_writes();
  }
  __syncthreads();
  return shared;
}

// The next item's number, for a whole warp. A block's first item comes from the queue too, since
// the block may start late: a collective may be holding its SM.
LEVATTN_INLINE int claim_item(int* queue) {
  return uniform(lane_index() == 0 ? atomicAdd(queue, 1) : 0);
}

template <class Shared, class Params>
void launch_persistent(void (*kernel)(Params), int warpgroups, int items, const Params& params,
                       Stream stream) {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  const int blocks = std::min(items, multiprocessor_count());
  stream.launch(kernel, {blocks, block_threads(warpgroups), sizeof(Shared)}, params);
}

}  // namespace levattn::cuda::hopper
