// The backward pass for calls of a few dozen microseconds, whose time goes on latency and on idle
// SMs. So it has small tiles and no queue, and no block waits for another.
//
// A block is one warpgroup. It owns 64 keys and gives dk and dv, or 64 queries and gives dq, while
// tiles of the other axis stream through. As in the split form, the operands of the scores are
// called qk, and those of their cotangent are called values.
#include "cuda/attention/gradient_parts.cuh"
#include "cuda/attention/variants.cuh"
#include "cuda/hopper/backward/input_maps.cuh"
#include "cuda/hopper/backward/launch.h"
#include "cuda/hopper/backward/load_stats.cuh"
#include "cuda/hopper/clear_rows.cuh"
#include "cuda/hopper/product.cuh"

namespace levattn::cuda::hopper::tiny {
namespace {

constexpr int kSide = kWarpgroupRows;

// dk and dv of a larger head do not fit in registers, so a block has a slice of their columns.
constexpr int kMostColumns = 128;

struct Params {
  InputMaps inputs;
  Call call;
  GradientArrays gradients;
  KeyGradientParts parts;
  const float* stats;
  LogitScale scale;
  int key_blocks;  // they come first, as they take longer
};

template <int kSize>
struct Shared {
  static constexpr int kSlots = kSize == 64 ? 3 : 2;
  struct Tiles {
    Tile<kSide, kSize> qk, values;
  };

  Tiles own, streamed[kSlots];
  ColumnStats<kSide> stats[kSlots];  // they travel with q
  Barrier own_loaded, loaded[kSlots];
};

template <int kSize, class Variant, bool kOwnsQueries>
class Block {
  using T = typename Variant::T;
  using Memory = Shared<kSize>;
  using Tiles = typename Memory::Tiles;
  using Packed = PackedFragment<T, kSide>;
  static constexpr int kColumns = kOwnsQueries ? kSize : std::min(kSize, kMostColumns);

 public:
  // Under a causal mask the last queries and the first keys have the most work, so they go first.
  LEVATTN_INLINE Block(const Params& params, Memory& shared, int index)
      : p_(params), shared_(shared), warp_(warp_index()), slice_(index % (kSize / kColumns)) {
    const Array& own = kOwnsQueries ? p_.gradients.dq : p_.gradients.dk;
    index /= kSize / kColumns;
    if (!kOwnsQueries) part_ = index % p_.parts.dk.count, index /= p_.parts.dk.count;
    const int head = index % (own.batch * own.heads), rank = index / (own.batch * own.heads);
    const int tile = kOwnsQueries ? ceil_div(own.length, kSide) - 1 - rank : rank;
    own_ = {head / own.heads, tile * kSide, head % own.heads};
  }

  LEVATTN_INLINE void run() {
    start();
    Fragment<kColumns> d_qk{}, dv{};
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const Cursor<Memory::kSlots> at(step);
      const Tiles& streamed = shared_.streamed[at.slot()];
      Packed weights, ds;
      differentiate(at, weights, ds);
      issue_weighted_sum(d_qk, ds, streamed.qk.template columns<kColumns>(slice_));
      if constexpr (kOwnsQueries) {
        await_products<0>(d_qk, ds);
      } else {
        issue_weighted_sum(dv, weights, streamed.values.template columns<kColumns>(slice_));
        await_products<0>(d_qk, ds, dv, weights);
      }
      __syncthreads();
      if (warp_ == 0 && elect_one()) load_step(step + Memory::kSlots);
    }
    const auto& [dq_array, dk_array, dv_array] = p_.gradients;
    store_gradient<T>(kOwnsQueries ? dq_array : p_.parts.dk.written(dk_array, part_), own_rows(),
                      d_qk, p_.call.scale, slice_ * kColumns);
    if (!kOwnsQueries)
      store_gradient<T>(p_.parts.dv.written(dv_array, part_), own_rows(), dv, 1.f,
                        slice_ * kColumns);
  }

