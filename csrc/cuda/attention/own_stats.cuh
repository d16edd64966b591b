// For backward kernels whose rows are queries: a warp works out its rows' stats as it starts.
// Memory is mostly idle then, so this costs less than query_stats.cuh's pass.
#pragma once

#include "cuda/attention/score_gradient.cuh"
#include "cuda/primitives/array.cuh"

namespace levattn::cuda {

// sum(out * d_out) over `kSize` columns of a quad's two rows. `d_out(r, column, element)` gives
// eight values.
template <class T, int kSize, class DOut>
LEVATTN_INLINE void sum_deltas(const Shape& shape, const BackwardArrays& arrays,
                               const Origin (&at)[2], int first_column, DOut d_out,
                               float (&sum)[2]) {
  const int size = shape.value_size;
  LEVATTN_UNROLLED(r, 2) {
    const int64_t query = int64_t{at[r].batch} * shape.q_len + min(at[r].position, shape.q_len - 1);
    const int64_t start = (query * shape.heads + at[r].head) * size;
    sum[r] = 0.f;
    LEVATTN_UNROLLED(i, kSize / 32) {
      // Past the last column, read it again: unconditional loads can all be in flight at once.
      const int column = 32 * i + lane_index() % 4 * 8;
      const int64_t element = start + min(first_column + column, size - 8);
      const float part = OutputPiece::load(arrays, element).dot_with<T>(d_out(r, column, element));
      sum[r] += first_column + column < size ? part : 0.f;
    }
  }
  LEVATTN_UNROLLED(r, 2) sum[r] = quad_sum(sum[r]);
}

// For a thread's two rows. `sum_up(deltas)` leaves their sum(out * d_out).
template <class SumUp>
LEVATTN_INLINE RowStats stats_from(const Shape& shape, const BackwardArrays& arrays,
                                   const Origin (&at)[2], SumUp sum_up) {
  RowStats stats;
  float d_lse[2];
  LEVATTN_UNROLLED(r, 2) {
    const int64_t head = int64_t{at[r].batch} * shape.heads + at[r].head;
    const int64_t index = head * shape.q_len + min(at[r].position, shape.q_len - 1);
    stats.lse_of[r] = __ldg(arrays.log_sums + index);
    d_lse[r] = arrays.d_lse ? __ldg(arrays.d_lse + index) : 0.f;
  }
  sum_up(stats.delta_of);
  LEVATTN_UNROLLED(r, 2) {
    stats.delta_of[r] -= d_lse[r];
    if (at[r].position >= shape.q_len) stats.lse_of[r] = INFINITY, stats.delta_of[r] = 0.f;
  }
  return stats;
}

template <class T, int kSize>
LEVATTN_INLINE RowStats compute_stats(const Shape& shape, const BackwardArrays& arrays,
                                      const Origin (&at)[2]) {
  const auto d_out = [&](int, int, int64_t element) {
    return __ldg(piece_at(arrays.d_out, element));
  };
  return stats_from(shape, arrays, at, [&](float (&deltas)[2]) {
    sum_deltas<T, kSize>(shape, arrays, at, 0, d_out, deltas);
  });
}

// For the warp's 16 queries from `at` on.
template <class T, int kSize>
LEVATTN_INLINE RowStats compute_stats(const Shape& shape, const BackwardArrays& arrays, Origin at) {
  return compute_stats<T, kSize>(shape, arrays, {at.own_row(0), at.own_row(1)});
}

LEVATTN_INLINE void store_stats(const Shape& shape, float* all, Origin at, float lse, float delta) {
  float* place = all + stats_offset(shape, at.batch, at.head) + stats_place(at.position);
  place[0] = lse;
  place[padded_length(shape.q_len)] = delta;
}

// For the warp's 16 queries. The head's next item starts `stride` further. No item owns the
// padding, so the last fills it.
LEVATTN_INLINE void store_stats(const RowStats& stats, const Shape& shape, float* all, Origin at,
                                int stride) {
  const int r = lane_index() % 4, padded = padded_length(shape.q_len);
  if (r >= 2) return;
  const auto store = [&](int query, float lse, float delta) {
    store_stats(shape, all, {at.batch, query, at.head}, lse, delta);
  };
  int query = at.position + fragment_row(r);
  store(query, r ? stats.lse_of[1] : stats.lse_of[0], r ? stats.delta_of[1] : stats.delta_of[0]);
  for (query += stride; shape.q_len <= query && query < padded; query += stride) {
    store(query, INFINITY, 0.f);
  }
}

}  // namespace levattn::cuda
