// The tiles of one axis that pass by a tile of the other, which a block owns.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/attention/tile_lists.h"

namespace levattn::cuda {

struct Stop {
  int position;
  bool partial = true;  // a dense mask may hide some of it
};

// Consecutive tiles that cover a hull, or under a dense mask those of a list.
struct Walk {
  int first, count;
  const int* list = nullptr;

  // `first` is rounded down to a multiple of `step`.
  static LEVATTN_INLINE Walk over(Hull hull, int width, int step = 1) {
    if (hull.empty()) return {0, 0};
    const int first = hull.begin / step * step;
    return {first, ceil_div(hull.end - first, width)};
  }

  static LEVATTN_INLINE Walk listed(const TileLists& lists, int batch, int head, int own_position) {
    const int index = lists.index(batch, head, own_position / lists.own_size);
    return {0, lists.counts[index], lists.entries_of(index)};
  }

  // Rows that see nothing get one masked tile, which spares a pipeline the special case.
  LEVATTN_INLINE Walk at_least_one() const { return count > 0 ? *this : Walk{0, 1}; }

  // For kernels that cannot cut a load short. The keys past `key_end` may be NaN, and a weight of
  // zero would not hide that, so the tiles move back. Before position 0 a load gives zeros.
  LEVATTN_INLINE Walk before(int key_end, int kv_len, int width) const {
    return {key_end < kv_len ? min(first, key_end - count * width) : first, count, list};
  }

  template <class Variant>
  LEVATTN_INLINE Stop at(int index, int width) const {
    if (!Variant::kGeneral || !list) return {first + index * width};
    const TileEntry entry{list[index]};
    return {entry.tile() * width, entry.partial()};
  }
};

}  // namespace levattn::cuda
