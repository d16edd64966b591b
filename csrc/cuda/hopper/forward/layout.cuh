// The forward kernel's tile sizes, parameters and shared memory.
//
// A work item is one tile of query rows against all the keys that they see. The rows run over a few
// heads of one group first, then over positions. Such a tile covers fewer positions than one head's
// would, so it wastes less at the diagonal and at the edges of documents.
#pragma once

#include "cuda/attention/logits.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/ptx/tma.cuh"

namespace levattn::cuda::hopper::forward_pass {

struct Sizes {
  int head_size, value_size;
  int warpgroups = 2;  // that compute, with 64 query rows each
  int keys;            // in a tile
  int q_slots;         // tiles of queries in shared memory
  int kv_slots;        // the same for keys, and for values
  bool paired = false;
};

template <Sizes kSizes>
struct Tiling {
  static constexpr int kHeadSize = kSizes.head_size, kValueSize = kSizes.value_size;
  static constexpr int kWarpgroups = kSizes.warpgroups, kWarps = 4 * kWarpgroups;
  static constexpr int kRows = kWarpgroups * kWarpgroupRows, kKeys = kSizes.keys;
  static constexpr int kQSlots = kSizes.q_slots, kKvSlots = kSizes.kv_slots;
  static constexpr bool kPaired = kSizes.paired;
  static constexpr int kStagedPanels = kValueSize / kPanelColumns % 2 ? 1 : 2;
};

// At size 64 the softmax takes as long as the products, so a third warpgroup has time to fill. Its
// 192 rows waste too much at the diagonal, though, if they all belong to one head.
struct Size64
    : Tiling<Sizes{.head_size = 64, .value_size = 64, .keys = 128, .q_slots = 2, .kv_slots = 4}> {};
struct Size64Grouped : Tiling<Sizes{.head_size = 64,
                                    .value_size = 64,
                                    .warpgroups = 3,
                                    .keys = 80,
                                    .q_slots = 2,
                                    .kv_slots = 4}> {};
// From here on, shared memory is the limit.
struct Size128
    : Tiling<Sizes{.head_size = 128, .value_size = 128, .keys = 128, .q_slots = 2, .kv_slots = 2}> {
};
struct Size192
    : Tiling<Sizes{.head_size = 192, .value_size = 128, .keys = 96, .q_slots = 1, .kv_slots = 2}> {
};
struct Size256
    : Tiling<Sizes{.head_size = 256, .value_size = 256, .keys = 64, .q_slots = 1, .kv_slots = 2}> {
};

// In a pair, these are the sizes that each block holds.
struct Size384 : Tiling<Sizes{.head_size = 192,
                              .value_size = 192,
                              .keys = 64,
                              .q_slots = 1,
                              .kv_slots = 2,
                              .paired = true}> {};
struct Size512 : Tiling<Sizes{.head_size = 256,
                              .value_size = 256,
                              .keys = 48,
                              .q_slots = 1,
                              .kv_slots = 2,
                              .paired = true}> {};

// A warp stores whole positions, so a tile holds at most a warp's 16 rows of heads. Heads that have
// masks of their own skip more if they do not share a tile.
inline int head_bits(const Demand& demand) {
  const int group = demand.shape.heads / demand.shape.kv_heads;
  return demand.mask_heads > 1 ? 0 : std::min(__builtin_ctz(group), 4);
}

struct Params {
  CUtensorMap q, k, v, out, out_rest;
  Call call;
  ForwardArrays arrays;
  LogitScale scale;
  int head_bits;  // a tile holds 1 << head_bits heads
  int part_bits;  // see key_parts.h
  SectionOrder order;
  Queue queue;
  TileLists lists;

  LEVATTN_INLINE Origin input(Origin results) const {
    return {results.batch >> part_bits, results.position, results.head};
  }
};

struct Item {
  Origin queries;  // its batch is that of the results, and so tells the part too
  int has_strays;
  Walk keys;  // with no tiles, it ends the block's work
  // Only in a paged call, where the rows from `query_end` on belong to another sequence.
  int query_end, sequence;
};

template <class Tiles>
struct Shared {
  using Q = BlockTile<Tiles::kPaired, Tiles::kRows, Tiles::kHeadSize>;
  using K = BlockTile<Tiles::kPaired, Tiles::kKeys, Tiles::kHeadSize>;
  using V = BlockTile<Tiles::kPaired, Tiles::kKeys, Tiles::kValueSize>;
  static constexpr int kItemSlots = 2;

  Q q[Tiles::kQSlots];
  K k[Tiles::kKvSlots];
  V v[Tiles::kKvSlots];
  Tile<kWarpRows, Tiles::kStagedPanels * kPanelColumns> out[Tiles::kWarps];
  PairSumIf<Tiles::kPaired, Tiles::kKeys> scores[Tiles::kWarps];
  Span spans[kItemSlots][Tiles::kRows];  // by position
  Item items[kItemSlots];
  Stop stops[Tiles::kKvSlots];  // they travel with k

  Ring<kItemSlots> item_ring;
  Ring<Tiles::kQSlots> q_ring;
  Ring<Tiles::kKvSlots> k_ring, v_ring;
  MailboxIf<Tiles::kPaired> mailbox;
  Barrier last_values;  // only in a paged call

  LEVATTN_INLINE void init() {
    item_ring.init(Tiles::kWarps + 1);  // the warp that loads keys reads items too
    q_ring.init(Tiles::kWarps);
    k_ring.init(Tiles::kWarps);
    v_ring.init(Tiles::kWarps);
    mailbox.init();
    last_values.init(1);
    if constexpr (Tiles::kPaired) LEVATTN_UNROLLED(warp, Tiles::kWarps) scores[warp].init();
  }
};

}  // namespace levattn::cuda::hopper::forward_pass
