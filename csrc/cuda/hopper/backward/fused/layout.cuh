// The fused backward kernel's tile sizes, parameters and shared memory.
//
// A work item is one tile of keys, for all of a group's query heads or for a part of them. Its dk
// and dv stay in registers while tiles of queries stream through, one a step. Scores are computed
// with the keys as rows, which leaves the weights and their gradient in registers in the form that
// the products for dk and dv take. Each step also yields a share of a dq tile: see share.cuh.
#pragma once

#include "cuda/hopper/backward/fused/schedule.h"
#include "cuda/hopper/backward/input_maps.cuh"
#include "cuda/hopper/backward/load_stats.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/ptx/counter.cuh"

namespace levattn::cuda::hopper::fused {

inline constexpr int kWarpgroups = 2, kWarps = 4 * kWarpgroups;
inline constexpr int kKeys = kWarpgroups * kWarpgroupRows;

struct Sizes {
  int size;      // of heads and values alike
  int q_slots;   // tiles of queries in shared memory
  int kv_slots;  // the same for keys, and for values
};

template <Sizes kSizes>
struct Tiling {
  static constexpr int kHeadSize = kSizes.size, kValueSize = kSizes.size;
  static constexpr int kPanels = kHeadSize / kPanelColumns;
  // Each warpgroup gets 64 x 64 of a dq tile.
  static constexpr int kQueries = kKeys / kPanels;
  static constexpr int kQSlots = kSizes.q_slots, kDOutSlots = 2, kKvSlots = kSizes.kv_slots;
  static constexpr int kKeyShares = 2 * kPanels;  // each panel of dv, then of dk
};

struct Size64 : Tiling<Sizes{.size = 64, .q_slots = 2, .kv_slots = 2}> {};
struct Size128 : Tiling<Sizes{.size = 128, .q_slots = 3, .kv_slots = 1}> {};

// 64 x 64 floats from each warpgroup, in the order of their registers.
struct alignas(1024) ShareBuffer {
  float4 x[2][kWarps][4][32];
};

struct Params {
  InputMaps inputs;
  CUtensorMap dq, dk, dv;
  Call call;
  const float* stats;
  const uint16_t* query_factors;
  Dense<float> bias_sums;
  Dense<uint16_t> d_bias;
  LogitScale scale;
  Workspace work;
  Queue queue;
  bool deterministic;
};

// What the loader tells the computing warps about a step.
struct alignas(16) StepNote {
  int first_query, head;
  Share share;
  bool partial;
  // Whether a query of this step, and of the item's next, sees any of that warpgroup's keys.
  uint8_t sight[kWarpgroups];
  static constexpr int kSees = 1, kSeesNext = 2;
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
  int known_rounds;               // of `LateStats`, which the loader has seen complete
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
