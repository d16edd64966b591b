// A matrix of 16-bit values in shared memory, in the layout that TMA writes and wgmma reads.
#pragma once

#include "cuda/hopper/barrier.cuh"

namespace levattn::cuda::hopper {

// A tile is stored as panels of 64 columns, one after another. A panel's row is 128 bytes, whose
// eight 16-byte chunks are permuted by the row's number to spread a column over the banks.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

template <int kRowCount, int kColumnCount>
struct alignas(1024) Tile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0);

  LEVATTN_INLINE uint32_t address(int panel = 0, int row = 0) const {
    return shared_address(bytes) + panel * kPanelBytes + row * kPanelRowBytes;
  }

  unsigned char bytes[kBytes];
};

// Writes 64 columns of a PackedFragment to the 16 panel rows that start at `address`.
LEVATTN_INLINE void store_panel_rows(uint32_t address, const uint32_t* packed) {
  const int lane = lane_index();
  const uint32_t first = address + lane % 16 * kPanelRowBytes + ((lane / 16) ^ (lane % 8)) * 16;
  LEVATTN_UNROLLED(i, 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     first ^ (32 * i)),
                 "r"(packed[4 * i]), "r"(packed[4 * i + 1]), "r"(packed[4 * i + 2]),
                 "r"(packed[4 * i + 3])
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
