// The backward pass for one tile of queries on many keys. Its time goes on reading k and v and
// writing their gradients. The split form would read them twice, and the fused one would start and
// end an item for every step or two.
//
// A block holds a head's queries, and streams a part of the keys. Each warpgroup has half of dq,
// and half the columns of dk and dv. Those overwrite k and v in shared memory, and leave from
// there.
#include "cuda/attention/gradient_parts.cuh"
#include "cuda/attention/key_parts.h"
#include "cuda/attention/own_stats.cuh"
#include "cuda/hopper/backward/input_maps.cuh"
#include "cuda/hopper/backward/launch.h"
#include "cuda/hopper/clear_rows.cuh"
#include "cuda/hopper/persistent.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/ptx/stmatrix.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"
#include "cuda/hopper/ptx/tma.cuh"

namespace levattn::cuda::hopper::one_tile {
namespace {

constexpr int kKeys = kWarpgroupRows, kWarpgroups = 2, kDqColumns = 128;

template <int kSize>
struct Tiling {
  static constexpr int kHeadSize = kSize, kValueSize = kSize;
  // The warpgroups divide either the queries, or dq's columns. Then both compute the same scores.
  static constexpr bool kDividesQueries = kSize == kDqColumns;
  static constexpr int kQueries = kWarpgroupRows << kDividesQueries;
  static constexpr int kSlots = kDividesQueries ? 3 : 2;
};
using Size128 = Tiling<128>;
using Size256 = Tiling<256>;

struct Params {
  InputMaps inputs;
  CUtensorMap dk, dv;
  Call call;
  BackwardArrays arrays;
  LogitScale scale;
  Array dq;
  GradientParts parts;
};

template <class Tiles>
struct Shared {
  using Queries = Tile<Tiles::kQueries, Tiles::kHeadSize>;
  using Keys = Tile<kKeys, Tiles::kHeadSize>;
  using Scores = Tile<Tiles::kQueries, kKeys>;
  struct Slot {
    Keys k, v;
  };

  Queries q, d_out;
  Slot slots[Tiles::kSlots];
  Scores weights[2], ds[2];  // one warpgroup may be a tile ahead
  Barrier queries_loaded;
  Ring<Tiles::kSlots> ring;

  LEVATTN_INLINE void init() { queries_loaded.init(1), ring.init(4 * kWarpgroups); }
};

// Neighbouring blocks read neighbouring heads, which lie side by side.
struct Item {
  int head, part, batch, first_key, tiles;

  LEVATTN_INLINE explicit Item(const Params& p)
      : head(blockIdx.x % p.dq.heads),
        part(blockIdx.x / p.dq.heads % p.parts.count),
        batch(blockIdx.x / p.dq.heads / p.parts.count) {
    const int64_t all = ceil_div(p.call.shape.kv_len, kKeys);
    const int first = all * part / p.parts.count;
    first_key = first * kKeys, tiles = all * (part + 1) / p.parts.count - first;
  }
  LEVATTN_INLINE Origin queries() const { return {batch, 0, head}; }
  LEVATTN_INLINE Origin keys(int tile) const { return {batch, first_key + tile * kKeys, head}; }
};

// One thread runs this. A slot's gradients leave before its next keys load.
template <class Tiles>
LEVATTN_INLINE void move_tiles(const Params& p, Shared<Tiles>& shared, const Item& item) {
  constexpr int kSlots = Tiles::kSlots;
  load_tile(shared.q, p.inputs.q, item.queries(), shared.queries_loaded, sizeof(shared.d_out));
  load_expected_tile(shared.d_out, p.inputs.d_out, item.queries(), shared.queries_loaded);
#pragma unroll 1
  for (int tile = 0; tile < item.tiles + kSlots; ++tile) {
    const Cursor<kSlots> at(tile);
    auto& slot = shared.slots[at.slot()];
    Barrier& loaded = shared.ring.claim(at);
    if (tile >= kSlots) {
      publish_shared_writes();
      LEVATTN_UNROLLED(panel, slot.k.kPanels) {
        store_panel(p.dk, item.keys(tile - kSlots), panel, slot.k.address(panel));
        store_panel(p.dv, item.keys(tile - kSlots), panel, slot.v.address(panel));
      }
      commit_stores();
      wait_stores_read();
    }
    if (tile >= item.tiles) continue;
    load_tile(slot.k, p.inputs.k, item.keys(tile), loaded, sizeof(slot.v));
    load_expected_tile(slot.v, p.inputs.v, item.keys(tile), loaded);
  }
}

template <class Tiles, class Variant>
class Compute {
  using T = typename Variant::T;
  using Memory = Shared<Tiles>;
  using Packed = PackedFragment<T, kKeys>;

