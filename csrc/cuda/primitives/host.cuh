// Small helpers for launch code.
#pragma once

#include <cuda_runtime.h>

#include "cuda/primitives/portable.h"

namespace levattn::cuda {

inline void check(cudaError_t status, const char* step) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(step) + " failed: " + cudaGetErrorString(status));
  }
}

inline int multiprocessor_count() {
  int device, count;
  check(cudaGetDevice(&device), "finding the current GPU");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "counting SMs");
  return count;
}

}  // namespace levattn::cuda
