// The four arrays that a backward kernel loads in tiles.
#pragma once

#include "cuda/hopper/ptx/tensor_map.cuh"

namespace levattn::cuda::hopper {

struct InputMaps {
  CUtensorMap q, k, v, d_out;

  // For tiles of that many queries, and that many keys.
  static InputMaps of(const Call& call, const BackwardArrays& arrays, int queries, int keys) {
    const Shape& s = call.shape;
    return {.q = tensor_map(like_q(s, call.q), queries),
            .k = tensor_map(like_k(s, call.k), keys),
            .v = tensor_map(like_v(s, call.v), keys),
            .d_out = tensor_map(like_out(s, arrays.d_out), queries)};
  }
};

}  // namespace levattn::cuda::hopper
