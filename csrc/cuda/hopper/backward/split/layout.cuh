// The split backward kernels' tile sizes, parameters and shared memory.
//
// The three passes are one kernel. A work item is 128 rows of the gradient, which stay in registers
// while tiles of the other axis stream through:
//
//   gradient   scores   their cotangent   sum over tiles of
//   dq         q . k    d_out . v         ds . k
//   dk         k . q    v . d_out         ds . q
//   dv         k . q                      weights . d_out
//
// In each product the left operand is the item's own. The operands of the scores are called qk,
// and those of the cotangent (d_out and v) are called values.
#pragma once

#include "cuda/hopper/backward/load_stats.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"

namespace levattn::cuda::hopper::split {

inline constexpr int kWarpgroups = 2, kWarps = 4 * kWarpgroups;
inline constexpr int kRows = kWarpgroups * kWarpgroupRows;

enum class Gradient { kDq, kDk, kDv };

// The streamed tiles are as wide as shared memory allows.
struct Sizes {
  int head_size, value_size;
  int streamed;     // rows in a streamed tile
  int dv_streamed;  // the same for dv, which has more room: it keeps no values of its own
};

template <Sizes kSizes>
struct Tiling {
  static constexpr int kHeadSize = kSizes.head_size, kValueSize = kSizes.value_size;

  template <Gradient kGradient>
  struct Pass {
    static constexpr int kIndex = static_cast<int>(kGradient);
    static constexpr bool kOwnsQueries = kGradient == Gradient::kDq;
    static constexpr bool kSumsValues = kGradient == Gradient::kDv;
    static constexpr int kHeadSize = kSizes.head_size, kValueSize = kSizes.value_size;
    static constexpr int kStreamed = kSumsValues ? kSizes.dv_streamed : kSizes.streamed;
    static constexpr int kResultSize = kSumsValues ? kValueSize : kHeadSize;
  };

  template <class Use>
  static void for_each_pass(Use use) {
    use(Pass<Gradient::kDq>{});
    use(Pass<Gradient::kDk>{});
    use(Pass<Gradient::kDv>{});
  }
};

struct Size192
    : Tiling<Sizes{.head_size = 192, .value_size = 128, .streamed = 64, .dv_streamed = 128}> {};
struct Size256
    : Tiling<Sizes{.head_size = 256, .value_size = 256, .streamed = 48, .dv_streamed = 80}> {};

struct Params {
  CUtensorMap own_qk, own_values, streamed_qk, streamed_values;
  Call call;
  const float* stats;
  const uint16_t* query_factors;
  LogitScale scale;
  Array result;
  float factor;  // of the result
  SectionOrder order;
  int* queue;
  TileLists lists;
};

struct Item {
  Origin own;
  int first_head;  // of those that stream
  int heads;       // 0 ends the block's work
  int seen_keys;   // if it owns keys, those that lie before `RowPlan::key_end`
  Walk tiles;

  // Keys take their query tiles last to first. Under a causal mask they then all start at the same
  // place, and share their reads in L2.
  template <class Pass, class Variant>
  LEVATTN_INLINE Stop at(int tile) const {
    return tiles.at<Variant>(Pass::kOwnsQueries ? tile : tiles.count - 1 - tile, Pass::kStreamed);
  }
};

template <class Pass>
struct Shared {
  using OwnQk = Tile<kRows, Pass::kHeadSize>;
  using OwnValues = Tile<Pass::kSumsValues ? 8 : kRows, Pass::kSumsValues ? 64 : Pass::kValueSize>;
  static constexpr int kItemSlots = 1, kSlots = 2;

  OwnQk own_qk;
  OwnValues own_values;  // a stand-in for dv
  Tile<Pass::kStreamed, Pass::kHeadSize> qk[kSlots];
  Tile<Pass::kStreamed, Pass::kValueSize> values[kSlots];
  // They travel with the operand of the sum, which is the last to be given back.
  ColumnStats<Pass::kStreamed> stats[kSlots];
  Item items[kItemSlots];

  Ring<kItemSlots> item_ring;
  Ring<1> own_ring;
  Ring<kSlots> qk_ring, value_ring;

  LEVATTN_INLINE void init() {
    item_ring.init(kWarps + 2);  // and the two threads that stream
    own_ring.init(kWarps);
    qk_ring.init(kWarps);
    value_ring.init(kWarps);
  }
};

}  // namespace levattn::cuda::hopper::split
