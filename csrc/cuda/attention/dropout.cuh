// Which attention weights dropout keeps: the same function as `levattn.problem.dropout.keep`.
#pragma once

#include "call.h"
#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda {

class Dropout {
 public:
  LEVATTN_INLINE Dropout(const Call& call, int batch, int head)
      : seeds_(reinterpret_cast<const uint2*>(
            call.dropout_seeds)[int64_t{batch} * call.shape.heads + head]),
        threshold_(call.dropout_threshold) {}

  LEVATTN_INLINE bool keeps(uint32_t query, uint32_t key) const {
    uint32_t x = (seeds_.x + query * 0x9E3779B1u) ^ (seeds_.y + key * 0x85EBCA77u);
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x >= threshold_;
  }

  // Zeroes the dropped weights in row r of a tile whose rows are queries.
  template <class T, int kWidth>
  LEVATTN_INLINE void apply(PackedFragment<T, kWidth>& weights, int r, int query,
                            int first_key) const {
    LEVATTN_UNROLLED(c, Fragment<kWidth>::kColumns) {
      if (!keeps(query, first_key + fragment_column(c))) weights.zero(r, c);
    }
  }

 private:
  uint2 seeds_;
  uint32_t threshold_;
};

}  // namespace levattn::cuda
