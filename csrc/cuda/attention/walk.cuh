// The tiles of one axis that pass by a tile of the other, which a block owns.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/attention/tile_lists.h"

namespace levattn::cuda {

struct alignas(8) Stop {
  int position;
  bool partial = true;  // a dense mask may hide some of it
};

// Consecutive tiles that cover a hull, or those of a list.
struct Walk {
  int first, count;  // if it is listed, `first` is a tile's number in the lists
  bool is_listed = false;

  // `first` is rounded down to a multiple of `step`.
  static LEVATTN_INLINE Walk over(Hull hull, int width, int step = 1) {
    if (hull.empty()) return {0, 0};
    const int first = hull.begin / step * step;
    return {first, ceil_div(hull.end - first, width)};
  }

  static LEVATTN_INLINE Walk listed(const TileLists& lists, int batch, int head, int own_position) {
    const int index = lists.index(batch, head, own_position / lists.own_size);
    return {lists.first_tile(index), lists.counts[index], true};
  }

  // Rows that see nothing get one masked tile, which spares a pipeline the special case.
  LEVATTN_INLINE Walk at_least_one() const { return count > 0 ? *this : Walk{0, 1}; }

  // The same for keys, of which a tile within the row might be visible, or hold NaN.
  LEVATTN_INLINE Walk or_before_row(int width) const { return count > 0 ? *this : Walk{-width, 1}; }

  // For kernels that cannot cut a load short. The keys past `key_end` may be NaN, and a weight of
  // zero would not hide that, so the tiles move back. Before position 0 a load gives zeros.
  LEVATTN_INLINE Walk before(int key_end, int kv_len, int width) const {
    if (is_listed || key_end == kv_len) return *this;
    return {min(first, key_end - count * width), count};
  }

  // One of 1 << bits nearly equal parts. See key_parts.h.
  LEVATTN_INLINE Walk part(int index, int bits, int width) const {
    const int begin = int64_t{count} * index >> bits, end = int64_t{count} * (index + 1) >> bits;
    return {first + begin * (is_listed ? 1 : width), end - begin, is_listed};
  }

  LEVATTN_INLINE Stop at(int index, int width, const TileLists& lists) const {
    if (!is_listed) return {first + index * width};
    const TileEntry entry = lists.tile(first + index, width);
    return {entry.position(), entry.partial()};
  }
};

}  // namespace levattn::cuda
