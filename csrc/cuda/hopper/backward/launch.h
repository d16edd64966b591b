// The four designs of the backward pass.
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

// One kernel for dq and one for dk and dv, with seven products between them. Every sum has a fixed
// order, so it is always deterministic.
namespace split {
WorkspaceBytes workspace_bytes;
void backward(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream);
}  // namespace split

// The same products in one launch of small blocks, for calls that the others would not fill the GPU
// with for long.
namespace tiny {
bool takes(const Call& call);
WorkspaceBytes workspace_bytes;
void backward(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream);
}  // namespace tiny

// For queries that fit in one tile. It streams the keys once, and has a fixed order too.
namespace one_tile {
bool takes(const Call& call, const Demand& demand);
WorkspaceBytes workspace_bytes;
void backward(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream);
}  // namespace one_tile

}  // namespace levattn::cuda::hopper
