// Brings a query tile's log-sum-exp and delta into shared memory.
#pragma once

#include "cuda/attention/score_gradient.cuh"
#include "cuda/hopper/ptx/tma.cuh"

namespace levattn::cuda::hopper {

// The position is a multiple of 16, and the caller has told `done` to expect `sizeof(stats)`.
template <int kQueries>
LEVATTN_INLINE void load_stats(ColumnStats<kQueries>& stats, const float* all, const Shape& shape,
                               Origin at, Barrier& done) {
  const float* lse = all + stats_offset(shape, at.batch, at.head) + at.position;
  load_bytes(stats.lse_of, lse, sizeof(stats.lse_of), done);
  load_bytes(stats.delta_of, lse + padded_length(shape.q_len), sizeof(stats.delta_of), done);
}

}  // namespace levattn::cuda::hopper
