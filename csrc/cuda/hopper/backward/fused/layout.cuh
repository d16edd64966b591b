// The fused backward kernel's tile sizes, parameters and shared memory.
//
// A work item is one tile of keys, for all of a group's query heads or for a part of them. Its dk
// and dv stay in registers while tiles of queries stream through, one a step. Scores are computed
// with the keys as rows, which leaves the weights and their gradient in registers in the form that
// the products for dk and dv take. Each step also yields a share of a dq tile: see share.cuh.
#pragma once

#include "cuda/hopper/backward/load_stats.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"

namespace levattn::cuda::hopper::fused {

inline constexpr int kWarpgroups = 2, kWarps = 4 * kWarpgroups;
inline constexpr int kKeys = kWarpgroups * kWarpgroupRows;

template <int kSize, int kQ, int kKv>
struct Tiling {
  static constexpr int kHeadSize = kSize, kValueSize = kSize;
  static constexpr int kPanels = kSize / kPanelColumns;
  // Each warpgroup gets 64 x 64 of a dq tile.
  static constexpr int kQueries = kKeys / kPanels;
  static constexpr int kQSlots = kQ, kDOutSlots = 2, kKvSlots = kKv;
  static constexpr int kKeyShares = 2 * kPanels;  // each panel of dv, then of dk
};

using Size64 = Tiling<64, 2, 2>;
using Size128 = Tiling<128, 3, 1>;

// 64 x 64 floats from each warpgroup, in the order of their registers.
struct alignas(1024) ShareBuffer {
  float4 x[2][kWarps][4][32];
};

// Sums over all key tiles of the batch.
struct Totals {
  unsigned long long tiles, squared_tiles;  // of the query tiles that it visits
  // Weighted by the tiles that it shares with the next key tile: how much further that one's range
  // ends, and how much it differs in length.
  unsigned long long shift, drift;
};

struct Workspace {
  int query_tiles, key_tiles;
  int* queue;
  Totals* totals;
  Span* visits;         // [batch, key_tiles]: the query tiles that a key tile visits
  int* first_visitors;  // [batch, query_tiles]: the first key tile that visits a query tile
  // Partial sums, and how many shares each holds. Those of dq are [batch, heads, query_tiles], and
  // from `first_key_sum` on those of dk and dv are [batch, kv_heads, key_tiles, key shares].
  ShareBuffer* sums;
  int* counts;
  int first_key_sum;
};

struct Params {
  CUtensorMap q, k, v, d_out, dq, dk, dv;
  Call call;
  const float* stats;
  LogitScale scale;
  Workspace work;
  bool deterministic;
};

struct Item {
  int batch, key_head, key_tile;
  int first_head;
  int heads;  // 0 ends the block's work
  int part, parts;
  Span tiles;
  // The key tile before this one visits the query tiles below `previous_end`, and the one after it
  // those from `next_begin` on.
  int previous_end, next_begin;
  int head_by_head;  // rather than tile by tile

  LEVATTN_INLINE int steps() const { return (tiles.end - tiles.begin) * heads; }
};

struct Step {
  int tile, head;

  // Steps run down the query tiles. Neighbouring key tiles then start at the same place under a
  // causal mask, and follow each other closely enough to share their reads in L2.
  static LEVATTN_INLINE Step of(const Item& item, int index) {
    const int inner = item.head_by_head ? item.tiles.end - item.tiles.begin : item.heads;
    const int slow = index / inner, fast = index % inner;
    return {item.tiles.end - 1 - (item.head_by_head ? fast : slow),
            item.first_head + (item.head_by_head ? slow : fast)};
  }
};

// Where a share stands among those of its tile.
struct Share {
  int bits;

  static LEVATTN_INLINE Share none() { return {0}; }
  static LEVATTN_INLINE Share of(bool first, bool last) { return {4 | first << 1 | last}; }
  static LEVATTN_INLINE Share of_queries(const Item& item, int tile) {
    return of(tile >= item.previous_end, tile < item.next_begin);
  }
  static LEVATTN_INLINE Share of_keys(const Item& item) {
    return of(item.part == 0, item.part == item.parts - 1);
  }
  LEVATTN_INLINE bool exists() const { return bits; }
  LEVATTN_INLINE bool first() const { return bits & 2; }
  LEVATTN_INLINE bool last() const { return bits & 1; }
};

// What the loader tells the computing warps about a step.
struct alignas(16) StepNote {
  int first_query, head;
  Share share;
};

template <class Tiles>
struct Shared {
  using Keys = Tile<kKeys, Tiles::kHeadSize>;
  using Queries = Tile<Tiles::kQueries, Tiles::kHeadSize>;
  static constexpr int kItemSlots = 2, kShareSlots = 2;

  Keys k[Tiles::kKvSlots], v[Tiles::kKvSlots];
  Queries q[Tiles::kQSlots], d_out[Tiles::kDOutSlots];
  Tile<kKeys, Tiles::kQueries> ds;
  ShareBuffer shares[kShareSlots];
  ColumnStats<Tiles::kQueries> stats[Tiles::kQSlots];
  StepNote steps[Tiles::kQSlots];
  Item items[kItemSlots];
  int share_places[kShareSlots];  // where the sum in a buffer came from

  Ring<kItemSlots> item_ring;
  Ring<Tiles::kKvSlots> k_ring, v_ring;
  Ring<Tiles::kQSlots> q_ring;
  Ring<Tiles::kDOutSlots> d_out_ring;
  Barrier ds_read;
  Barrier share_ready[kShareSlots], share_filled[kShareSlots];

  LEVATTN_INLINE void init() {
    item_ring.init(kWarps + kShareSlots);  // each share slot has a warp that sends it
    k_ring.init(kWarps);
    v_ring.init(kWarps);
    q_ring.init(kWarps);
    d_out_ring.init(kWarps);
    ds_read.init(kWarps);
    LEVATTN_UNROLLED(i, kShareSlots) {
      share_ready[i].init(1);
      share_filled[i].init(kWarps);
    }
  }
};

}  // namespace levattn::cuda::hopper::fused
