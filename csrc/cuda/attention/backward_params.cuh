// A backward pass's arrays, as the simpler kernels take them.
#pragma once

#include "cuda/attention/logits.cuh"

namespace levattn::cuda {

struct BackwardParams {
  Call call;
  Array q, k, v, d_out;
  GradientArrays gradients;
  BackwardArrays arrays;
  LogitScale scale;

  BackwardParams(const Call& call, const BackwardArrays& arrays)
      : call(call),
        q(like_q(call.shape, call.q)),
        k(like_k(call.shape, call.k)),
        v(like_v(call.shape, call.v)),
        d_out(like_out(call.shape, arrays.d_out)),
        gradients(call, arrays),
        arrays(arrays),
        scale(LogitScale::of(call)) {}
};

}  // namespace levattn::cuda
