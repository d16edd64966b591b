// The running softmax of the forward pass, in base 2.
#pragma once

#include <cfloat>

#include "cuda/attention/logits.cuh"

namespace levattn::cuda {

// The shift that is taken from a row's logits only has to prevent overflow. It starts as the first
// tile's maximum, and later tiles try it as it is: their own maximum is looked for only if their
// weights come out too large.
//
// So the largest weight is not exactly 1, and loses something as it is rounded for the product with
// the values. Where it dominates its row, that would be most of the gradients' error. The output's
// denominator therefore takes a weight that stands out as rounded too. The log-sum-exp does not.
//
// A shift is a rounded product, and the weights take it from an exact one. From 2^24 on, the
// difference between the two could overflow. Such a row is scaled by a power of two instead, which
// needs no rounding. Neighbouring floats differ by 2 or more there, so little but ties counts.
template <class T>
class RunningSoftmax {
 public:
  struct Row {
    float gain;  // turns the accumulated weights . values into the output
    float lse, lse_rest;

    template <class Variant>
    LEVATTN_INLINE void store(const ForwardArrays& arrays, int64_t index) const {
      arrays.lse[index] = lse;
      if (Variant::kGeneral && arrays.lse_rest) arrays.lse_rest[index] = lse_rest;
    }
  };

  // In place of `start`, for a caller that only uses `extend`.
  LEVATTN_INLINE void clear() {
    LEVATTN_UNROLLED(r, 2) shift_[r] = kLowest, sum_[r] = excess_[r] = 0.f;
  }

  // Turns the first tile of a row's masked scores into weights.
  template <int kWidth>
  LEVATTN_INLINE void start(Fragment<kWidth>& scores, const LogitScale& scale,
                            PackedFragment<T, kWidth>& weights) {
    LEVATTN_UNROLLED(r, 2) {
      shift_[r] = fmaxf(top_logit(own_max(scores, r), scale), kLowest);
      excess_[r] = 0.f;
    }
    weigh(scores, scale, weights, sum_);
  }

  // The same for a later tile. It changes nothing and returns false if the shift is too low.
  template <int kWidth>
  LEVATTN_INLINE bool try_extend(Fragment<kWidth>& scores, const LogitScale& scale,
                                 PackedFragment<T, kWidth>& weights) {
    float added[2];
    weigh(scores, scale, weights, added);
    // A thread has a quarter of the columns, so it takes four times its sum for the row's.
    const auto stands_out = [&](int r) {
      return added[r] > fminf(fmaxf(4.f * sum_[r], 1.f), kLargestSum / 2);
    };
    if (__any_sync(kAllLanes, stands_out(0) || stands_out(1))) {
      if (__any_sync(kAllLanes, added[0] + added[1] > kLargestSum)) return false;
      LEVATTN_UNROLLED(r, 2) excess_[r] += excess_of(own_max(scores, r), r, scale);
    }
    LEVATTN_UNROLLED(r, 2) sum_[r] += added[r];
    return true;
  }

  // Looks at the tile's maximum first. Returns whether the caller must multiply what it has
  // accumulated by `correction`.
  template <int kWidth>
  LEVATTN_INLINE bool extend(Fragment<kWidth>& scores, const LogitScale& scale,
                             PackedFragment<T, kWidth>& weights, float (&correction)[2]) {
    LEVATTN_UNROLLED(r, 2) {
      const float own = own_max(scores, r), top = top_logit(own, scale);
      const float shift = top > shift_[r] + kSlack ? top : shift_[r];
      correction[r] = fast_exp2(shift_[r] - shift);
      shift_[r] = shift;
      excess_[r] = fmaf(excess_[r], correction[r], excess_of(own, r, scale));
    }
    float added[2];
    weigh(scores, scale, weights, added);
    LEVATTN_UNROLLED(r, 2) sum_[r] = fmaf(sum_[r], correction[r], added[r]);
    return __any_sync(kAllLanes, correction[0] != 1.f || correction[1] != 1.f);
  }

  // `sink` is a base-2 logit that joins the denominator, or -infinity.
  LEVATTN_INLINE Row finish(int r, float sink, const LogitScale& scale) const {
    const float own = is_huge(shift_[r]) ? shift_[r] * scale.from_huge_logit : shift_[r];
    const float shift = fmaxf(own, sink), share = fast_exp2(own - shift);
    const float total = quad_sum(sum_[r]) * share + fast_exp2(sink - shift);
    const float gain = __fdividef(share, fmaf(quad_sum(excess_[r]), share, total));
    const float log = __log2f(total), lse = shift + log;
    const bool empty = total == 0.f;
    return {empty ? 0.f : gain, empty ? INFINITY : lse, empty ? 0.f : (shift - lse) + log};
  }

 private:
  // Finite, so that a row with nothing visible yet never computes infinity minus infinity.
  static constexpr float kLowest = -FLT_MAX;
  // How far `extend` lets the shift trail the maximum, which spares most corrections.
  static constexpr float kSlack = 4.f;
  // float16 holds weights up to 2^16. bfloat16 has float32's range, of which the sums need most.
  static constexpr float kLargestSum = std::is_same_v<T, __half> ? 0x1p15f : 0x1p30f;

  // Of this thread's columns.
  template <int kWidth>
  static LEVATTN_INLINE float own_max(Fragment<kWidth>& scores, int r) {
    float top[2] = {scores(r, 0), scores(r, 1)};  // two chains, to halve the latency
    LEVATTN_UNROLLED(c, scores.kColumns - 2) top[c % 2] = fmaxf(top[c % 2], scores(r, c + 2));
    return fmaxf(top[0], top[1]);
  }

  static LEVATTN_INLINE bool is_huge(float logit) { return fabsf(logit) >= 0x1p24f; }

  static LEVATTN_INLINE float top_logit(float own_top, const LogitScale& scale) {
    const float top = quad_max(own_top), logit = top * scale.to_logit;
    return is_huge(logit) ? top * scale.to_huge_logit : logit;
  }

  LEVATTN_INLINE float weight_of(float score, int r, const LogitScale& scale) const {
    const float to_logit = is_huge(shift_[r]) ? scale.to_huge_logit : scale.to_logit;
    return fast_exp2(fmaf(score, to_logit, -shift_[r]));
  }

  // What rounding adds to a score's weight.
  LEVATTN_INLINE float excess_of(float score, int r, const LogitScale& scale) const {
    const float weight = weight_of(score, r, scale);
    return unpack_pair<T>(pack_pair<T>(weight, 0.f)).x - weight;
  }

  template <int kWidth>
  LEVATTN_INLINE void weigh(Fragment<kWidth>& scores, const LogitScale& scale,
                            PackedFragment<T, kWidth>& weights, float (&sum)[2]) const {
    LEVATTN_UNROLLED(i, weights.kSize) {
      const int r = i % 2;
      const float low = weight_of(scores.x[2 * i], r, scale);
      const float high = weight_of(scores.x[2 * i + 1], r, scale);
      sum[r] = i < 2 ? low + high : sum[r] + (low + high);
      weights.x[i] = pack_pair<T>(low, high);
    }
  }

  float shift_[2];
  float sum_[2], excess_[2];  // of this thread's columns only, until `finish`
};

}  // namespace levattn::cuda
