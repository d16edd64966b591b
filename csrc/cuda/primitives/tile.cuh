// A matrix of 16-bit values in shared memory, in a layout that TMA, wgmma and ldmatrix all take.
#pragma once

#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda {

LEVATTN_INLINE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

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

  static LEVATTN_INLINE int first_column() { return 0; }  // in its array

  LEVATTN_INLINE uint32_t address(int panel = 0, int row = 0) const {
    return shared_address(bytes) + panel * kPanelBytes + row * kPanelRowBytes;
  }

  template <int kWidth>
  LEVATTN_INLINE const auto& columns(int index) const {
    return reinterpret_cast<const Tile<kRows, kWidth>*>(bytes)[index];
  }

  // Eight values, from a column that is a multiple of 8.
  LEVATTN_INLINE uint4 piece(int row, int column) const {
    const int start = column / kPanelColumns * kPanelBytes + row * kPanelRowBytes;
    return reinterpret_cast<const uint4*>(bytes + start)[(column / 8 ^ row) % 8];
  }

  // As wgmma takes it.
  LEVATTN_INLINE uint32_t offset(int panel = 0, int row = 0) const { return address(panel, row); }

  unsigned char bytes[kBytes];
};

}  // namespace levattn::cuda
