// The kernels of the backward pass, and what they all take.
#pragma once

#include "cuda/ampere/float_sums.cuh"
#include "cuda/attention/logits.cuh"

namespace levattn::cuda::ampere {

// The keys that a block of the key kernel owns.
inline constexpr int kBlockKeys = 128;

// The bytes of q and d_out that pass by those keys, for each head.
inline int64_t streamed_bytes(const Shape& s) {
  return int64_t{s.q_len} * (s.head_size + s.value_size) * 2;
}

struct Gradients {
  Call call;
  Array q, k, v, d_out, dq, dk, dv;
  const float* stats;
  const uint16_t* query_factors;
  LogitScale scale;
  int block_heads;  // how many query heads of a group such a block takes
  // A gradient that has sums is added to them by many blocks, in no fixed order.
  FloatSums dq_sums, dk_sums, dv_sums;
  TileLists key_lists, query_lists;  // for the blocks that own keys, and queries
};

// dk and dv, and dq too if it has sums.
TileLists carve_key_lists(Carver& carver, const Demand& demand);
void launch_key_gradients(const Gradients& gradients, Stream stream);

// dq alone, by the block that owns the queries.
TileLists carve_query_lists(Carver& carver, const Demand& demand);
void launch_query_gradients(const Gradients& gradients, Stream stream);

}  // namespace levattn::cuda::ampere
