#include "cuda/hopper/backward/launch.h"

namespace levattn::cuda::hopper {

size_t backward_workspace_bytes(const Shape& shape) {
  return fused::holds(shape) ? fused::workspace_bytes(shape) : split::kWorkspaceBytes;
}

void backward(const Call& call, const BackwardArrays& arrays, bool deterministic, void* workspace,
              cudaStream_t stream) {
  if (fused::holds(call.shape)) {
    fused::backward(call, arrays, deterministic, workspace, stream);
  } else {
    split::backward(call, arrays, workspace, stream);
  }
}

}  // namespace levattn::cuda::hopper