 public:
  LEVATTN_INLINE Compute(const Params& params, Memory& shared, int warp)
      : p_(params), shared_(shared), item_(params), half_(warp / 4), warp_(warp % 4) {}

  LEVATTN_INLINE void run() {
    const Call& call = p_.call;
    const Origin rows{item_.batch, first_row() + warp_ * kWarpRows, item_.head};
    const int key_end = call.plan.rows[item_.batch].key_end;
    const int dq_slice = Tiles::kDividesQueries ? 0 : half_;
    mask_ = RowMask::read<true>(call, item_.batch, rows.own_row(0).position);
    stats_ = compute_stats<T, Tiles::kValueSize>(call.shape, p_.arrays, rows);
    if (item_.part == 0 && dq_slice == 0) {
      store_stats(stats_, call.shape, p_.arrays.stats, rows, Tiles::kQueries);
    }
    shared_.queries_loaded.wait(0);

    Fragment<kDqColumns> dq{};
#pragma unroll 1
    for (int tile = 0; tile < item_.tiles; ++tile) {
      const Cursor<Tiles::kSlots> at(tile);
      auto& slot = shared_.slots[at.slot()];
      shared_.ring.wait(at);
      if (const int seen = uniform(key_end - item_.keys(tile).position); seen < kKeys) {
        clear_unseen_keys(warp_, seen, half_ ? slot.k : slot.v);
        meet();
      }
      Packed ds = differentiate(slot, tile);
      issue_weighted_sum(dq, ds, slot.k.template columns<kDqColumns>(dq_slice));
      await_products<0>(dq, ds);
      meet();
      overwrite(slot.v, shared_.weights[tile % 2], shared_.d_out, 1.f);
      overwrite(slot.k, shared_.ds[tile % 2], shared_.q, call.scale);
      shared_.ring.release(at);
    }
    store_gradient<T>(p_.parts.written(p_.dq, item_.part), rows, dq, call.scale,
                      dq_slice * kDqColumns);
  }

 private:
  // It leaves the weights and their gradient in shared memory too.
  LEVATTN_INLINE Packed differentiate(const typename Memory::Slot& slot, int tile) {
    const int row = first_row() + warp_ * kWarpRows;
    Fragment<kKeys> s, dp;
    issue_dots<T>(s, shared_.q, first_row(), slot.k);
    issue_dots<T>(dp, shared_.d_out, first_row(), slot.v);
    const auto locate = [&] {
      return QueryPlace::of(item_.batch, item_.head, row + fragment_row(0));
    };
    const Stop keys{item_.keys(tile).position};
    const auto gradient = score_gradient<kKeys>(
        logits<Variant>(p_.call, p_.scale, mask_, keys, locate), stats_, nullptr);
    await_products<1>(s);
    gradient.compute(s, dp, [&] { await_products<0>(dp); });
    Packed ds;
    ds.pack(dp.x);
    if (Tiles::kDividesQueries || half_ == 0) {
      store_panel_rows<T>(shared_.weights[tile % 2].address(0, row), s.x);
    }
    if (Tiles::kDividesQueries || half_ == 1) {
      store_panel_rows(shared_.ds[tile % 2].address(0, row), ds.x);
    }
    publish_shared_writes();
    return ds;
  }

