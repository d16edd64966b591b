// Describes arrays to the copy engine.
#pragma once

#include <cuda.h>

#include "cuda/primitives/array.cuh"

namespace levattn::cuda::hopper {

// A map for copying one panel of a Tile. The tile's rows run over `heads` adjacent heads first,
// then over positions.
CUtensorMap tensor_map(const Array& array, int rows, int heads = 1);

}  // namespace levattn::cuda::hopper
