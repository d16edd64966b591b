// A block's tile of queries, for the two kernels that stream keys past one.
#pragma once

#include "cuda/ampere/block.cuh"
#include "cuda/attention/mask.cuh"

namespace levattn::cuda::ampere {

struct QuerySizes {
  int size;  // of heads and values alike
  int warps;
  int stack;  // fragments of 16 queries that a warp holds
  int keys;   // in a tile
};

template <QuerySizes kSizes>
struct QueryTiling {
  static constexpr int kHeadSize = kSizes.size, kValueSize = kSizes.size;
  static constexpr int kThreads = 32 * kSizes.warps, kStack = kSizes.stack;
  static constexpr int kRows = kSizes.warps * kStack * kWarpRows, kKeys = kSizes.keys;
  using Queries = Tile<kRows, kHeadSize>;
  using Keys = Tile<kKeys, kHeadSize>;
};

template <class Tiles>
struct QueryRows {
  Origin block;
  int key_head, first_row;  // the warp's, within the tile
  Hull keys;
  RowMask masks[Tiles::kStack];

  LEVATTN_INLINE QueryRows(const Call& call, const SectionOrder& order)
      : block(own_queries(order, call.shape.heads, Tiles::kRows)),
        key_head(block.head / (call.shape.heads / call.shape.kv_heads)),
        first_row(warp_index() * Tiles::kStack * kWarpRows) {
    const Plan& plan = call.plan;
    const int q_len = call.shape.q_len;
    keys = gather_spans(plan.q_spans + int64_t{block.batch} * q_len, q_len, block.position,
                        Tiles::kRows);
    if (keys.empty()) keys = {0, 0};
    LEVATTN_UNROLLED(m, Tiles::kStack) {
      masks[m] = RowMask::read(plan.q_spans, q_len, plan.scattered, block.batch, query(m));
    }
  }

  // Where fragment m starts, and this thread's first query in it.
  LEVATTN_INLINE Origin fragment(int m) const {
    return {block.batch, block.position + first_row + m * kWarpRows, block.head};
  }
  LEVATTN_INLINE int query(int m) const { return fragment(m).position + fragment_row(0); }
  LEVATTN_INLINE Origin keys_from(int key) const { return {block.batch, key, key_head}; }

  // Whether the warp has any work in this tile of keys.
  LEVATTN_INLINE bool reach(int key) const {
    bool any = false;
    LEVATTN_UNROLLED(m, Tiles::kStack) any |= masks[m].reaches(key, Tiles::kKeys);
    return any;
  }
};

}  // namespace levattn::cuda::ampere
