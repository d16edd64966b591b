// The running softmax of the forward pass, in base 2.
#pragma once

#include <cfloat>

#include "cuda/attention/logits.cuh"

namespace levattn::cuda {

// What is known of a query once all its keys have passed.
struct SoftmaxRow {
  float gain;            // turns the accumulated weights . values into the output
  float shift, log_sum;  // as in `ForwardArrays`. A huge shift is in the row's own scale.

  // `sum` is of the weights under the shift `top`. `sink` is a base-2 logit that joins the
  // denominator, or -infinity. `excess` joins the output's denominator, and not the log-sum-exp.
  static LEVATTN_INLINE SoftmaxRow of(float top, float sum, float sink, const LogitScale& scale,
                                      float excess = 0.f) {
    const float own = LogitScale::is_huge(top) ? top * scale.from_huge_logit : top;
    const float shift = fmaxf(own, sink), share = fast_exp2(own - shift);
    const float total = sum * share + fast_exp2(sink - shift);
    const float gain = __fdividef(share, fmaf(excess, share, total));
    const bool empty = total == 0.f;
    const float saved = own >= sink                 ? top
                        : LogitScale::is_huge(sink) ? sink * scale.to_huge_ratio
                                                    : sink;
    return {empty ? 0.f : gain, empty ? 0.f : saved, empty ? INFINITY : __log2f(total)};
  }

  LEVATTN_INLINE float lse(const LogitScale& scale) const {
    return fmaf(shift, LogitScale::is_huge(shift) ? scale.from_huge_logit : 1.f, log_sum);
  }

  LEVATTN_INLINE void store(const ForwardArrays& arrays, const LogitScale& scale, int batch,
                            int64_t index) const {
    if (arrays.lse) arrays.lse[index] = lse(scale);
    if (!arrays.shifts) return;
    // Below this, the sum's rounding changes a weight by less than rounding it to float16 does.
    const bool large = fabsf(shift) >= 0x1p12f;
    arrays.shifts[index] = large ? shift : 0.f;
    arrays.log_sums[index] = large ? log_sum : shift + log_sum;
    if (large) arrays.shifted_rows[batch] = 1;
  }
};

// The shift that is taken from a row's logits is their maximum so far. The largest weight is then
// 1, and loses nothing as it is rounded for the product with the values.
//
// A shift is a rounded product, and the weights take it from an exact one. From 2^24 on, the
// difference between the two could overflow. Such a row is scaled by a power of two instead, which
// needs no rounding. Neighbouring floats differ by 2 or more there, so little but ties counts.
template <class T>
class RunningSoftmax {
 public:
  using Row = SoftmaxRow;

  LEVATTN_INLINE void clear() { LEVATTN_UNROLLED(r, 2) shift_[r] = kLowest, sum_[r] = 0.f; }

  // Turns a tile of masked scores into weights. Returns whether the caller must multiply what it
  // has accumulated by `correction`.
  template <int kWidth>
  LEVATTN_INLINE bool extend(Fragment<kWidth>& scores, const LogitScale& scale,
                             PackedFragment<T, kWidth>& weights, float (&correction)[2]) {
    LEVATTN_UNROLLED(r, 2) {
      const float shift = fmaxf(top_logit(scores, r, scale), shift_[r]);
      correction[r] = fast_exp2(shift_[r] - shift);
      shift_[r] = shift;
    }
    float added[2];
    weigh(scores, {to_logit(0, scale), to_logit(1, scale)}, weights, added);
    LEVATTN_UNROLLED(r, 2) sum_[r] = fmaf(sum_[r], correction[r], added[r]);
    return __any_sync(kAllLanes, correction[0] != 1.f || correction[1] != 1.f);
  }

  // Of row `r` so far: the shift, and the sum of the weights under it.
  LEVATTN_INLINE float2 state(int r) const { return {shift_[r], quad_sum(sum_[r])}; }

  LEVATTN_INLINE Row finish(int r, float sink, const LogitScale& scale, float excess = 0.f) const {
    return Row::of(shift_[r], quad_sum(sum_[r]), sink, scale, excess);
  }

 protected:
  // Finite, so that a row with nothing visible yet never computes infinity minus infinity.
  static constexpr float kLowest = -FLT_MAX;

  // Of this thread's columns.
  template <int kWidth>
  static LEVATTN_INLINE float own_max(Fragment<kWidth>& scores, int r) {
    float top[2] = {scores(r, 0), scores(r, 1)};  // two chains, to halve the latency
    LEVATTN_UNROLLED(c, scores.kColumns - 2) top[c % 2] = fmaxf(top[c % 2], scores(r, c + 2));
    return fmaxf(top[0], top[1]);
  }

  static LEVATTN_INLINE bool is_huge(float logit) { return LogitScale::is_huge(logit); }

  template <int kWidth>
  static LEVATTN_INLINE float top_logit(Fragment<kWidth>& scores, int r, const LogitScale& scale) {
    const float top = quad_max(own_max(scores, r)), logit = top * scale.to_logit;
    return is_huge(logit) ? top * scale.to_huge_logit : logit;
  }

  LEVATTN_INLINE float to_logit(int r, const LogitScale& scale) const {
    return is_huge(shift_[r]) ? scale.to_huge_logit : scale.to_logit;
  }

  LEVATTN_INLINE float weight_of(float score, int r, float to_logit) const {
    return fast_exp2(fmaf(score, to_logit, -shift_[r]));
  }

  template <int kWidth>
  LEVATTN_INLINE void weigh(Fragment<kWidth>& scores, const float (&to_logit)[2],
                            PackedFragment<T, kWidth>& weights, float (&sum)[2]) const {
    LEVATTN_UNROLLED(i, weights.kSize) {
      const int r = i % 2;
      const float low = weight_of(scores.x[2 * i], r, to_logit[r]);
      const float high = weight_of(scores.x[2 * i + 1], r, to_logit[r]);
      sum[r] = i < 2 ? low + high : sum[r] + (low + high);
      weights.x[i] = pack_pair<T>(low, high);
    }
  }

  float shift_[2];
  float sum_[2];  // of this thread's columns only, until `finish`
};

}  // namespace levattn::cuda
