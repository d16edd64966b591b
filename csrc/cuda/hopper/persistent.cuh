// What the Hopper kernels have in common: one block on each SM takes work items from a queue until
// it is empty. Its first warpgroup moves data and the others compute.
#pragma once

#include <algorithm>

#include "call.h"
#include "cuda/hopper/barrier.cuh"
#include "cuda/host.cuh"

namespace levattn::cuda::hopper {

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kMoverWarps = 4;

constexpr int block_threads(int computing_warpgroups) {
  return (computing_warpgroups + 1) * kWarpgroupThreads;
}

// The movers give most of their registers to the warpgroups that compute.
template <int kWarpgroups>
LEVATTN_INLINE void become_mover() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 2 ? MOVER_REGS : 32));
}

template <int kWarpgroups>
LEVATTN_INLINE void become_computer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 2 ? 252 - MOVER_REGS / 2 : 160));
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

// The next item's number, for a whole warp. A block's first item comes from the queue too, since the
// block may start late: a collective may be holding its SM.
LEVATTN_INLINE int claim_item(int* queue) {
  return uniform(lane_index() == 0 ? atomicAdd(queue, 1) : 0);
}

// Items are numbered by (lane, tile), where a lane is some heads of one batch row. They are handed
// out in sections of a few lanes, and within a section the lanes of one tile come first. A narrow
// section keeps its inputs in L2, and a wide one starts all the longest tiles early.
struct SectionOrder {
  int lanes, tiles, width;

  // The widest sections whose streamed inputs stay in L2, if each `sharers` lanes stream `bytes`.
  static SectionOrder within_cache(int64_t lanes, int tiles, int sharers, int64_t bytes) {
    const int64_t kCacheBytes = TUNE(CACHE_MB, 16) * (1 << 20);
    checked_count(lanes * tiles);
    const int64_t width = sharers * std::max<int64_t>(kCacheBytes / bytes, 1);
    return {static_cast<int>(lanes), tiles, static_cast<int>(std::min(width, lanes))};
  }

  __host__ __device__ int count() const { return lanes * tiles; }

  struct Item {
    int lane, tile;
  };
  LEVATTN_INLINE Item item(int index) const {
    const int first = index / (width * tiles) * width;
    const int here = min(width, lanes - first);
    const int within = index - first * tiles;
    return {first + within % here, within / here};
  }
};

template <class Shared, class Params>
void launch_persistent(void (*kernel)(Params), int warpgroups, int items, const Params& params,
                       cudaStream_t stream) {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "reserving shared memory");
  const int blocks = std::min(items, multiprocessor_count());
  kernel<<<blocks, block_threads(warpgroups), sizeof(Shared), stream>>>(params);
  check(cudaGetLastError(), "launching an attention kernel");
}

// The kernels are compiled for each element type, with and without the extras: a soft cap and
// dropout. The extras are chosen at run time inside their variant, which keeps the build short.
template <class Element, bool kHasExtras>
struct Variant {
  using T = Element;
  static constexpr bool kExtras = kHasExtras;
};

template <class Launch>
void with_variant(const Call& call, Launch launch) {
  const bool extras = call.soft_cap > 0 || call.dropout_seeds;
#ifndef DEV
  if (call.dtype == Dtype::kFloat16) {
    return extras ? launch(Variant<__half, true>{}) : launch(Variant<__half, false>{});
  }
#endif
  return extras ? launch(Variant<__nv_bfloat16, true>{}) : launch(Variant<__nv_bfloat16, false>{});
}

// Whether a kernel built for these tiles holds the call. TMA pads smaller heads with zeros.
template <class Tiles>
bool fits(const Shape& shape) {
  return shape.head_size <= Tiles::kHeadSize && shape.value_size <= Tiles::kValueSize;
}

template <class Tiles, class... Larger, class Use>
auto with_first_fit(const Shape& shape, Use use) {
  if constexpr (sizeof...(Larger) > 0) {
    if (!fits<Tiles>(shape)) return with_first_fit<Larger...>(shape, use);
  }
  return use(Tiles{});
}

}  // namespace levattn::cuda::hopper