  // The warpgroup's columns of factor * scores^T . queries.
  LEVATTN_INLINE void overwrite(typename Memory::Keys& target,
                                const typename Memory::Scores& scores,
                                const typename Memory::Queries& queries, float factor) const {
    constexpr int kPanels = Memory::Keys::kPanels / kWarpgroups;
    Fragment<kPanelColumns> sums[kPanels];
    LEVATTN_UNROLLED(i, kPanels) {
      issue_transposed<T>(sums[i], scores, 0, queries, half_ * kPanels + i);
    }
    LEVATTN_UNROLLED(i, kPanels) {
      await_products<0>(sums[i]);
      sums[i].scale_rows({factor, factor});
      store_panel_rows<T>(target.address(half_ * kPanels + i, warp_ * kWarpRows), sums[i].x);
    }
  }

  LEVATTN_INLINE int first_row() const {
    return Tiles::kDividesQueries ? half_ * kWarpgroupRows : 0;
  }

  // Of the warpgroups that compute.
  static LEVATTN_INLINE void meet() {
    asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroups * kWarpgroupThreads) : "memory");
  }

  const Params& p_;
  Memory& shared_;
  const Item item_;
  const int half_, warp_;
  RowMask mask_;
  RowStats stats_;
};

template <class Tiles, class Variant>
__global__ void __launch_bounds__(block_threads(kWarpgroups), 1)
    kernel(const __grid_constant__ Params p) {
  auto& shared = initialised_shared_memory<Shared<Tiles>>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<kWarpgroups>();
    if (warp == 0 && elect_one()) move_tiles(p, shared, Item(p));
  } else {
    become_computer<kWarpgroups>();
    Compute<Tiles, Variant>(p, shared, warp - kMoverWarps).run();
  }
}

// Heads that share their keys would have to add up dk and dv. Up to size 128, few keys are left to
// the fused kernel, which loads one item while it computes another. That limit is an estimate.
bool suits(const Demand& demand) {
  constexpr int kLeastKeys = 512;
  const Shape& s = demand.shape;
  if (s.heads != s.kv_heads || demand.float_keys || !fits<Size256>(s)) return false;
  if (!fits<Size128>(s)) return s.q_len <= Size256::kQueries;
  return s.head_size > 64 && s.q_len <= Size128::kQueries && s.kv_len >= kLeastKeys;
}

GradientParts carve_parts(Carver& carver, const Shape& s) {
  const int bits = KeyParts::bits_for(s, int64_t{s.batch} * s.heads, kLargeGpu);
  return {carver, like_q(s, nullptr), 1 << bits};
}

template <class Tiles>
void launch(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream) {
  static_assert(sizeof(Shared<Tiles>) <= kMaxSharedBytes);
  const Shape& s = call.shape;
  const GradientArrays gradients(call, arrays);
  Carver carver(workspace);
  const Params params{.inputs = InputMaps::of(call, arrays, Tiles::kQueries, kKeys),
                      .dk = tensor_map(gradients.dk, kKeys),
                      .dv = tensor_map(gradients.dv, kKeys),
                      .call = call,
                      .arrays = arrays,
                      .scale = LogitScale::of(call),
                      .dq = gradients.dq,
                      .parts = carve_parts(carver, s)};
  const int blocks = checked_count(int64_t{s.batch} * s.heads * params.parts.count);
  with_element<Level::kPlain>(call, [&]<class Variant>(Variant) {
    stream.launch(kernel<Tiles, WithShifts<Variant>>,
                  {blocks, block_threads(kWarpgroups), sizeof(Shared<Tiles>)}, params);
  });
  params.parts.add_up(params.dq, call.dtype, stream);
}

}  // namespace

bool takes(const Call& call, const Demand& demand) {
  return level_of(call) == Level::kPlain && suits(demand);
}

size_t workspace_bytes(const Demand& demand) {
  Carver carver(nullptr);
  if (suits(demand)) carve_parts(carver, demand.shape);
  return carver.bytes();
}

void backward(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream) {
  with_first_fit<Size128, Size256>(
      call.shape, [&](auto tiles) { launch<decltype(tiles)>(call, arrays, workspace, stream); });
}

}  // namespace levattn::cuda::hopper::one_tile
