// A running softmax that seldom looks for the maximum.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace levattn::cuda::hopper::forward_pass {

// The shift only has to prevent overflow. It starts as the first tile's maximum, and later tiles
// try it as it is: their own maximum is looked for only if their weights come out too large.
//
// So the largest weight is not exactly 1, and loses something as it is rounded for the product with
// the values. Where it dominates its row, that would be most of the gradients' error. The output's
// denominator therefore takes a weight that stands out as rounded too.
template <class T>
class TrailingSoftmax : RunningSoftmax<T> {
  using Base = RunningSoftmax<T>;
  using Base::shift_, Base::sum_;

 public:
  using typename Base::Row;

  // Turns the first tile of a row's masked scores into weights.
  template <int kWidth>
  LEVATTN_INLINE void start(Fragment<kWidth>& scores, const LogitScale& scale,
                            PackedFragment<T, kWidth>& weights) {
    LEVATTN_UNROLLED(r, 2) {
      shift_[r] = fmaxf(Base::top_logit(scores, r, scale), Base::kLowest);
      to_logit_[r] = Base::to_logit(r, scale);
      excess_[r] = 0.f;
    }
    Base::weigh(scores, to_logit_, weights, sum_);
  }

  // The same for a later tile. It changes nothing and returns false if the shift is too low.
  template <int kWidth>
  LEVATTN_INLINE bool try_extend(Fragment<kWidth>& scores, PackedFragment<T, kWidth>& weights) {
    float added[2];
    Base::weigh(scores, to_logit_, weights, added);
    // A thread has a quarter of the columns, so it takes four times its sum for the row's.
    const auto stands_out = [&](int r) {
      return added[r] > fminf(fmaxf(4.f * sum_[r], 1.f), kLargestSum / 2);
    };
    if (__any_sync(kAllLanes, stands_out(0) | stands_out(1))) {
      if (__any_sync(kAllLanes, added[0] + added[1] > kLargestSum)) return false;
      LEVATTN_UNROLLED(r, 2) {
        const float largest = Base::weight_of(Base::own_max(scores, r), r, to_logit_[r]);
        excess_[r] += unpack_pair<T>(pack_pair<T>(largest, 0.f)).x - largest;
      }
    }
    LEVATTN_UNROLLED(r, 2) sum_[r] += added[r];
    return true;
  }

  template <int kWidth>
  LEVATTN_INLINE void extend(Fragment<kWidth>& scores, const LogitScale& scale,
                             PackedFragment<T, kWidth>& weights, float (&correction)[2]) {
    Base::extend(scores, scale, weights, correction);
    LEVATTN_UNROLLED(r, 2) {
      to_logit_[r] = Base::to_logit(r, scale);
      excess_[r] *= correction[r];
    }
  }

  LEVATTN_INLINE Row finish(int r, float sink, const LogitScale& scale) const {
    return Base::finish(r, sink, scale, quad_sum(excess_[r]));
  }

 private:
  // float16 holds weights up to 2^16. bfloat16 has float32's range, of which the sums need most.
  static constexpr float kLargestSum = std::is_same_v<T, __half> ? 0x1p15f : 0x1p30f;

  float to_logit_[2];  // kept, so that no tile's exponentials wait for the choice
  float excess_[2];    // what rounding has added to this thread's weights that stood out
};

}  // namespace levattn::cuda::hopper::forward_pass
