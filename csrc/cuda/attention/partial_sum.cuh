// Merges forward passes over different keys, for eight columns of one row.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace levattn::cuda {

template <class T>
struct alignas(16) Columns {
  static constexpr int kCount = 8;
  T x[kCount];
};

// A sum of weighted values, and of the weights, under a shift.
struct PartialSum {
  static constexpr int kColumns = Columns<float>::kCount;

  float shift = -FLT_MAX, weights = 0.f;
  Columns<float> values = {};

  // Returns the factor for terms that are under `other_shift`.
  LEVATTN_INLINE float make_room(float other_shift) {
    const float top = fmaxf(shift, other_shift), decay = fast_exp2(shift - top);
    shift = top, weights *= decay;
    LEVATTN_UNROLLED(c, kColumns) values.x[c] *= decay;
    return fast_exp2(other_shift - top);
  }

  LEVATTN_INLINE void add(const PartialSum& other) {
    const float factor = make_room(other.shift);
    weights += factor * other.weights;
    LEVATTN_UNROLLED(c, kColumns) values.x[c] += factor * other.values.x[c];
  }

  // Stores the results of the row at `at`, from `column` on.
  template <class T>
  LEVATTN_INLINE void finish(const Shape& s, const ForwardArrays& arrays, const LogitScale& scale,
                             Origin at, int column, float factor) const {
    const int64_t batch = at.batch, head = batch * s.heads + at.head;
    const float sink = arrays.sinks ? arrays.sinks[head] * kLog2E : -INFINITY;
    const auto row = SoftmaxRow::of(shift, weights, sink, scale);
    Columns<T> out;
    Columns<__nv_bfloat16> rest;
    LEVATTN_UNROLLED(c, kColumns) {
      const float exact = __fmul_rn(values.x[c], row.gain * factor);
      out.x[c] = T(exact);
      rest.x[c] = exact - float(out.x[c]);
    }
    const int64_t place =
        (((batch * s.q_len + at.position) * s.heads + at.head) * s.value_size + column) / kColumns;
    static_cast<Columns<T>*>(arrays.out)[place] = out;
    if (sizeof(T) == 2 && arrays.out_rest)
      static_cast<decltype(rest)*>(arrays.out_rest)[place] = rest;
    if (column == 0) row.store(arrays, scale, at.batch, head * s.q_len + at.position);
  }
};

}  // namespace levattn::cuda