 private:
  // All but the stats is there before the previous kernel ends.
  LEVATTN_INLINE void start() {
    const Call& call = p_.call;
    const Shape& s = call.shape;
    if (warp_ == 0 && elect_one()) load(shared_.own, kOwnsQueries, own_, shared_.own_loaded, 0);
    const int length = kOwnsQueries ? s.q_len : s.kv_len,
              key_end = call.plan.rows[own_.batch].key_end;
    const Span* spans = kOwnsQueries ? call.plan.q_spans : call.plan.kv_spans;
    const Hull hull =
        gather_spans(spans + int64_t{own_.batch} * length, length, own_.position, kSide);
    mask_ = RowMask::read<kOwnsQueries>(call, own_.batch, own_rows().own_row(0).position);
    walk_ = Walk::over(hull, kSide, 16);  // the stats come in blocks of 16
    if (kOwnsQueries) walk_ = walk_.before(key_end, s.kv_len, kSide);
    steps_ = uniform(walk_.count * heads());
    if (!kOwnsQueries) await_previous_kernel();
    if (warp_ == 0 && elect_one()) LEVATTN_UNROLLED(step, Memory::kSlots) load_step(step);
    if (kOwnsQueries) {
      await_previous_kernel();
      row_stats_ =
          RowStats::read(p_.stats, s, own_.batch, own_.head, own_rows().own_row(0).position);
    }
    shared_.own_loaded.wait(0);
    if (kOwnsQueries) return;
    clear_unseen_keys(warp_, key_end - own_.position, shared_.own.qk, shared_.own.values);
    __syncthreads();
  }

  LEVATTN_INLINE void differentiate(Cursor<Memory::kSlots> at, Packed& weights, Packed& ds) {
    const Tiles& streamed = shared_.streamed[at.slot()];
    const Origin other = streamed_at(at.count());
    shared_.loaded[at.slot()].wait(at.lap());
    Fragment<kSide> s, dp;
    issue_dots<T>(s, shared_.own.qk, 0, streamed.qk);
    issue_dots<T>(dp, shared_.own.values, 0, streamed.values);
    const auto locate = [&] {
      return Place<kOwnsQueries>::of(own_.batch, kOwnsQueries ? own_.head : other.head,
                                     own_rows().own_row(0).position);
    };
    const auto gradient =
        score_gradient<kSide>(logits<Variant>(p_.call, p_.scale, mask_, {other.position}, locate),
                              stats(at.slot()), nullptr);
    await_products<1>(s);
    gradient.compute(s, dp, [&] { await_products<0>(dp); });
    weights.pack(s.x);
    ds.pack(dp.x);
  }

  LEVATTN_INLINE auto stats(int slot) const {
    if constexpr (kOwnsQueries) {
      return row_stats_;
    } else {
      return typename ColumnStats<kSide>::template View<kSize == 64 ? 4 : 0, 0>(shared_.stats[slot],
                                                                                mask_.column);
    }
  }

  // One thread runs these two.
  LEVATTN_INLINE void load_step(int step) {
    if (step >= steps_) return;
    const int slot = step % Memory::kSlots;
    const Origin at = streamed_at(step);
    Barrier& loaded = shared_.loaded[slot];
    load(shared_.streamed[slot], !kOwnsQueries, at, loaded,
         kOwnsQueries ? 0 : sizeof(shared_.stats[0]));
    if (!kOwnsQueries) load_stats(shared_.stats[slot], p_.stats, p_.call.shape, at, loaded);
  }
  LEVATTN_INLINE void load(Tiles& tiles, bool of_queries, Origin at, Barrier& loaded,
                           int other_bytes) {
    loaded.arrive_expecting(sizeof(Tiles) + other_bytes);
    load_expected_tile(tiles.qk, of_queries ? p_.inputs.q : p_.inputs.k, at, loaded);
    load_expected_tile(tiles.values, of_queries ? p_.inputs.d_out : p_.inputs.v, at, loaded);
  }

  LEVATTN_INLINE int group() const { return p_.call.shape.heads / p_.call.shape.kv_heads; }
  // Those that stream.
  LEVATTN_INLINE int heads() const { return kOwnsQueries ? 1 : group() / p_.parts.dk.count; }
  LEVATTN_INLINE Origin streamed_at(int step) const {
    return {own_.batch, walk_.first + step / heads() * kSide,
            kOwnsQueries ? own_.head / group()
                         : own_.head * group() + part_ * heads() + step % heads()};
  }
  // Where the warp's rows start.
  LEVATTN_INLINE Origin own_rows() const {
    return {own_.batch, own_.position + warp_ * kWarpRows, own_.head};
  }

