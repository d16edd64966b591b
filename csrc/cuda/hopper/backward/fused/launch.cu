#include "cuda/attention/query_stats.cuh"
#include "cuda/hopper/backward/fused/compute.cuh"
#include "cuda/hopper/backward/fused/load.cuh"
#include "cuda/hopper/backward/fused/visits.cuh"
#include "cuda/hopper/backward/launch.h"
#include "cuda/hopper/ptx/tensor_map.cuh"
#include "cuda/primitives/carver.h"

namespace levattn::cuda::hopper::fused {

// The few blocks that plan come first, so that their latency hides under the rest.
template <class T>
__global__ void __launch_bounds__(kStatsThreads)
    prepare(const __grid_constant__ Call call, const __grid_constant__ Workspace work,
            int tile_queries, const __grid_constant__ QueryStats stats) {
  if (blockIdx.x < call.shape.batch) {
    plan_visits(call, work, tile_queries, blockIdx.x);
  } else {
    stats.fill<T>(blockIdx.x - call.shape.batch);
  }
}

template <class Tiles, class Variant>
__global__ void __launch_bounds__(block_threads(kWarpgroups), 1)
    kernel(const __grid_constant__ Params params) {
  auto& shared = initialised_shared_memory<Shared<Tiles>>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<kWarpgroups>();
    if (warp == 0) {
      if (elect_one()) Loader<Tiles>(params, shared).run();
    } else if (warp <= Shared<Tiles>::kShareSlots) {
      if (elect_one()) Sender<Tiles>(params, shared, warp - 1).run();
    }
  } else {
    become_computer<kWarpgroups>();
    Compute<Tiles, Variant>(params, shared, warp - kMoverWarps).run();
  }
}

struct Carving {
  Workspace work;
  size_t cleared_bytes;  // at the start, and zero when the kernels begin
  size_t bytes;
};

template <class Tiles>
Carving carve(const Shape& s, void* memory) {
  Carving carving{};
  Workspace& work = carving.work;
  Carver carver(memory);
  const int64_t batch = s.batch;
  work.query_tiles = ceil_div(s.q_len, Tiles::kQueries);
  work.key_tiles = ceil_div(s.kv_len, kKeys);
  work.first_key_sum = checked_count(batch * s.heads * work.query_tiles);
  const int64_t key_sums =
      s.heads > s.kv_heads ? batch * s.kv_heads * work.key_tiles * Tiles::kKeyShares : 0;
  const int sums = checked_count(work.first_key_sum + key_sums);

  work.queue = carver.take<int>(1);
  work.totals = carver.take<Totals>(1);
  work.counts = carver.take<int>(sums);
  carving.cleared_bytes = carver.bytes();
  work.visits = carver.take<Span>(batch * work.key_tiles);
  work.first_visitors = carver.take<int>(batch * work.query_tiles);
  // With one key tile and no groups, every tile has a single share.
  work.sums = carver.take<ShareBuffer>(work.key_tiles > 1 || key_sums > 0 ? sums : 0);
  carving.bytes = carver.bytes();
  return carving;
}

template <class Tiles>
void launch(const Call& call, const BackwardArrays& arrays, bool deterministic, void* workspace,
            cudaStream_t stream) {
  const Shape& s = call.shape;
  const Carving carving = carve<Tiles>(s, workspace);
  const Params params{.q = tensor_map(like_q(s, call.q), Tiles::kQueries),
                      .k = tensor_map(like_k(s, call.k), kKeys),
                      .v = tensor_map(like_v(s, call.v), kKeys),
                      .d_out = tensor_map(like_out(s, arrays.d_out), Tiles::kQueries),
                      .dq = tensor_map(like_q(s, arrays.dq), kWarpgroupRows),
                      .dk = tensor_map(like_k(s, arrays.dk), kWarpgroupRows),
                      .dv = tensor_map(like_v(s, arrays.dv), kWarpgroupRows),
                      .call = call,
                      .stats = arrays.stats,
                      .scale = LogitScale::of(call),
                      .work = carving.work,
                      .deterministic = deterministic};
  const QueryStats stats(s, arrays);
  const int most_items = checked_count(int64_t{s.batch} * s.heads * carving.work.key_tiles);

  check(cudaMemsetAsync(workspace, 0, carving.cleared_bytes, stream), "clearing the counters");
  with_variant(call, [&]<class Variant>(Variant) {
    prepare<typename Variant::T><<<s.batch + stats.blocks(), kStatsThreads, 0, stream>>>(
        call, carving.work, Tiles::kQueries, stats);
    launch_persistent<Shared<Tiles>>(kernel<Tiles, Variant>, kWarpgroups, most_items, params,
                                     stream);
  });
}

bool holds(const Shape& shape) { return fits<Size128>(shape); }

size_t workspace_bytes(const Shape& shape) {
  return with_first_fit<Size64, Size128>(
      shape, [&](auto tiles) { return carve<decltype(tiles)>(shape, nullptr).bytes; });
}

void backward(const Call& call, const BackwardArrays& arrays, bool deterministic, void* workspace,
              cudaStream_t stream) {
  with_first_fit<Size64, Size128>(call.shape, [&](auto tiles) {
    launch<decltype(tiles)>(call, arrays, deterministic, workspace, stream);
  });
}

}  // namespace levattn::cuda::hopper::fused
