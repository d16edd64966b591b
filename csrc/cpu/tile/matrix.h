// Small float32 matrices in a thread's scratch memory. Their rows are whole vectors long.
#pragma once

#include "cpu/kernel.h"
#include "cpu/scratch.h"
#include "cpu/tile/vector.h"

namespace levattn::cpu {
namespace {

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from_row(int row) const { return {(*this)[row], stride}; }
};

// Rows are an odd number of cache lines apart, so that a column spreads over all the cache's sets.
inline Matrix take_matrix(Scratch& scratch, int rows, int columns) {
  const int64_t stride = ((columns + 15) / 16 | 1) * 16;
  return {scratch.take(rows * stride), stride};
}

// A column for each row of a panel.
inline Matrix take_columns(Scratch& scratch, int rows) {
  return {scratch.take(int64_t{whole_vectors(rows)} * kLanes * kPanelRows), kPanelRows};
}

inline void clear(Matrix matrix, int rows) {
  std::memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
}

// to = gain * from^T. Both sizes of `from` are rounded up to whole vectors.
inline void transpose(Matrix from, int rows, int columns, Matrix to, float gain = 1) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
      LEVATTN_UNROLLED(i, kLanes) square[i] = load(from[row + i] + column) * gain;
      transpose_square(square);
      LEVATTN_UNROLLED(i, kLanes) store(to[column + i] + row, square[i]);
    }
  }
}

}  // namespace
}  // namespace levattn::cpu