  const Params& p_;
  Memory& shared_;
  const int warp_, slice_;
  int part_ = 0;  // of the group, if it owns keys
  Origin own_;
  Walk walk_;
  int steps_;
  RowMask mask_;
  RowStats row_stats_;
};

template <int kSize, class Variant>
__global__ void __launch_bounds__(kWarpgroupThreads, kSize == 64 ? 3 : 2)
    kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  if (threadIdx.x == 0) {
    prefetch_maps(p.inputs.q, p.inputs.k, p.inputs.v, p.inputs.d_out);
    shared.own_loaded.init(1);
    for (Barrier& loaded : shared.loaded) loaded.init(1);
    publish_shared_writes();
  }
  __syncthreads();
  if (blockIdx.x < p.key_blocks) {
    Block<kSize, Variant, false>(p, shared, blockIdx.x).run();
  } else {
    Block<kSize, Variant, true>(p, shared, blockIdx.x - p.key_blocks).run();
  }
}

template <class T>
__global__ void __launch_bounds__(kStatsThreads, kStatsBlocks)
    prepare(const __grid_constant__ QueryStats stats) {
  let_next_kernel_start();
  stats.fill_backwards<T>(blockIdx.x, gridDim.x);
}

// Blocks divide a group's heads if one alone would take many steps.
int parts_of_group(const Shape& s) {
  constexpr int kMostSteps = 8;
  const int group = s.heads / s.kv_heads, tiles = ceil_div(s.q_len, kSide);
  int parts = 1;
  while (parts < group && (group % parts || int64_t{group / parts} * tiles > kMostSteps)) ++parts;
  return parts;
}

int64_t key_blocks(const Shape& s) {
  const int slices = ceil_div(std::max(s.head_size, s.value_size), kMostColumns);
  return int64_t{s.batch} * s.kv_heads * ceil_div(s.kv_len, kSide) * slices * parts_of_group(s);
}

int64_t all_blocks(const Shape& s) {
  return key_blocks(s) + int64_t{s.batch} * s.heads * ceil_div(s.q_len, kSide);
}

// The limits are for heads of 64, and lie between shapes that it won and lost on an H200.
bool suits(const Shape& s) {
  constexpr int kMostPairs = 6500, kMostBlocks = 2500, kMostKeyTiles = 16;
  const int query_tiles = ceil_div(s.q_len, kSide), key_tiles = ceil_div(s.kv_len, kSide);
  const int size = std::max(s.head_size, s.value_size), cost = size <= 64 ? 1 : size <= 128 ? 2 : 4;
  if (size > kMaxHeadSize || key_tiles > std::max(query_tiles, kMostKeyTiles)) return false;
  const double pairs = double(s.batch) * s.heads * query_tiles * key_tiles;
  return pairs * cost <= kMostPairs && all_blocks(s) * cost <= kMostBlocks;
}

}  // namespace

bool takes(const Call& call) {
  return !call.as_large && level_of(call) == Level::kPlain && suits(call.shape);
}

size_t workspace_bytes(const Demand& demand) {
  Carver carver(nullptr);
  if (suits(demand.shape)) KeyGradientParts(carver, demand.shape, parts_of_group(demand.shape));
  return carver.bytes();
}

void backward(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream) {
  const Shape& s = call.shape;
  Carver carver(workspace);
  const Params params{.inputs = InputMaps::of(call, arrays, kSide, kSide),
                      .call = call,
                      .gradients = {call, arrays},
                      .parts = {carver, s, parts_of_group(s)},
                      .stats = arrays.stats,
                      .scale = LogitScale::of(call),
                      .key_blocks = int(key_blocks(s))};
  const int blocks = all_blocks(s);
  const QueryStats stats(s, arrays);
  with_element<Level::kPlain>(call, [&]<class Variant>(Variant) {
    stream.launch(prepare<typename Variant::T>, {QueryStats::count(s), kStatsThreads}, stats);
    with_size(s, [&](auto size) {
      const Grid grid{.blocks = blocks,
                      .threads = kWarpgroupThreads,
                      .shared_bytes = sizeof(Shared<size>),
                      .early = true};
      stream.launch(kernel<size, WithShifts<Variant>>, grid, params);
    });
  });
  params.parts.add_up(params.gradients, call.dtype, stream);
}

}  // namespace levattn::cuda::hopper::tiny
