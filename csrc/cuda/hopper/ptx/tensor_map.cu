#include <cudaTypedefs.h>

#include "cuda/hopper/ptx/tensor_map.cuh"
#include "cuda/primitives/host.cuh"
#include "cuda/primitives/tile.cuh"

namespace levattn::cuda::hopper {
namespace {

// Looked up at run time, so that the module imports on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  const char* name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  if (!function) throw std::runtime_error("the NVIDIA driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap tensor_map(const Array& array, int rows, int heads) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[4] = {cuuint64_t(array.size), cuuint64_t(array.heads),
                               cuuint64_t(array.length), cuuint64_t(array.batch)};
  const cuuint64_t head_bytes = sizes[0] * sizeof(uint16_t);
  const cuuint64_t strides[3] = {head_bytes, head_bytes * sizes[1],
                                 head_bytes * sizes[1] * sizes[2]};
  const cuuint32_t box[4] = {kPanelColumns, cuuint32_t(heads), cuuint32_t(rows / heads), 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(array.data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(
        "the driver refused a tensor map for an array of shape [" + std::to_string(array.batch) +
        ", " + std::to_string(array.length) + ", " + std::to_string(array.heads) + ", " +
        std::to_string(array.size) + "]: CUDA error " + std::to_string(status));
  }
  return map;
}

}  // namespace levattn::cuda::hopper
