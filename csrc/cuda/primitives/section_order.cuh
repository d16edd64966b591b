// The order in which blocks take their tiles.
#pragma once

#include <algorithm>

#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda {

// How much of L2 the inputs that blocks stream may take.
inline constexpr int64_t kCacheBytes = 16 << 20;

// Items are numbered by (lane, tile), where a lane is some heads of one batch row. They are handed
// out in sections of a few lanes, and within a section the lanes of one tile come first. A narrow
// section keeps its inputs in L2, and a wide one starts all the longest tiles early.
struct SectionOrder {
  int lanes, tiles, width;

  // The widest sections whose streamed inputs stay in L2, if each `sharers` lanes stream `bytes`.
  static SectionOrder within_cache(int64_t lanes, int tiles, int sharers, int64_t bytes) {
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

}  // namespace levattn::cuda
