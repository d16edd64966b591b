// Keys and values that no query sees may be NaN, and a weight of zero would not hide that. A copy
// cannot stop short of them, so they are zeroed once they have loaded.
#pragma once

#include "cuda/hopper/ptx/barrier.cuh"

namespace levattn::cuda::hopper {

// A whole warp runs this. A barrier must follow.
template <class... Tiles>
LEVATTN_INLINE void clear_rows(int begin, int end, Tiles&... tiles) {
  if (begin >= end) return;
  const auto clear = [&](auto& tile, int row) {
    LEVATTN_UNROLLED(panel, tile.kPanels) {
      auto* chunks = tile.bytes + panel * tile.kPanelBytes + row * kPanelRowBytes;
      reinterpret_cast<uint32_t*>(chunks)[lane_index()] = 0;
    }
  };
#pragma unroll 1
  for (int row = begin; row < end; ++row) (clear(tiles, row), ...);
  publish_shared_writes();
}

// For a block that owns a tile of keys, of which the first `seen` stay. Each warp has 16 rows.
template <class... Tiles>
LEVATTN_INLINE void clear_unseen_keys(int warp, int seen, Tiles&... tiles) {
  clear_rows(max(warp * kWarpRows, seen), (warp + 1) * kWarpRows, tiles...);
}

}  // namespace levattn::cuda::hopper
