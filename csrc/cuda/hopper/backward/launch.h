// The two designs of the backward pass.
#pragma once

#include "cuda/launch.h"

namespace levattn::cuda::hopper {

// One kernel with five products a tile. It holds dk and dv in registers, which limits it to head
// sizes up to 128.
namespace fused {
bool holds(const Shape& shape);
size_t workspace_bytes(const Shape& shape);
void backward(const Call& call, const BackwardArrays& arrays, bool deterministic, void* workspace,
              cudaStream_t stream);
}  // namespace fused

// One kernel for each of dq, dk and dv, with eight products between them. No sum crosses blocks, so
// it is always deterministic.
namespace split {
inline constexpr size_t kWorkspaceBytes = 3 * sizeof(int);
void backward(const Call& call, const BackwardArrays& arrays, void* workspace, cudaStream_t stream);
}  // namespace split

}  // namespace levattn::cuda::hopper
