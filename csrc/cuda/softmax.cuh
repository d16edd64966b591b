// The running softmax of the forward pass, in base 2.
#pragma once

#include "call.h"
#include "cuda/fragment.cuh"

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

class RunningSoftmax {
 public:
  struct Row {
    float gain;  // turns the accumulated weights . values into the output
    float lse;
  };

  // Turns the first tile of a row's masked scores into weights.
  template <int kWidth>
  LEVATTN_INLINE void start(Fragment<kWidth>& scores, float to_logit) {
    LEVATTN_UNROLLED(r, 2) {
      shift_[r] = fmaxf(row_max(scores, r) * to_logit, kLowest);
      sum_[r] = 0.f;
    }
    exponentiate(scores, to_logit);
  }

  // The same for a later tile. Returns whether the caller must multiply what it has accumulated
  // by `correction`.
  template <int kWidth>
  LEVATTN_INLINE bool extend(Fragment<kWidth>& scores, float to_logit, float (&correction)[2]) {
    float top[2];
    LEVATTN_UNROLLED(r, 2) top[r] = row_max(scores, r) * to_logit;
    const bool moved =
        __any_sync(kAllLanes, top[0] > shift_[0] + kSlack || top[1] > shift_[1] + kSlack);
    LEVATTN_UNROLLED(r, 2) {
      const float shift = moved ? fmaxf(shift_[r], top[r]) : shift_[r];
      correction[r] = fast_exp2(shift_[r] - shift);
      sum_[r] *= correction[r];
      shift_[r] = shift;
    }
    exponentiate(scores, to_logit);
    return moved;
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
  // The shift only has to prevent overflow. Letting it trail the maximum by this much (weights up
  // to 2^8, which float16 holds) spares nearly every rescaling of the output.
  static constexpr float kSlack = 8.f;

  template <int kWidth>
  static LEVATTN_INLINE float row_max(Fragment<kWidth>& scores, int r) {
    float top[2] = {scores(r, 0), scores(r, 1)};  // two chains, to halve the latency
    LEVATTN_UNROLLED(c, scores.kColumns - 2) top[c % 2] = fmaxf(top[c % 2], scores(r, c + 2));
    return quad_max(fmaxf(top[0], top[1]));
  }

  template <int kWidth>
  LEVATTN_INLINE void exponentiate(Fragment<kWidth>& scores, float to_logit) {
    LEVATTN_UNROLLED(c, scores.kColumns) LEVATTN_UNROLLED(r, 2) {
      scores(r, c) = fast_exp2(fmaf(scores(r, c), to_logit, -shift_[r]));
      sum_[r] += scores(r, c);
    }
  }

  float shift_[2];
  float sum_[2];  // this thread's columns only, until `finish`
};

}  // namespace levattn::cuda
