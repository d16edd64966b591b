// The kernel before the fused one: it clears the counters, plans the visits and computes the stats.
#pragma once

#include "cuda/attention/query_stats.cuh"
#include "cuda/hopper/backward/fused/visits.cuh"

namespace levattn::cuda::hopper::fused {

struct Preparation {
  Call call;
  Workspace work;
  QueryStats stats;
  int tile_queries;
  int planners;      // blocks
  int early_chunks;  // of the stats. The others are left to late_stats.cuh.
  int counters;      // from the queue on
};

// The few blocks that plan come first, so that their latency hides under the rest.
template <class T>
__global__ void __launch_bounds__(kStatsThreads, kStatsBlocks)
    prepare(const __grid_constant__ Preparation p) {
  let_next_kernel_start();
  const Workspace& work = p.work;
  for (int64_t i = int64_t{blockIdx.x} * kStatsThreads + threadIdx.x; i < p.counters;
       i += int64_t{gridDim.x} * kStatsThreads) {
    work.queue[i] = 0;
  }
  if (blockIdx.x >= p.planners) {
    p.stats.fill_backwards<T>(blockIdx.x - p.planners, p.early_chunks);
  } else if (work.lists.dense || work.lists.cover(work.rows[blockIdx.x])) {
    rank_listed_visits(work, blockIdx.x);
  } else {
    plan_visits(p.call, work, p.tile_queries, blockIdx.x);
  }
}

}  // namespace levattn::cuda::hopper::fused
