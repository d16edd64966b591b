#include "cuda/attention/query_stats.cuh"
#include "cuda/hopper/backward/fused/compute.cuh"
#include "cuda/hopper/backward/fused/load.cuh"
#include "cuda/hopper/backward/fused/visits.cuh"
#include "cuda/hopper/backward/fused/widen.cuh"
#include "cuda/hopper/backward/launch.h"
#include "cuda/hopper/backward/rare_rows.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"
#include "cuda/primitives/carver.h"

namespace levattn::cuda::hopper::fused {

// The few blocks that plan come first, so that their latency hides under the rest.
template <class T>
__global__ void __launch_bounds__(kStatsThreads)
    prepare(const __grid_constant__ Call call, const __grid_constant__ Workspace work,
            int tile_queries, int planners, const __grid_constant__ QueryStats stats) {
  let_next_kernel_start();
  if (blockIdx.x >= planners) {
    stats.fill<T>(blockIdx.x - planners);
  } else if (work.lists.dense || work.lists.cover(work.rows[blockIdx.x])) {
    rank_listed_visits(work, blockIdx.x);
  } else {
    plan_visits(call, work, tile_queries, blockIdx.x);
  }
}

template <class Tiles, class Variant>
LEVATTN_INLINE void run_block(const Params& params) {
  auto& shared = initialised_shared_memory<Shared<Tiles>>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<kWarpgroups>();
    if (warp == 0) {
      if (elect_one()) Loader<Tiles, Variant>(params, shared).run();
    } else if (warp <= Shared<Tiles>::kShareSlots) {
      if (elect_one()) Sender<Tiles, Variant>(params, shared, warp - 1).run();
    }
  } else {
    become_computer<kWarpgroups>();
    Compute<Tiles, Variant>(params, shared, warp - kMoverWarps).run();
  }
}

// The code for huge logits slows the loops by 3% even unused, and that for irregular rows by 4%.
// Only the device knows if a call has either, so the kernel holds copies without.
template <class Tiles, class Variant>
__global__ void __launch_bounds__(block_threads(kWarpgroups), 1)
    kernel(const __grid_constant__ Params p) {
  if (threadIdx.x == 32) prefetch_maps(p.q, p.k, p.v, p.d_out, p.dq, p.dk, p.dv);
  const Call& call = p.call;
  if constexpr (std::is_same_v<typename Variant::T, __nv_bfloat16> && !Variant::kExtras) {
    const auto is_unusual = [&](int b) {
      return call.plan.rows[b].scattered | call.plan.rows[b].loose | call.shifted_rows[b];
    };
    if (!any_row(call, is_unusual)) return run_block<Tiles, Regular<Variant>>(p);
  }
  if constexpr (!Variant::kShifts) {
    if (!has_shifts(call)) return run_block<Tiles, Variant>(p);
  }
  run_block<Tiles, WithShifts<Variant>>(p);
}

struct Carving {
  Workspace work;
  int sums;
  size_t cleared_bytes;  // from the queue on, and zero when the kernels begin
  size_t bytes;
};

template <class Tiles>
Carving carve(const Demand& demand, void* memory) {
  const Shape& s = demand.shape;
  Carving carving{};
  Workspace& work = carving.work;
  Carver carver(memory);
  const int64_t batch = s.batch;
  work.query_tiles = ceil_div(s.q_len, Tiles::kQueries);
  work.key_tiles = ceil_div(s.kv_len, kKeys);
  work.first_key_sum = checked_count(batch * s.heads * work.query_tiles);
  work.keeps_key_sums = demand.float_keys;
  const int64_t key_sums = s.heads > s.kv_heads || work.keeps_key_sums
                               ? batch * s.kv_heads * work.key_tiles * Tiles::kKeyShares
                               : 0;
  const int sums = carving.sums = checked_count(work.first_key_sum + key_sums);
  work.lists =
      TileLists::carve(carver, demand, false, kKeys, Tiles::kQueries, s.heads / s.kv_heads);
  work.lists.exhaustive =
      true;  // even a query tile that sees nothing needs a visitor, for its zeros
  const int64_t listed_runs = batch * work.lists.head_sets * work.lists.runs;
  work.ranks = carver.take<int>(listed_runs * work.key_tiles);
  work.visits = carver.take<Span>(batch * work.key_tiles);
  work.pivots = carver.take<int>(batch * work.key_tiles);
  // With one key tile and no groups, every tile has a single share.
  work.sums = carver.take<ShareBuffer>(work.key_tiles > 1 || key_sums > 0 ? sums : 0);
  const size_t uncleared = carver.bytes();
  work.queue = carver.take<int>(1);
  work.totals = carver.take<Totals>(1);
  work.counts = carver.take<int>(sums);
  work.visitors = carver.take<uint32_t>(listed_runs * work.visitor_words());
  carving.bytes = carver.bytes();
  carving.cleared_bytes = carving.bytes - uncleared;
  return carving;
}

