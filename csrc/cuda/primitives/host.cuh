// Small helpers for launch code.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace levattn::cuda {

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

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

// Blocks and work items are numbered in int32, with room for the queue to run past its end.
inline int checked_count(int64_t count) {
  if (count > INT_MAX / 2) {
    throw std::runtime_error("the call has " + std::to_string(count) +
                             " tiles, more than 2^30. Fix: split the batch");
  }
  return static_cast<int>(count);
}

}  // namespace levattn::cuda
