// The forward kernel's tile sizes, parameters and shared memory.
//
// A work item is one tile of query rows against all the keys that they see. The rows run over a few
// heads of one group first, then over positions. Such a tile covers fewer positions than one head's
// would, so it wastes less at the diagonal and at the edges of documents.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/ptx/tma.cuh"

namespace levattn::cuda::hopper::forward_pass {

template <int kHead, int kValue, int kWarpgroupCount, int kKeyCount, int kQ, int kKv>
struct Tiling {
  static constexpr int kHeadSize = kHead, kValueSize = kValue;
  static constexpr int kWarpgroups = kWarpgroupCount, kWarps = 4 * kWarpgroups;
  static constexpr int kRows = kWarpgroups * kWarpgroupRows, kKeys = kKeyCount;
  static constexpr int kQSlots = kQ, kKvSlots = kKv;
  static constexpr int kStagedPanels = std::min(2, kValueSize / kPanelColumns);
};

// At size 64 the softmax takes as long as the products, so a third warpgroup has time to fill. Its
// 192 rows waste too much at the diagonal, though, if they all belong to one head.
using Size64 = Tiling<64, 64, 2, 128, 2, 4>;
using Size64Grouped = Tiling<64, 64, 3, 80, 2, 4>;
// From here on, shared memory is the limit.
using Size128 = Tiling<128, 128, 2, 128, 2, 2>;
using Size192 = Tiling<192, 128, 2, 96, 1, 2>;
using Size256 = Tiling<256, 256, 2, 64, 1, 2>;

struct Params {
  CUtensorMap q, k, v, out;
  Call call;
  ForwardArrays arrays;
  LogitScale scale;
  int head_bits;  // a tile holds 1 << head_bits heads
  SectionOrder order;
  int* queue;
};

struct Item {
  Origin queries;
  int first_key;
  int key_tiles;  // 0 ends the block's work
  int scattered;
};

template <class Tiles>
struct Shared {
  using Q = Tile<Tiles::kRows, Tiles::kHeadSize>;
  using K = Tile<Tiles::kKeys, Tiles::kHeadSize>;
  using V = Tile<Tiles::kKeys, Tiles::kValueSize>;
  static constexpr int kItemSlots = 2;

  Q q[Tiles::kQSlots];
  K k[Tiles::kKvSlots];
  V v[Tiles::kKvSlots];
  Tile<kWarpRows, Tiles::kStagedPanels * kPanelColumns> out[Tiles::kWarps];
  Span spans[kItemSlots][Tiles::kRows];  // by position
  Item items[kItemSlots];

  Ring<kItemSlots> item_ring;
  Ring<Tiles::kQSlots> q_ring;
  Ring<Tiles::kKvSlots> k_ring, v_ring;

  LEVATTN_INLINE void init() {
    item_ring.init(Tiles::kWarps + 1);  // the warp that loads keys reads items too
    q_ring.init(Tiles::kWarps);
    k_ring.init(Tiles::kWarps);
    v_ring.init(Tiles::kWarps);
  }
};

}  // namespace levattn::cuda::hopper::forward_pass
