// The two designs of the backward pass.
#pragma once

#include "cuda/launch.h"

namespace levattn::cuda::hopper {

// One kernel with five products a tile. It holds dk and dv in registers, which limits it to head
// sizes up to 128.
namespace fused {
bool holds(const Shape& shape);
WorkspaceBytes workspace_bytes;
Backward backward;
}  // namespace fused

// One kernel for each of dq, dk and dv, with eight products between them. No sum crosses blocks, so
// it is always deterministic.
namespace split {
WorkspaceBytes workspace_bytes;
void backward(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream);
}  // namespace split

}  // namespace levattn::cuda::hopper
