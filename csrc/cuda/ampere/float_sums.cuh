// A gradient in float32, for blocks to add to. It is stored as 16 x 16 squares in the order of a
// fragment's registers, so that each atomic instruction of a warp covers one line of memory.
#pragma once

#include "cuda/primitives/array.cuh"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda::ampere {

struct FloatSums {
  static constexpr int kSquare = 256;

  float* data;               // [batch, heads, rows, columns, kSquare], or null
  int heads, rows, columns;  // the last two in squares

  static FloatSums like(const Array& array) {
    return {nullptr, array.heads, ceil_div(array.length, 16), ceil_div(array.size, 16)};
  }
  int64_t floats(int batch) const {
    return int64_t{checked_count(int64_t{batch} * heads * rows)} * columns * kSquare;
  }

  // Adds a warp's 16 rows from `at` on, as far as the array goes.
  template <int kWidth>
  LEVATTN_INLINE void add(Origin at, const Fragment<kWidth>& values, int first_column = 0) const {
    const uint32_t row = uint32_t(at.position) / 16, first = uint32_t(first_column) / 16;
    if (row >= rows) return;
    // `floats` has checked that strips can be counted in 32 bits.
    const uint32_t strip = (at.batch * heads + at.head) * rows + row;
    float* out =
        data + uint64_t{strip} * uint32_t(columns * kSquare) + (first * kSquare + lane_index());
    LEVATTN_UNROLLED(square, kWidth / 16) {
      if (first + square >= columns) break;
      LEVATTN_UNROLLED(i, 8) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(out + square * kSquare + 32 * i),
                     "f"(values.x[8 * square + i]));
      }
    }
  }
};

}  // namespace levattn::cuda::ampere
