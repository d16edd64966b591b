// The split backward kernels' tile sizes, parameters and shared memory.
//
// The two passes are one kernel. A warpgroup keeps 64 rows of one gradient in registers while tiles
// of the other axis stream through:
//
//   gradient   scores   their cotangent   sum over tiles of
//   dq         q . k    d_out . v         ds . k
//   dv         k . q                      weights . d_out
//   dk                  v . d_out         ds . q
//
// In the pass over queries both warpgroups compute dq, for different rows: two heads of a group if
// they can, as fewer positions waste less at the mask's edges. In the pass over keys they share
// their rows: the first computes dv, and hands the second what dk needs of the scores.
//
// In each product the left operand is the item's own. The operands of the scores are called qk,
// and those of the cotangent (d_out and v) are called values.
#pragma once

#include <variant>

#include "cuda/attention/gradient_parts.cuh"
#include "cuda/hopper/backward/load_stats.cuh"
#include "cuda/hopper/backward/split/handover.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"

namespace levattn::cuda::hopper::split {

inline constexpr int kWarpgroups = 2, kWarps = 4 * kWarpgroups;

enum class Gradient { kDq, kDk, kDv };

// The streamed tiles are as wide as shared memory allows.
struct Sizes {
  int head_size, value_size;
  int streamed_keys, streamed_queries;
  bool paired = false;
};

template <Sizes kSizes>
struct Tiling {
  static constexpr int kHeadSize = kSizes.head_size, kValueSize = kSizes.value_size;
  static constexpr bool kPaired = kSizes.paired;

  template <bool kOfQueries>
  struct Pass {
    static constexpr bool kOwnsQueries = kOfQueries, kPaired = kSizes.paired;
    static constexpr int kHeadSize = kSizes.head_size, kValueSize = kSizes.value_size;
    static constexpr int kRows = kOwnsQueries ? kWarpgroups * kWarpgroupRows : kWarpgroupRows;
    static constexpr int kStreamed = kOwnsQueries ? kSizes.streamed_keys : kSizes.streamed_queries;
  };

  template <class Use>
  static void for_each_pass(Use use) {
    use(Pass<true>{});
    use(Pass<false>{});
  }
};

struct Size192
    : Tiling<Sizes{
          .head_size = 192, .value_size = 128, .streamed_keys = 64, .streamed_queries = 96}> {};
struct Size256
    : Tiling<Sizes{
          .head_size = 256, .value_size = 256, .streamed_keys = 48, .streamed_queries = 64}> {};

// In a pair, these are the sizes that each block holds.
struct Size384 : Tiling<Sizes{.head_size = 192,
                              .value_size = 192,
                              .streamed_keys = 48,
                              .streamed_queries = 64,
                              .paired = true}> {};
struct Size512 : Tiling<Sizes{.head_size = 256,
                              .value_size = 256,
                              .streamed_keys = 32,
                              .streamed_queries = 48,
                              .paired = true}> {};

// The rows of an item.
struct Extent {
  int positions, heads;

  // Heads that have masks of their own skip more if they do not share an item.
  template <class Pass>
  static Extent of(const Demand& demand) {
    const int group = demand.shape.heads / demand.shape.kv_heads;
    const int heads = Pass::kOwnsQueries && group % 2 == 0 && demand.mask_heads <= 1 ? 2 : 1;
    return {Pass::kRows / heads, heads};
  }

  // Where that row lies, for an item that starts at `first`.
  LEVATTN_INLINE Origin row(Origin first, int row) const {
    const bool second = row >= positions;
    return {first.batch, first.position + row - second * positions, first.head + second};
  }
};

struct Params {
  CUtensorMap own_qk, own_values, streamed_qk, streamed_values, out, out_rest;
  Call call;
  BackwardArrays arrays;
  LogitScale scale;
  Array result, dv;  // the first is dq or dk
  Extent extent;
  SectionOrder order;
  Queue queue;
  TileLists lists;
  int part_bits;  // 1 << part_bits items share a tile's keys, in the pass over queries
  GradientParts dq_parts;
};

struct Item {
  Origin own;
  int first_head;  // of those that stream
  int heads;       // 0 ends the block's work
  union {
    int seen_keys;  // if it owns keys, those that lie before `RowPlan::key_end`
    int part;       // if it owns queries
  };
  Walk tiles;

  // Keys take their query tiles last to first. Under a causal mask they then all start at the same
  // place, and share their reads in L2.
  template <class Pass>
  LEVATTN_INLINE Stop at(int tile, const TileLists& lists) const {
    return tiles.at(Pass::kOwnsQueries ? tile : tiles.count - 1 - tile, Pass::kStreamed, lists);
  }
};

template <class Pass>
struct Shared {
  using OwnQk = BlockTile<Pass::kPaired, Pass::kRows, Pass::kHeadSize>;
  using OwnValues = BlockTile<Pass::kPaired, Pass::kRows, Pass::kValueSize>;
  static constexpr int kItemSlots = 1, kSlots = 4, kStrips = Pass::kRows / kWarpRows;

  // The slot of a step's streamed qk or values. The pass over keys holds q three times as long as
  // d_out, so the two swap slots with every lap, which gives both equally long to load.
  template <bool kValues>
  static LEVATTN_INLINE Cursor<kSlots> place(uint32_t step) {
    const bool swapped = !Pass::kOwnsQueries && step & 2;
    return Cursor<kSlots>(2 * step + (kValues != swapped));
  }

  template <bool kValues>
  LEVATTN_INLINE auto& streamed(uint32_t step) {
    auto& slot = slots[place<kValues>(step).slot()];
    if constexpr (kValues) {
      return slot.values;
    } else {
      return slot.qk;
    }
  }

  OwnQk own_qk;
  OwnValues own_values;
  union {
    BlockTile<Pass::kPaired, Pass::kStreamed, Pass::kHeadSize> qk;
    BlockTile<Pass::kPaired, Pass::kStreamed, Pass::kValueSize> values;
  } slots[kSlots];
  ColumnStats<Pass::kStreamed> stats[kSlots];  // they travel with q
  std::conditional_t<Pass::kOwnsQueries, std::monostate, Handover<Pass::kStreamed>> slopes[4];
  PairSumIf<Pass::kPaired, Pass::kStreamed> scores[kStrips], cotangents[kStrips];
  Item items[kItemSlots];

  Ring<kItemSlots> item_ring;
  Ring<1> own_ring;
  Ring<kSlots> ring;
  MailboxIf<Pass::kPaired> mailbox;

  LEVATTN_INLINE void init() {
    item_ring.init(kWarps + 1);  // and the thread that streams
    own_ring.init(kWarps);
    ring.init(kWarps);
    mailbox.init();
    if constexpr (!Pass::kOwnsQueries) LEVATTN_UNROLLED(warp, 4) slopes[warp].init();
    if constexpr (Pass::kPaired)
      LEVATTN_UNROLLED(i, kStrips) scores[i].init(), cotangents[i].init();
  }
};

}  // namespace levattn::cuda::hopper::split
