// Writes float32 gradients from the sums that the fused kernel has left in its workspace.
#pragma once

#include "cuda/hopper/backward/fused/layout.cuh"

namespace levattn::cuda::hopper::fused {

// A block takes one sum, and each warp the part that a computing warp filled.
template <class Tiles>
__global__ void __launch_bounds__(32 * kWarps)
    widen_sums(const __grid_constant__ Call call, const __grid_constant__ Workspace work,
               const __grid_constant__ GradientArrays gradients, int first_sum) {
  const int warp = warp_index(), sum = first_sum + blockIdx.x;
  Fragment<kPanelColumns> rows;
  LEVATTN_UNROLLED(i, 8) {
    const float4 x = __ldcs(&work.sums[sum].x[i / 4][warp][i % 4][lane_index()]);
    rows.x[4 * i] = x.x, rows.x[4 * i + 1] = x.y, rows.x[4 * i + 2] = x.z, rows.x[4 * i + 3] = x.w;
  }
  const auto origin = [](const Array& array, int tile, int tiles, int tile_rows, int row) {
    const int head = tile / tiles;
    return Origin{head / array.heads, tile % tiles * tile_rows + row, head % array.heads};
  };
  if (const int index = sum - work.first_key_sum; index >= 0) {
    const int share = index % Tiles::kKeyShares;
    const bool of_dv = share < Tiles::kPanels;
    const Array& array = of_dv ? gradients.dv : gradients.dk;
    const Origin at =
        origin(array, index / Tiles::kKeyShares, work.key_tiles, kKeys, warp * kWarpRows);
    store_floats(array, at, rows, of_dv ? call.dropout_gain : call.scale,
                 share % Tiles::kPanels * kPanelColumns);
  } else {
    // The second warpgroup's part lies below the first one's, or beside it.
    const int row = warp * kWarpRows;
    const Origin at =
        origin(gradients.dq, sum, work.query_tiles, Tiles::kQueries, row % Tiles::kQueries);
    store_floats(gradients.dq, at, rows, call.scale, row / Tiles::kQueries * kPanelColumns);
  }
}

}  // namespace levattn::cuda::hopper::fused