template <class Tiles>
void launch(const Call& call, const BackwardArrays& arrays, const Demand& demand, void* workspace,
            Stream stream) {
  const Shape& s = call.shape;
  Carving carving = carve<Tiles>(demand, workspace);
  const GradientArrays gradients(call, arrays);
  carving.work.rows = call.plan.rows;
  carving.work.keeps_query_sums = gradients.dq.floats;
  const int most_items = checked_count(int64_t{s.batch} * s.heads * carving.work.key_tiles);
  const Params params{.q = tensor_map(like_q(s, call.q), Tiles::kQueries),
                      .k = tensor_map(like_k(s, call.k), kKeys),
                      .v = tensor_map(like_v(s, call.v), kKeys),
                      .d_out = tensor_map(like_out(s, arrays.d_out), Tiles::kQueries),
                      .dq = tensor_map(gradients.dq, kWarpgroupRows),
                      .dk = tensor_map(gradients.dk, kWarpgroupRows),
                      .dv = tensor_map(gradients.dv, kWarpgroupRows),
                      .call = call,
                      .stats = arrays.stats,
                      .query_factors = arrays.query_factors,
                      .bias_sums = arrays.bias_sums,
                      .d_bias = arrays.d_bias,
                      .scale = LogitScale::of(call),
                      .work = carving.work,
                      .queue = Queue::of(carving.work.queue, most_items, call),
                      .deterministic = demand.deterministic};
  const QueryStats stats(s, arrays);

  stream.clear(carving.work.queue, carving.cleared_bytes);
  fill_tile_lists(call, carving.work.lists, stream);
  const int planners = s.batch * (call.mask.data ? carving.work.lists.head_sets : 1);
  with_element<Level::kPlain>(call, [&]<class Variant>(Variant) {
    stream.launch(prepare<typename Variant::T>, {planners + stats.blocks(), kStatsThreads}, call,
                  carving.work, Tiles::kQueries, planners, stats);
  });
  with_variant(call, [&]<class Variant>(Variant) {
    launch_persistent<Shared<Tiles>>(kernel<Tiles, Variant>, kWarpgroups, params.queue, params,
                                     stream, true);
  });
  if (!carving.work.keeps_key_sums) return;
  const int first = carving.work.keeps_query_sums ? 0 : carving.work.first_key_sum;
  stream.launch(widen_sums<Tiles>, {carving.sums - first, 32 * kWarps}, call, carving.work,
                gradients, first);
}

bool holds(const Shape& shape) { return fits<Size128>(shape); }

size_t workspace_bytes(const Demand& demand) {
  return with_first_fit<Size64, Size128>(
      demand.shape, [&](auto tiles) { return carve<decltype(tiles)>(demand, nullptr).bytes; });
}

void backward(const Call& call, const BackwardArrays& arrays, const Demand& demand, void* workspace,
              Stream stream) {
  with_first_fit<Size64, Size128>(call.shape, [&](auto tiles) {
    launch<decltype(tiles)>(call, arrays, demand, workspace, stream);
  });
}

}  // namespace levattn::cuda::hopper::fused
