// Under a dense mask, a kernel visits only the tiles in which something is visible, and reads the
// mask only in those where something is hidden too. A small kernel lists them beforehand, for that
// kernel's tile sizes. Plain C++.
#pragma once

#include "call.h"
#include "cuda/primitives/carver.h"

namespace levattn::cuda {

class Stream;

struct TileEntry {
  int bits;

  static LEVATTN_PORTABLE TileEntry of(int tile, bool partial) { return {2 * tile + partial}; }
  LEVATTN_PORTABLE int tile() const { return bits >> 1; }
  LEVATTN_PORTABLE bool partial() const { return bits & 1; }
};

// One list for each tile that a block may own.
struct TileLists {
  bool owns_queries;
  int own_size, streamed_size;  // positions in a tile
  int heads_per_list;           // the query heads that share one
  int head_sets, own_tiles, streamed_tiles;
  int* counts;   // [batch, head_sets, own_tiles], or null with no dense mask
  int* entries;  // the same by [streamed_tiles], in rising order

  // `heads` is the number of query heads that a block takes together.
  static TileLists carve(Carver& carver, const Demand& demand, bool owns_queries, int own_size,
                         int streamed_size, int heads) {
    if (demand.mask_heads == 0) return {};
    const Shape& s = demand.shape;
    TileLists lists{owns_queries, own_size, streamed_size, demand.mask_heads > 1 ? heads : s.heads};
    lists.head_sets = s.heads / lists.heads_per_list;
    lists.own_tiles = ceil_div(owns_queries ? s.q_len : s.kv_len, own_size);
    lists.streamed_tiles = ceil_div(owns_queries ? s.kv_len : s.q_len, streamed_size);
    const int64_t count = checked_count(int64_t{s.batch} * lists.head_sets * lists.own_tiles);
    lists.counts = carver.take<int>(count);
    lists.entries = carver.take<int>(count * lists.streamed_tiles);
    return lists;
  }

  LEVATTN_PORTABLE int index(int batch, int head, int own_tile) const {
    return (batch * head_sets + head / heads_per_list) * own_tiles + own_tile;
  }
  LEVATTN_PORTABLE int* entries_of(int index) const {
    return entries + int64_t{index} * streamed_tiles;
  }
};

// Does nothing for a call with no dense mask.
void fill_tile_lists(const Call& call, const TileLists& lists, Stream stream);

}  // namespace levattn::cuda
