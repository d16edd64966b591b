// The running softmax of the forward pass, in base 2.
#pragma once

#include "call.h"
#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda {

// How a raw product q.k becomes a base-2 logit: `to_logit * x`, where x is the product itself or,
// with a soft cap, `tanh(to_tanh * product)`.
struct LogitScale {
  float to_tanh, to_logit;

  static LogitScale of(const Call& call) {
    if (call.soft_cap > 0) return {call.scale / call.soft_cap, call.soft_cap * kLog2E};
    return {0.f, call.scale * kLog2E};
  }
  LEVATTN_INLINE bool capped() const { return to_tanh != 0.f; }

  template <int kWidth>
  LEVATTN_INLINE void cap(Fragment<kWidth>& products) const {
    LEVATTN_UNROLLED(i, products.kSize) products.x[i] = fast_tanh(products.x[i] * to_tanh);
  }
};

// The shift that is taken from a row's logits only has to prevent overflow. It starts as the first
// tile's maximum, and later tiles try it as it is: their own maximum is looked for only if their
// weights come out too large.
template <class T>
class RunningSoftmax {
 public:
  struct Row {
    float gain;  // turns the accumulated weights . values into the output
    float lse;
  };

  // In place of `start`, for a caller that only uses `extend`.
  LEVATTN_INLINE void clear() { LEVATTN_UNROLLED(r, 2) shift_[r] = kLowest, sum_[r] = 0.f; }

  // Turns the first tile of a row's masked scores into weights.
  template <int kWidth>
  LEVATTN_INLINE void start(Fragment<kWidth>& scores, float to_logit,
                            PackedFragment<T, kWidth>& weights) {
    LEVATTN_UNROLLED(r, 2) shift_[r] = fmaxf(row_max(scores, r) * to_logit, kLowest);
    weigh(scores, to_logit, weights, sum_);
  }

  // The same for a later tile. It changes nothing and returns false if the shift is too low.
  template <int kWidth>
  LEVATTN_INLINE bool try_extend(Fragment<kWidth>& scores, float to_logit,
                                 PackedFragment<T, kWidth>& weights) {
    float added[2];
    weigh(scores, to_logit, weights, added);
    if (__any_sync(kAllLanes, added[0] + added[1] > kLargestSum)) return false;
    LEVATTN_UNROLLED(r, 2) sum_[r] += added[r];
    return true;
  }

  // Looks at the tile's maximum first. Returns whether the caller must multiply what it has
  // accumulated by `correction`.
  template <int kWidth>
  LEVATTN_INLINE bool extend(Fragment<kWidth>& scores, float to_logit,
                             PackedFragment<T, kWidth>& weights, float (&correction)[2]) {
    LEVATTN_UNROLLED(r, 2) {
      const float top = row_max(scores, r) * to_logit;
      const float shift = top > shift_[r] + kSlack ? top : shift_[r];
      correction[r] = fast_exp2(shift_[r] - shift);
      shift_[r] = shift;
    }
    float added[2];
    weigh(scores, to_logit, weights, added);
    LEVATTN_UNROLLED(r, 2) sum_[r] = fmaf(sum_[r], correction[r], added[r]);
    return __any_sync(kAllLanes, correction[0] != 1.f || correction[1] != 1.f);
  }

  // `sink` is a base-2 logit that joins the denominator, or -infinity.
  LEVATTN_INLINE Row finish(int r, float sink) const {
    const float shift = fmaxf(shift_[r], sink);
    const float share = fast_exp2(shift_[r] - shift);
    const float total = quad_sum(sum_[r]) * share + fast_exp2(sink - shift);
    const float gain = __fdividef(share, total), lse = shift + __log2f(total);
    return {total == 0.f ? 0.f : gain, total == 0.f ? INFINITY : lse};
  }

 private:
  // Finite, so that a row with nothing visible yet never computes infinity minus infinity.
  static constexpr float kLowest = -1e30f;
  // How far `extend` lets the shift trail the maximum, which spares most corrections.
  static constexpr float kSlack = 4.f;
  // float16 holds weights up to 2^16. bfloat16 has float32's range, of which the sums need most.
  static constexpr float kLargestSum = std::is_same_v<T, __half> ? 0x1p15f : 0x1p30f;

  template <int kWidth>
  static LEVATTN_INLINE float row_max(Fragment<kWidth>& scores, int r) {
    float top[2] = {scores(r, 0), scores(r, 1)};  // two chains, to halve the latency
    LEVATTN_UNROLLED(c, scores.kColumns - 2) top[c % 2] = fmaxf(top[c % 2], scores(r, c + 2));
    return quad_max(fmaxf(top[0], top[1]));
  }

  template <int kWidth>
  LEVATTN_INLINE void weigh(Fragment<kWidth>& scores, float to_logit,
                            PackedFragment<T, kWidth>& weights, float (&sum)[2]) const {
    LEVATTN_UNROLLED(i, weights.kSize) {
      const int r = i % 2;
      const float low = fast_exp2(fmaf(scores.x[2 * i], to_logit, -shift_[r]));
      const float high = fast_exp2(fmaf(scores.x[2 * i + 1], to_logit, -shift_[r]));
      sum[r] = i < 2 ? low + high : sum[r] + (low + high);
      weights.x[i] = pack_pair<T>(low, high);
    }
  }

  float shift_[2];
  float sum_[2];  // this thread's columns only, until `finish`
};

}  // namespace levattn::cuda
