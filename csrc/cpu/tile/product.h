// The matrix product, where nearly all the time goes.
//
// Elements of the left factor are broadcast one at a time, so it may be read either way round and
// have any sizes. The right factor and the result are read in vectors.
#pragma once

#include "cpu/tile/matrix.h"
#include "cpu/tile/prefetch.h"

namespace levattn::cpu {
namespace {

// The sums of a patch fill the registers but for one row of the right factor and a broadcast.
constexpr int kPatchRows = 6, kPatchVectors = kRegisters / 8;

struct Product {
  Matrix result, left, right;
  int rows, columns, depth;
  bool accumulate = false;
  const float* gains = nullptr;  // multiply the columns of what was in `result`
};

enum class Left { kAsStored, kTransposed };

template <Left kLeft, int kRows, int kVectors>
LEVATTN_ALWAYS_INLINE void multiply_patch(const Product& p, int row, int column,
                                          Prefetcher& prefetcher) {
  prefetcher.step();
  const int64_t row_step = kLeft == Left::kAsStored ? p.left.stride : 1;
  const int64_t depth_step = kLeft == Left::kAsStored ? 1 : p.left.stride;
  const float* left = p.left.data + row * row_step;
  const float* right = p.right.data + column;

  Floats sums[kRows][kVectors] = {};
  int remaining = p.depth;
  do {
    Floats factors[kVectors];
    LEVATTN_UNROLLED(v, kVectors) factors[v] = load(right + v * kLanes);
    LEVATTN_UNROLLED(r, kRows) {
      LEVATTN_UNROLLED(v, kVectors) sums[r][v] += left[r * row_step] * factors[v];
    }
    left += depth_step;
    right += p.right.stride;
  } while (--remaining);

  const Matrix result{p.result[row] + column, p.result.stride};
  if (p.accumulate) {
    LEVATTN_UNROLLED(v, kVectors) {
      const Floats gain = p.gains ? load(p.gains + column + v * kLanes) : splat(1);
      LEVATTN_UNROLLED(r, kRows) sums[r][v] += gain * load(result[r] + v * kLanes);
    }
  }
  LEVATTN_UNROLLED(r, kRows) {
    LEVATTN_UNROLLED(v, kVectors) store(result[r] + v * kLanes, sums[r][v]);
  }
}

template <Left kLeft, int kVectors>
void multiply_strip(const Product& p, int column, Prefetcher& prefetcher) {
  int row = 0;
  // A patch of two rows has too few sums to hide their latency, so end with 4 + 4 and not 6 + 2.
  for (; p.rows - row >= kPatchRows && p.rows - row != 8; row += kPatchRows) {
    multiply_patch<kLeft, kPatchRows, kVectors>(p, row, column, prefetcher);
  }
  for (; p.rows - row >= 4; row += 4)
    multiply_patch<kLeft, 4, kVectors>(p, row, column, prefetcher);
  for (; p.rows - row >= 2; row += 2)
    multiply_patch<kLeft, 2, kVectors>(p, row, column, prefetcher);
  if (row < p.rows) multiply_patch<kLeft, 1, kVectors>(p, row, column, prefetcher);
}

// The depth must not be zero.
template <Left kLeft, int kVectors = kPatchVectors>
void multiply(const Product& p, Prefetcher& prefetcher, int first_vector = 0) {
  for (; first_vector + kVectors <= whole_vectors(p.columns); first_vector += kVectors) {
    multiply_strip<kLeft, kVectors>(p, first_vector * kLanes, prefetcher);
  }
  if constexpr (kVectors > 1) multiply<kLeft, kVectors / 2>(p, prefetcher, first_vector);
}

}  // namespace
}  // namespace levattn::cpu
