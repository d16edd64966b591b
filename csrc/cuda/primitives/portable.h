// For code that a plain C++ compiler builds too, so that tests can run it with no GPU.
#pragma once

#include <climits>
#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define LEVATTN_PORTABLE __host__ __device__ __forceinline__
#else
#define LEVATTN_PORTABLE inline
#endif

namespace levattn::cuda {

template <class Int>
LEVATTN_PORTABLE constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

// Blocks and work items are numbered in int32, with room for the queue to run past its end.
inline int checked_count(int64_t count, const char* what = "tiles") {
  if (count > INT_MAX / 2) {
    throw std::runtime_error("the call has " + std::to_string(count) + " " + what +
                             ", more than 2^30. Fix: split the batch");
  }
  return static_cast<int>(count);
}

}  // namespace levattn::cuda
