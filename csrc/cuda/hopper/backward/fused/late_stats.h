// How the stats of a large call are computed beside the fused kernel. Plain C++, like schedule.h.
//
// Memory limits a pass over all SMs, each of which then gets half of what it could read. So all SMs
// compute only the opening: the stats that the first items need. A few stay on for the rest, in the
// order of `QueryStats`, and then join the fused kernel. That rest is cut into rounds, and an item
// waits for the round that holds its last query.
#pragma once

#include "cuda/primitives/portable.h"

namespace levattn::cuda::hopper::fused {

struct LateStats {
  static constexpr int kThreads = 768;
  // Counting waits for memory, so a round has several chunks for each warp that stays.
  static constexpr int kChunksInRound = 256;
  static constexpr int kWarpsInChunk = 8, kRoundComplete = kChunksInRound * kWarpsInChunk;

  struct Opening {
    int warps;   // that have done their part of it
    int rounds;  // that it covers
  };

  int blocks;                         // that open. 0 if `prepare` computes all the stats.
  int chunks_in_row, chunks_in_tile;  // of the batch, and of queries
  Opening* opening;
  int* rounds;  // for each after the opening, the chunks that are done, counted by each warp

  LEVATTN_PORTABLE int opening_warps() const { return blocks * kThreads / 32; }

  // The one after which a row's query tiles before `end` have their stats.
  LEVATTN_PORTABLE int round_of(int batch, int end) const {
    return (batch * chunks_in_row + end * chunks_in_tile - 1) / kChunksInRound;
  }
};

}  // namespace levattn::cuda::hopper::fused
