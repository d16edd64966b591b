// Small helpers for launch code.
#pragma once

#include <cuda_runtime.h>

#include "cuda/primitives/portable.h"
#include "cuda/primitives/stream.h"

namespace levattn::cuda {

inline int multiprocessor_count() {
  int device, count;
  check(cudaGetDevice(&device), "finding the current GPU");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "counting SMs");
  return count;
}

}  // namespace levattn::cuda
