// The step that the simpler backward kernels share, for a warp's 16 queries and a tile of keys.
#pragma once

#include "cuda/ampere/product.cuh"
#include "cuda/attention/score_gradient.cuh"

namespace levattn::cuda::ampere {

// Recomputes the weights, and gives the scores' gradient. `gradient` is a ScoreGradient.
template <class T, class Gradient, class Strip, class Keys>
LEVATTN_INLINE void differentiate(const Gradient& gradient, const Strip& q, const Strip& d_out,
                                  const Keys& k, const Keys& v,
                                  PackedFragment<T, Keys::kRows>& weights,
                                  PackedFragment<T, Keys::kRows>& ds) {
  Fragment<Keys::kRows> s[1], dp[1];
  dots<T>(s, left_operands(q, 0), k);
  dots<T>(dp, left_operands(d_out, 0), v);
  gradient.compute(s[0], dp[0], [] {});
  weights.pack(s[0].x);
  ds.pack(dp[0].x);
}

}  // namespace levattn::cuda::ampere
