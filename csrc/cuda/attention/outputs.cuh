// Stores forward's results for a thread's two rows, which may lie anywhere.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace levattn::cuda {

struct Outputs {
  ForwardArrays arrays;
  Array out, out_rest;

  Outputs(const Shape& s, const ForwardArrays& arrays)
      : arrays(arrays), out(like_out(s, arrays.out)), out_rest(like_out(s, arrays.out_rest)) {}

  // `sums` are the weighted values.
  template <class T, class Softmax, int kWidth>
  LEVATTN_INLINE void store(const Call& call, const LogitScale& scale, const Origin (&at)[2],
                            const Softmax& softmax, Fragment<kWidth>& sums) const {
    float gain[2];
    LEVATTN_UNROLLED(r, 2) {
      const int64_t head = int64_t{at[r].batch} * out.heads + at[r].head;
      const float sink = arrays.sinks ? arrays.sinks[head] * kLog2E : -INFINITY;
      const SoftmaxRow row = softmax.finish(r, sink, scale);
      if (lane_index() % 4 == 0 && at[r].position < out.length) {
        row.store(arrays, scale, at[r].batch, head * out.length + at[r].position);
      }
      gain[r] = row.gain * call.dropout_gain;
    }
    sums.scale_rows(gain);
    if constexpr (sizeof(T) == 4) {
      store_two_float_rows(out, at, sums, 1.f);
    } else {
      store_two_rows<T>(out, at, sums, 1.f);
      if (!out_rest.data) return;
      keep_remainder<T>(sums);
      store_two_rows<__nv_bfloat16>(out_rest, at, sums, 1.f);
    }
  }
};

}  // namespace levattn::cuda
