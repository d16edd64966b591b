// Where launch code sends its work. Plain C++.
//
// CUDA loads a kernel at its first launch, and waits for an idle GPU to do so. Beside a collective
// that waits for this very device, that never ends. So a call's launch code can run once before the
// program starts, on a Stream that only loads the kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace levattn::cuda {

inline void check(cudaError_t status, const char* step) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(step) + " failed: " + cudaGetErrorString(status));
  }
}

struct Grid {
  int blocks, threads, shared_bytes = 0;
  int cluster = 1;  // blocks that share their memory
  // On Hopper, it may start before the previous kernel has ended, and waits for that itself.
  bool early = false;
};

inline cudaFuncAttributes load_kernel(const void* function) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
  return attributes;
}

// It never lowers the limit, as another thread may be about to launch the kernel with more.
inline void reserve_shared_memory(const void* function, int bytes) {
  static std::mutex mutex;
  // Loading may wait for the GPU, and so happens outside the lock.
  if (load_kernel(function).maxDynamicSharedSizeBytes >= bytes) return;
  const std::lock_guard lock(mutex);
  if (load_kernel(function).maxDynamicSharedSizeBytes >= bytes) return;
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
}

// A Grid as CUDA takes it.
struct Config : cudaLaunchConfig_t {
  cudaLaunchAttribute attributes[2] = {};

  explicit Config(const Grid& grid, cudaStream_t stream = nullptr)
      : cudaLaunchConfig_t{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes), stream,
                           attributes} {
    if (grid.cluster > 1) {
      attributes[numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[numAttrs++].val.clusterDim = {unsigned(grid.cluster), 1, 1};
    }
    if (grid.early) {
      attributes[numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
  }
  Config(const Config&) = delete;
};

// Whether all of the grid's clusters can run at once. None can if this GPU takes the kernel from
// code that was compiled for an older one than sm_90.
template <class... Params>
bool clusters_fit(void (*kernel)(Params...), const Grid& grid) {
  const void* function = reinterpret_cast<const void*>(kernel);
  if (load_kernel(function).ptxVersion < 90) return false;
  reserve_shared_memory(function, grid.shared_bytes);
  const Config config(grid);
  int most;
  check(cudaOccupancyMaxActiveClusters(&most, function, &config), "counting clusters");
  return most * grid.cluster >= grid.blocks;
}

class Stream {
 public:
  explicit Stream(cudaStream_t stream, bool only_loads)
      : stream_(stream), only_loads_(only_loads) {}

  void clear(void* memory, size_t bytes) const {
    if (!only_loads_) check(cudaMemsetAsync(memory, 0, bytes, stream_), "clearing scratch memory");
  }

  template <class... Params>
  void launch(void (*kernel)(Params...), Grid grid,
              std::type_identity_t<const Params&>... arguments) const {
    const void* function = reinterpret_cast<const void*>(kernel);
    if (only_loads_) return void(load_kernel(function));
    if (grid.shared_bytes) reserve_shared_memory(function, grid.shared_bytes);
    void* pointers[] = {const_cast<Params*>(&arguments)...};
    const Config config(grid, stream_);
    check(cudaLaunchKernelExC(&config, function, pointers), "launching a kernel");
  }

 private:
  cudaStream_t stream_;
  bool only_loads_;
};

}  // namespace levattn::cuda
