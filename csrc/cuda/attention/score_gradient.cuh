// From a tile's products q.k and d_out.v to the weights and the gradient of the scores.
#pragma once

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/query_stats.cuh"
#include "cuda/attention/softmax.cuh"

namespace levattn::cuda {

// The queries' log-sum-exp and delta, for a tile whose columns are queries. They are in the order
// of `stats_place`.
template <int kQueries>
struct alignas(16) ColumnStats {
  static_assert(kQueries % 16 == 0);
  float4 lse_of[kQueries / 16][4], delta_of[kQueries / 16][4];

  // One thread's part. A load can take a hundred cycles while the tensor cores use shared memory,
  // so as many are made ahead as there are registers for.
  template <int kLseAhead, int kDeltaAhead>
  class View {
   public:
    LEVATTN_INLINE View(const ColumnStats& all, int column) : all_(all), lane_(column / 2) {
      LEVATTN_UNROLLED(i, kLseAhead) lse_[i] = all.lse_of[i][lane_];
      LEVATTN_UNROLLED(i, kDeltaAhead) delta_[i] = all.delta_of[i][lane_];
    }
    LEVATTN_INLINE float lse(int, int c) const {
      return part(c / 4 < kLseAhead ? lse_[c / 4] : all_.lse_of[c / 4][lane_], c % 4);
    }
    LEVATTN_INLINE float delta(int, int c) const {
      return part(c / 4 < kDeltaAhead ? delta_[c / 4] : all_.delta_of[c / 4][lane_], c % 4);
    }

   private:
    static LEVATTN_INLINE float part(float4 v, int i) {
      return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
    }
    const ColumnStats& all_;
    const uint32_t lane_;
    float4 lse_[kQueries / 16], delta_[kQueries / 16];
  };
};

// The same for a tile whose rows are queries.
struct RowStats {
  float lse_of[2], delta_of[2];

  // For the queries `row` and `row + 8`.
  static LEVATTN_INLINE RowStats read(const float* stats, const Shape& shape, int batch, int head,
                                      int row) {
    const float* lse = stats + stats_offset(shape, batch, head);
    const float* delta = lse + padded_length(shape.q_len);
    const int first = stats_place(row), second = stats_place(row + 8);
    return {{lse[first], lse[second]}, {delta[first], delta[second]}};
  }

  LEVATTN_INLINE float lse(int r, int) const { return lse_of[r]; }
  LEVATTN_INLINE float delta(int r, int) const { return delta_of[r]; }
};

// Where a thread's part of a tile lies. Its second row is 8 after the first.
template <bool kRowsAreQueries>
struct TilePlace {
  int batch, head, row;

  LEVATTN_INLINE RowIds ids(const Call& call) const {
    return kRowsAreQueries ? RowIds::of_queries(call, batch, row, row + 8)
                           : RowIds::of_keys(call, batch, row, row + 8);
  }

  // A bit for each of row r's columns that dropout keeps. The loop stays rolled: it is long, and
  // unrolled it would spill the registers of kernels that only cap.
  LEVATTN_INLINE uint32_t kept(const Call& call, int r, int first_column, int columns) const {
    const Dropout dropout(call, batch, head);
    uint32_t bits = 0;
#pragma unroll 4
    for (int c = 0; c < columns; ++c) {
      const int own = row + 8 * r, other = first_column + fragment_column(c);
      bits |= uint32_t{kRowsAreQueries ? dropout.keeps(own, other) : dropout.keeps(other, own)}
              << c;
    }
    return bits;
  }
};

// Neither result has the constant factors, which the caller applies once to its sums: the scale
// for the scores' gradient and dropout's gain for the weights.
template <bool kExtras, class Place, class Stats>
struct ScoreGradient {
  const Call& call;
  const LogitScale& scale;
  const RowMask& mask;
  const int first_column;
  const Place place;  // gives a TilePlace, which only dropout and scattered ids need
  const Stats stats;

  // `s` becomes the weights and `dp` the gradient. `await_dp()` is called as late as possible.
  template <class Scores, class AwaitDp>
  LEVATTN_INLINE void compute(Scores& s, Scores& dp, AwaitDp await_dp) const {
    if constexpr (kExtras) {
      if (scale.capped()) scale.cap(s);
      uint32_t kept[2];
      draw(kept, s.kColumns);
      await_dp();
      drop(dp, kept, call.dropout_gain);
      subtract_delta(dp);
      // The cap's slope, taken before the mask and the exponential overwrite the tanh.
      if (scale.capped()) LEVATTN_UNROLLED(i, s.kSize) dp.x[i] *= fmaf(-s.x[i], s.x[i], 1.f);
      exponentiate(s);
      LEVATTN_UNROLLED(i, s.kSize) dp.x[i] *= s.x[i];
      drop(s, kept, 1.f);
    } else {
      exponentiate(s);
      await_dp();
      subtract_delta(dp);
      LEVATTN_UNROLLED(i, s.kSize) dp.x[i] *= s.x[i];
    }
  }

  template <class Scores>
  LEVATTN_INLINE void compute_weights(Scores& s) const {
    if (kExtras && scale.capped()) scale.cap(s);
    exponentiate(s);
    if constexpr (kExtras) {
      uint32_t kept[2];
      draw(kept, s.kColumns);
      drop(s, kept, 1.f);
    }
  }

 private:
  template <class Scores>
  LEVATTN_INLINE void exponentiate(Scores& s) const {
    mask.apply(s, first_column, [&] { return place().ids(call); });
    LEVATTN_UNROLLED(c, s.kColumns) LEVATTN_UNROLLED(r, 2) {
      s(r, c) = fast_exp2(fmaf(s(r, c), scale.to_logit, -stats.lse(r, c)));
    }
  }

  template <class Scores>
  LEVATTN_INLINE void subtract_delta(Scores& dp) const {
    LEVATTN_UNROLLED(c, dp.kColumns) LEVATTN_UNROLLED(r, 2) dp(r, c) -= stats.delta(r, c);
  }

  LEVATTN_INLINE void draw(uint32_t (&kept)[2], int columns) const {
    LEVATTN_UNROLLED(r, 2)
    kept[r] = call.dropout_seeds ? place().kept(call, r, first_column, columns) : 0;
  }

  template <class Scores>
  LEVATTN_INLINE void drop(Scores& x, const uint32_t (&kept)[2], float gain) const {
    if (!call.dropout_seeds) return;
    LEVATTN_UNROLLED(r, 2) LEVATTN_UNROLLED(c, x.kColumns) {
      x(r, c) = kept[r] & (1u << c) ? x(r, c) * gain : 0.f;
    }
  }
};

template <bool kExtras, class Place, class Stats>
LEVATTN_INLINE ScoreGradient<kExtras, Place, Stats> score_gradient(const Call& call,
                                                                   const LogitScale& scale,
                                                                   const RowMask& mask,
                                                                   int first_column, Place place,
                                                                   Stats stats) {
  return {call, scale, mask, first_column, place, stats};
}

}  // namespace levattn::cuda
