// The kernel that late_stats.h describes. A block fills its SM, and one of the fused kernel's takes
// its place as it leaves. It waits for nothing but `prepare`, so the two cannot deadlock.
#pragma once

#include "cuda/hopper/backward/fused/prepare.cuh"

namespace levattn::cuda::hopper::fused {

inline constexpr int kChunksAtOnce = LateStats::kThreads / kStatsThreads;
static_assert(LateStats::kWarpsInChunk * 32 == kStatsThreads);

// The fewest blocks that keep ahead of the items. With more, each reads more slowly.
LEVATTN_INLINE int stayers_for(const Preparation& p, const Schedule& schedule, Totals row) {
  // Microseconds of one SM of an H100. At head size 64 a chunk has half the bytes.
  constexpr float kStep = 2.2f, kChunk = 2.2f;
  // A round is complete only after those before it, as each block has a part in each.
  constexpr int kFewest = 8, kMost = LateStats::kChunksInRound / kChunksAtOnce;
  const Shape& s = p.call.shape;
  const LateStats& late = p.work.late;
  const float stats = late.chunks_in_row * kChunk * kWarpgroupRows / p.tile_queries;
  const float share = stats / (stats + row.tiles * s.heads * kStep);
  // A row's first section of key heads already needs all of its stats.
  const float haste = fmaxf(1.f, float(s.kv_heads) / schedule.bulk.width);
  const int wanted = ceilf(late.blocks * share * haste);
  return min(max(wanted, kFewest), min(ceil_div(late.blocks, 3), kMost));
}

struct Division {
  int opening_rounds, stayers;
};

// A whole block runs this, and all get the same answer. The opening covers the items that start at
// once, and a few more.
LEVATTN_INLINE Division divide_stats(const Preparation& p, int fused_blocks, int least_chunks) {
  __shared__ Division division;
  if (threadIdx.x == 0) division.opening_rounds = ceil_div(least_chunks, LateStats::kChunksInRound);
  __syncthreads();
  if (warp_index() * 32 < fused_blocks) {
    const Shape& shape = p.call.shape;
    const Totals row = mean_totals(shape, p.work);
    const Schedule schedule = Schedule::of(shape, p.work, row, fused_blocks);
    const Item item = schedule.item<false>(shape, p.work, threadIdx.x);
    if (item.steps() > 0) atomicMax(&division.opening_rounds, item.stats_round(p.work) + 1);
    if (threadIdx.x == 0) division.stayers = stayers_for(p, schedule, row);
  }
  __syncthreads();
  return division;
}

LEVATTN_INLINE void count_warp_in(int* count, int amount) {
  __syncwarp();
  if (lane_index() == 0) count_in(count, amount);
}

template <class T>
__global__ void __launch_bounds__(LateStats::kThreads, 1)
    finish_stats(const __grid_constant__ Preparation p, int fused_blocks) {
  const LateStats& late = p.work.late;
  const int chunks = p.stats.chunks(), own = threadIdx.x / kStatsThreads;

  // The first chunk keeps memory busy while `prepare` ends.
  const int stride = late.blocks * kChunksAtOnce;
  int chunk = p.early_chunks + blockIdx.x * kChunksAtOnce + own;
  if (chunk < chunks) p.stats.fill<T>(chunk);
  await_previous_kernel();
  let_next_kernel_start();
  const auto [rounds, stayers] = divide_stats(p, fused_blocks, p.early_chunks + stride);
  const int opening = rounds * LateStats::kChunksInRound;
#pragma unroll 1
  for (chunk += stride; chunk < min(opening, chunks); chunk += stride) p.stats.fill<T>(chunk);
  if (threadIdx.x == 0) late.opening->rounds = rounds;
  count_warp_in(&late.opening->warps, 1);

  // Those that stay lie apart, in case neighbouring SMs share a path to memory.
  const int spacing = late.blocks / stayers;
  if (blockIdx.x % spacing || blockIdx.x / spacing >= stayers) return;
  chunk = opening + blockIdx.x / spacing * kChunksAtOnce + own;
#pragma unroll 1
  for (int round = rounds; round * LateStats::kChunksInRound < chunks; ++round) {
    int done = 0;
#pragma unroll 1
    for (; chunk < (round + 1) * LateStats::kChunksInRound; chunk += stayers * kChunksAtOnce) {
      if (chunk < chunks) p.stats.fill<T>(chunk);
      ++done;
    }
    count_warp_in(late.rounds + round, done);
  }
}

}  // namespace levattn::cuda::hopper::fused
