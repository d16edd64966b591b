// Small helpers for launch code.
#pragma once

#include <cuda_runtime.h>

#include "cuda/primitives/portable.h"
#include "cuda/primitives/stream.h"

namespace levattn::cuda {

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device), "finding the current GPU");
  check(cudaDeviceGetAttribute(&value, attribute, device), "asking for the GPU's limits");
  return value;
}

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

}  // namespace levattn::cuda
