// Keys and values from `RowPlan::key_end` on may be NaN, and a weight of zero would not hide that.
// A block that owns such keys zeroes them once they have loaded.
#pragma once

#include "cuda/hopper/ptx/barrier.cuh"

namespace levattn::cuda::hopper {

// Each warp does its own 16 rows, of which the tile's first `seen` stay. A barrier must follow.
template <class... Tiles>
LEVATTN_INLINE void clear_unseen_keys(int warp, int seen, Tiles&... tiles) {
  const int first = warp * kWarpRows, end = first + kWarpRows;
  if (seen >= end) return;
  const auto clear = [&](auto& tile, int row) {
    LEVATTN_UNROLLED(panel, tile.kPanels) {
      auto* chunks = tile.bytes + panel * tile.kPanelBytes + row * kPanelRowBytes;
      reinterpret_cast<uint32_t*>(chunks)[lane_index()] = 0;
    }
  };
#pragma unroll 1
  for (int row = max(first, seen); row < end; ++row) (clear(tiles, row), ...);
  publish_shared_writes();
}

}  // namespace levattn::cuda::hopper
