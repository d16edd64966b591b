#include "cuda/hopper/backward/fused/compute.cuh"
#include "cuda/hopper/backward/fused/late_stats.cuh"
#include "cuda/hopper/backward/fused/load.cuh"
#include "cuda/hopper/backward/fused/widen.cuh"
#include "cuda/hopper/backward/launch.h"
#include "cuda/hopper/backward/rare_rows.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"
#include "cuda/primitives/carver.h"

namespace levattn::cuda::hopper::fused {

template <class Tiles, class Variant>
LEVATTN_INLINE void run_block(const Params& params) {
  auto& shared = initialised_shared_memory<Shared<Tiles>>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<kWarpgroups>();
    if (warp == 0) {
      Loader<Tiles, Variant>(params, shared).run();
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
  if (threadIdx.x == 32)
    prefetch_maps(p.inputs.q, p.inputs.k, p.inputs.v, p.inputs.d_out, p.dq, p.dk, p.dv);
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
  int counters;  // from the queue on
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
  work.late.chunks_in_row = QueryStats::count(s, padded_length(s.q_len));
  work.late.chunks_in_tile = QueryStats::count(s, Tiles::kQueries);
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
  work.halves = carver.take<Halves>(batch * work.key_tiles);
  work.totals = carver.take<Totals>(batch);
  work.visitors = carver.take<uint32_t>(listed_runs * work.visitor_words());
  work.pivots = carver.take<int>(batch * work.key_tiles);
  // With one key tile and no groups, every tile has a single share.
  work.sums = carver.take<ShareBuffer>(work.key_tiles > 1 || key_sums > 0 ? sums : 0);
  const size_t uncleared = carver.bytes();
  work.queue = carver.take<int>(1);
  work.counts = carver.take<int>(sums);
  work.late.opening = carver.take<LateStats::Opening>(1);
  work.late.rounds = carver.take<int>(ceil_div(QueryStats::count(s), LateStats::kChunksInRound));
  carving.bytes = carver.bytes();
  carving.counters = (carving.bytes - uncleared) / sizeof(int);
  return carving;
}

// One more kernel pays if the stats take long, and if items are left for the SMs that come late.
int late_stats_blocks(const Shape& shape, int items) {
  constexpr int kLeastChunks = 2500, kLeastWaves = 4;
  const int blocks = multiprocessor_count();
  return QueryStats::count(shape) >= kLeastChunks && items >= kLeastWaves * blocks ? blocks : 0;
}

template <class Tiles>
void launch_preparation(const Call& call, const BackwardArrays& arrays, const Carving& carving,
                        const Queue& queue, Stream stream) {
  const Shape& s = call.shape;
  const int late_blocks = carving.work.late.blocks;
  const Preparation p{
      .call = call,
      .work = carving.work,
      .stats = {s, arrays},
      .tile_queries = Tiles::kQueries,
      .planners = s.batch * (call.mask.data ? carving.work.lists.head_sets : 1),
      .early_chunks = late_blocks ? LateStats::kChunksInRound : QueryStats::count(s),
      .counters = carving.counters};
  fill_tile_lists(call, carving.work.lists, stream);
  with_element<Level::kPlain>(call, [&]<class Variant>(Variant) {
    stream.launch(prepare<typename Variant::T>, {p.planners + p.early_chunks, kStatsThreads}, p);
    if (!late_blocks) return;
    const Grid grid{.blocks = late_blocks, .threads = LateStats::kThreads, .early = true};
    stream.launch(finish_stats<typename Variant::T>, grid, p, queue.blocks);
  });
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
  Queue queue = Queue::of(carving.work.queue, most_items, call);
  carving.work.is_one_wave = queue.blocks == most_items && !call.beside_traffic;
  if (carving.work.is_one_wave) queue.deal(1, most_items);
  carving.work.late.blocks = late_stats_blocks(s, most_items);
  const Params params{.inputs = InputMaps::of(call, arrays, Tiles::kQueries, kKeys),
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
                      .queue = queue,
                      .deterministic = demand.deterministic};
  launch_preparation<Tiles>(call, arrays, carving, queue, stream);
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
