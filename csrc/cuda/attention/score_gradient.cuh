// From a tile's products q.k and d_out.v to the weights and the gradient of the scores.
#pragma once

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/logits.cuh"
#include "cuda/attention/query_stats.cuh"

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
    static_assert(kLseAhead <= kQueries / 16 && kDeltaAhead <= kQueries / 16);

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
    // Loads deltas into the registers that the log-sum-exps have left.
    LEVATTN_INLINE View<0, kLseAhead + kDeltaAhead> deltas() const {
      return {all_, 2 * int(lane_)};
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
  LEVATTN_INLINE RowStats deltas() const { return *this; }
};

// A thread's part of `BackwardArrays::query_factors`, which may be null.
template <int kWidth, bool kRowsAreQueries>
class QueryFactors {
 public:
  LEVATTN_INLINE QueryFactors(const uint16_t* all, const Shape& shape,
                              const Place<kRowsAreQueries>& place, int first_column)
      : present_(all) {
    if (!all) return;
    const auto line = [&](int r) {
      return all + place.head_index(shape, r) * padded_length(shape.q_len);
    };
    if constexpr (kRowsAreQueries) {
      pairs_[0] = line(0)[place.row[0]] | line(1)[place.row[1]] << 16;
    } else {
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(line(0) + first_column + fragment_column(0));
      LEVATTN_UNROLLED(i, kPairs) pairs_[i] = __ldg(pairs + 4 * i);
    }
  }

  LEVATTN_INLINE void multiply(Fragment<kWidth>& x) const {
    if (!present_) return;
    LEVATTN_UNROLLED(c, x.kColumns) LEVATTN_UNROLLED(r, 2) {
      const float2 pair = unpack_pair<__nv_bfloat16>(pairs_[kRowsAreQueries ? 0 : c / 2]);
      x(r, c) *= (kRowsAreQueries ? r : c % 2) ? pair.y : pair.x;
    }
  }

 private:
  static constexpr int kPairs = kRowsAreQueries ? 1 : kWidth / 8;
  const bool present_;
  uint32_t pairs_[kPairs];
};

// Make it before the products are awaited, so that its loads are under way by then.
//
// Neither result has the constant factors, which the caller applies once to its sums: the scale
// for the scores' gradient and dropout's gain for the weights.
template <int kWidth, class Variant, class Locate, class Stats>
class ScoreGradient {
  using Scores = Fragment<kWidth>;
  using PlaceType = std::invoke_result_t<Locate>;

 public:
  LEVATTN_INLINE ScoreGradient(const Logits<Variant, Locate>& logits, const Stats& stats,
                               const uint16_t* query_factors)
      : logits_(logits),
        matters_(logits.template matters<kWidth>()),
        stats_(stats),
        factors_(Variant::kScalable ? query_factors : nullptr, logits.call.shape, logits.locate(),
                 logits.tile.position) {}

  // `s` becomes the weights and `dp` the gradient. `await_dp()` is called as late as possible.
  template <class AwaitDp>
  LEVATTN_INLINE void compute(Scores& s, Scores& dp, AwaitDp await_dp) const {
    shape(s);
    finish(s, dp, await_dp);
  }

  // Its two steps. The first loads the bias, and needs no `dp`.
  LEVATTN_INLINE void shape(Scores& s) const {
    factors_.multiply(s);
    logits_.shape(s);
  }

  template <class AwaitDp>
  LEVATTN_INLINE void finish(Scores& s, Scores& dp, AwaitDp await_dp) const {
    if constexpr (Variant::kExtras) {
      uint32_t kept[2];
      draw(kept);
      await_dp();
      drop(dp, kept, logits_.call.dropout_gain);
      subtract_delta(dp, stats_);
      // The cap's slope, taken before the mask and the exponential overwrite the tanh.
      if (logits_.capped()) LEVATTN_UNROLLED(i, s.kSize) dp.x[i] *= fmaf(-s.x[i], s.x[i], 1.f);
      factors_.multiply(dp);
      shift_and_hide(s);
      exponentiate(s);
      LEVATTN_UNROLLED(i, s.kSize) dp.x[i] *= s.x[i];
      drop(s, kept, 1.f);
    } else {
      shift_and_hide(s);
      exponentiate(s);
      const auto deltas = stats_.deltas();
      await_dp();
      subtract_delta(dp, deltas);
      LEVATTN_UNROLLED(i, s.kSize) dp.x[i] *= s.x[i];
    }
  }

