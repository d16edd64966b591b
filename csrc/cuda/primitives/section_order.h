// The order in which blocks take their tiles.
#pragma once

#include <algorithm>

#include "cuda/primitives/portable.h"

namespace levattn::cuda {

// How much of L2 the inputs that blocks stream may take.
inline constexpr int64_t kCacheBytes = 16 << 20;

// An item is one tile of a head set, which is some heads of one batch row. Items are handed out in
// sections of `width` sets, and within a section tile by tile. A narrow section keeps its inputs in
// L2, and a wide one starts all the longest tiles early.
struct SectionOrder {
  int head_sets, tiles, width;

  // The widest sections whose streamed inputs stay in L2, if each `sharers` sets stream `bytes`.
  static SectionOrder within_cache(int64_t head_sets, int tiles, int sharers, int64_t bytes) {
    checked_count(head_sets * tiles);
    const int64_t width = sharers * std::max<int64_t>(kCacheBytes / bytes, 1);
    return {static_cast<int>(head_sets), tiles, static_cast<int>(std::min(width, head_sets))};
  }

  LEVATTN_PORTABLE int count() const { return head_sets * tiles; }

  struct Item {
    int head_set, tile;
  };
  LEVATTN_PORTABLE Item item(int index) const {
    const int first = index / (width * tiles) * width;
    const int here = width < head_sets - first ? width : head_sets - first;
    const int within = index - first * tiles;
    return {first + within % here, within / here};
  }
};

}  // namespace levattn::cuda
