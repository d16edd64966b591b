// For backward kernels whose rows are queries: a warp works out its rows' stats as it starts.
// Memory is mostly idle then, so this costs less than query_stats.cuh's pass.
#pragma once

#include "cuda/attention/score_gradient.cuh"
#include "cuda/primitives/array.cuh"

namespace levattn::cuda {

// sum(out * d_out) for a quad's two rows, which start at these elements.
template <class T, int kSize>
LEVATTN_INLINE void sum_deltas(const BackwardArrays& arrays, const int64_t (&start)[2], int size,
                               float (&sum)[2]) {
  const auto add_products = [&]<class Element>(const Element* outputs) {
    LEVATTN_UNROLLED(i, kSize / 32) LEVATTN_UNROLLED(r, 2) {
      // Past the last column, read it again: unconditional loads can all be in flight at once.
      const int column = 32 * i + lane_index() % 4 * 8;
      const int64_t at = start[r] + min(column, size - 8);
      const float part = dot<Element, T>(
          __ldcs(reinterpret_cast<const uint4*>(outputs + at)),
          __ldg(reinterpret_cast<const uint4*>(static_cast<const T*>(arrays.d_out) + at)));
      sum[r] += column < size ? part : 0.f;
    }
  };
  sum[0] = sum[1] = 0.f;
  if (arrays.out_rest) add_products(static_cast<const __nv_bfloat16*>(arrays.out_rest));
  add_products(static_cast<const T*>(arrays.out));
  LEVATTN_UNROLLED(r, 2) sum[r] = quad_sum(sum[r]);
}

// For a thread's two rows.
template <class T, int kSize>
LEVATTN_INLINE RowStats compute_stats(const Shape& shape, const BackwardArrays& arrays,
                                      const Origin (&at)[2]) {
  RowStats stats;
  int64_t start[2];
  float d_lse[2];
  LEVATTN_UNROLLED(r, 2) {
    const int64_t batch = at[r].batch;
    const int query = min(at[r].position, shape.q_len - 1);
    const int64_t index = (batch * shape.heads + at[r].head) * shape.q_len + query;
    start[r] = ((batch * shape.q_len + query) * shape.heads + at[r].head) * shape.value_size;
    stats.lse_of[r] = __ldg(arrays.log_sums + index);
    d_lse[r] = arrays.d_lse ? __ldg(arrays.d_lse + index) : 0.f;
  }
  sum_deltas<T, kSize>(arrays, start, shape.value_size, stats.delta_of);
  LEVATTN_UNROLLED(r, 2) {
    stats.delta_of[r] -= d_lse[r];
    if (at[r].position >= shape.q_len) stats.lse_of[r] = INFINITY, stats.delta_of[r] = 0.f;
  }
  return stats;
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