  // The same in two halves, for warps that have only one of the products. The first leaves the
  // weights in `s`, and gives the slopes that the second needs. Its mask comes last, so that no
  // branch keeps the multiplications from running in the shadow of the tanh and the exponential.
  LEVATTN_INLINE Scores compute_weights(Scores& s) const {
    factors_.multiply(s);
    logits_.add_terms(s);
    Scores slopes;
    if (logits_.capped()) {
      logits_.scale.cap(s);
      slopes = s;
      logits_.subtract_shifts(s);
      exponentiate(s);
      LEVATTN_UNROLLED(i, s.kSize) slopes.x[i] = s.x[i] * fmaf(-slopes.x[i], slopes.x[i], 1.f);
    } else {
      logits_.subtract_shifts(s);
      exponentiate(s);
      slopes = s;
    }
    if (matters_) {
      logits_.template for_each_hidden<kWidth>([&](int r, int c) { s(r, c) = slopes(r, c) = 0.f; });
    }
    draw_and_drop(s, 1.f);
    return slopes;
  }

  template <class Receive>
  LEVATTN_INLINE void compute_from_slopes(Scores& dp, Receive receive) const {
    draw_and_drop(dp, logits_.call.dropout_gain);
    subtract_delta(dp, stats_);
    factors_.multiply(dp);
    const Scores slopes = receive();
    LEVATTN_UNROLLED(i, dp.kSize) dp.x[i] *= slopes.x[i];
  }

 private:
  // The two share the branch that most tiles skip.
  LEVATTN_INLINE void shift_and_hide(Scores& s) const {
    if (!matters_) return;
    logits_.subtract_shifts(s);
    logits_.hide(s);
  }

  LEVATTN_INLINE void exponentiate(Scores& s) const {
    LEVATTN_UNROLLED(c, s.kColumns) LEVATTN_UNROLLED(r, 2) {
      s(r, c) = fast_exp2(fmaf(s(r, c), logits_.scale.to_logit, -stats_.lse(r, c)));
    }
  }

  template <class Deltas>
  static LEVATTN_INLINE void subtract_delta(Scores& dp, const Deltas& deltas) {
    LEVATTN_UNROLLED(c, dp.kColumns) LEVATTN_UNROLLED(r, 2) dp(r, c) -= deltas.delta(r, c);
  }

  LEVATTN_INLINE void draw(uint32_t (&kept)[2]) const {
    LEVATTN_UNROLLED(r, 2) kept[r] = logits_.call.dropout_seeds ? kept_in_row(r) : 0;
  }

  // A bit for each of row r's columns that dropout keeps. The loop stays rolled: it is long, and
  // unrolled it would spill the registers of kernels that only cap.
  LEVATTN_INLINE uint32_t kept_in_row(int r) const {
    const PlaceType place = logits_.locate();
    const Dropout dropout(logits_.call, place.batch, place.head[r]);
    uint32_t bits = 0;
#pragma unroll 4
    for (int c = 0; c < Scores::kColumns; ++c) {
      const int column = logits_.tile.position + fragment_column(c);
      bits |= uint32_t{dropout.keeps(place.query(r, column), place.key(r, column))} << c;
    }
    return bits;
  }

  LEVATTN_INLINE void drop(Scores& x, const uint32_t (&kept)[2], float gain) const {
    if (!logits_.call.dropout_seeds) return;
    LEVATTN_UNROLLED(r, 2) LEVATTN_UNROLLED(c, x.kColumns) {
      x(r, c) = kept[r] & (1u << c) ? x(r, c) * gain : 0.f;
    }
  }

  LEVATTN_INLINE void draw_and_drop(Scores& x, float gain) const {
    if (Variant::kExtras && logits_.call.dropout_seeds) [[unlikely]] {
      uint32_t kept[2];
      draw(kept);
      drop(x, kept, gain);
    }
  }

  const Logits<Variant, Locate> logits_;
  const bool matters_;
  const Stats stats_;
  const QueryFactors<kWidth, PlaceType::kRowsAreQueries> factors_;
};

template <int kWidth, class Variant, class Locate, class Stats>
LEVATTN_INLINE ScoreGradient<kWidth, Variant, Locate, Stats> score_gradient(
    const Logits<Variant, Locate>& logits, const Stats& stats, const uint16_t* query_factors) {
  return {logits, stats, query_factors};
}

}  // namespace levattn::cuda
