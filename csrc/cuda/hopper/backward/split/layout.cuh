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
// In each product the left operand is the item's own. The operands of the scores are called heads,
// and those of the cotangent values.
#pragma once

#include "cuda/hopper/backward/load_stats.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"

namespace levattn::cuda::hopper::split {

inline constexpr int kWarpgroups = 2, kWarps = 4 * kWarpgroups;
inline constexpr int kRows = kWarpgroups * kWarpgroupRows;

enum class Gradient { kDq, kDk, kDv };

// The streamed tiles are as wide as shared memory allows. dv keeps no values of its own.
template <int kHead, int kValue, int kWidth, int kDvWidth>
struct Tiling {
  static constexpr int kHeadSize = kHead, kValueSize = kValue;

  template <Gradient kGradient>
  struct Pass {
    static constexpr bool kOwnsQueries = kGradient == Gradient::kDq;
    static constexpr bool kSumsValues = kGradient == Gradient::kDv;
    static constexpr int kHeadSize = kHead, kValueSize = kValue;
    static constexpr int kStreamed = kSumsValues ? kDvWidth : kWidth;
    static constexpr int kResultSize = kSumsValues ? kValue : kHead;
  };
};

using Size192 = Tiling<192, 128, 64, 128>;
using Size256 = Tiling<256, 256, 48, 80>;

struct Params {
  CUtensorMap own_heads, own_values, streamed_heads, streamed_values;
  Call call;
  const float* stats;
  LogitScale scale;
  Array result;
  float factor;  // of the result
  SectionOrder order;
  int* queue;
};

struct Item {
  Origin own;
  Origin streamed;  // the first tile of the first head
  int tiles;
  int heads;  // 0 ends the block's work

  // Keys take their query tiles last to first. Under a causal mask they then all start at the same
  // place, and share their reads in L2.
  template <class Pass>
  LEVATTN_INLINE Origin at(int tile, int head) const {
    const int index = Pass::kOwnsQueries ? tile : tiles - 1 - tile;
    return {streamed.batch, streamed.position + index * Pass::kStreamed, streamed.head + head};
  }
};

template <class Pass>
struct Shared {
  using OwnHeads = Tile<kRows, Pass::kHeadSize>;
  using OwnValues = Tile<Pass::kSumsValues ? 8 : kRows, Pass::kSumsValues ? 64 : Pass::kValueSize>;
  static constexpr int kItemSlots = 1, kSlots = 2;

  OwnHeads own_heads;
  OwnValues own_values;  // a stand-in for dv
  Tile<Pass::kStreamed, Pass::kHeadSize> heads[kSlots];
  Tile<Pass::kStreamed, Pass::kValueSize> values[kSlots];
  // They travel with the operand of the sum, which is the last to be given back.
  ColumnStats<Pass::kStreamed> stats[kSlots];
  Item items[kItemSlots];

  Ring<kItemSlots> item_ring;
  Ring<1> own_ring;
  Ring<kSlots> head_ring, value_ring;

  LEVATTN_INLINE void init() {
    item_ring.init(kWarps + 2);  // and the two threads that stream
    own_ring.init(kWarps);
    head_ring.init(kWarps);
    value_ring.init(kWarps);
  }
};

}  // namespace levattn::cuda::hopper::split
