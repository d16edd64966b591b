// Writes fragments into Tiles.
#pragma once

#include "cuda/primitives/tile.cuh"

namespace levattn::cuda::hopper {

// Writes 64 columns of a PackedFragment to the 16 panel rows that start at `address`.
LEVATTN_INLINE void store_panel_rows(uint32_t address, const uint32_t* packed) {
  const int lane = lane_index();
  const uint32_t first = address + lane % 16 * kPanelRowBytes + ((lane / 16) ^ (lane % 8)) * 16;
  LEVATTN_UNROLLED(i, 4) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(first ^ (32 * i)),
        "r"(packed[4 * i]), "r"(packed[4 * i + 1]), "r"(packed[4 * i + 2]), "r"(packed[4 * i + 3])
        : "memory");
  }
}

template <class T>
LEVATTN_INLINE void store_panel_rows(uint32_t address, const float* values) {
  PackedFragment<T, kPanelColumns> packed;
  packed.pack(values);
  store_panel_rows(address, packed.x);
}

}  // namespace levattn::cuda::hopper
