// Looks through the batch for rows that need a slower kernel. A whole block runs each of these.
#pragma once

#include "call.h"
#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda::hopper {

template <class Test>
LEVATTN_INLINE bool any_row(const Call& call, Test test) {
  int found = 0;
  for (int b = threadIdx.x; b < call.shape.batch; b += blockDim.x) found |= test(b);
  return __syncthreads_or(found);
}

LEVATTN_INLINE bool has_shifts(const Call& call) {
  return any_row(call, [&](int b) { return call.shifted_rows[b]; });
}

}  // namespace levattn::cuda::hopper
