// Where a call has too few tiles to fill the GPU, several blocks share a tile of a gradient. Each
// leaves its part in the workspace as floats. Another kernel adds them up, in a fixed order.
#pragma once

#include "cuda/primitives/array.cuh"
#include "cuda/primitives/carver.h"
#include "cuda/primitives/stream.h"

namespace levattn::cuda {

struct GradientParts {
  int count = 1;
  int64_t elements = 0;   // of the gradient
  float* data = nullptr;  // [count, elements]

  GradientParts() = default;
  GradientParts(Carver& carver, const Array& like, int count)
      : count(count),
        elements(int64_t{like.batch} * like.length * like.heads * like.size),
        data(carver.take<float>(count > 1 ? count * elements : 0)) {}

  // Where a part's block stores its result.
  LEVATTN_INLINE Array written(Array whole, int part) const {
    if (count > 1) whole.data = data + part * elements, whole.floats = true;
    return whole;
  }

  // Does nothing if there is only one part.
  void add_up(const Array& whole, Dtype dtype, Stream stream) const;
};

// For dk and dv, which one launch adds up.
struct KeyGradientParts {
  GradientParts dk, dv;

  KeyGradientParts(Carver& carver, const Shape& s, int count)
      : dk(carver, like_k(s, nullptr), count), dv(carver, like_v(s, nullptr), count) {}

  void add_up(const GradientArrays& whole, Dtype dtype, Stream stream) const;
};

}  // namespace levattn::cuda
