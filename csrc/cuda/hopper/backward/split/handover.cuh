// Passes fragments from one warp to another through shared memory, one at a time. Each is given in
// the giver's turn, and taken before the taker's turn that follows ends. So none is overwritten
// early.
#pragma once

#include "cuda/hopper/ptx/barrier.cuh"

namespace levattn::cuda::hopper::split {

template <int kWidth>
class Handover {
  using Values = Fragment<kWidth>;
  static constexpr int kChunks = Values::kSize / 4;

 public:
  LEVATTN_INLINE void init() { filled_.init(1); }

  LEVATTN_INLINE void give(const Values& values) {
    LEVATTN_UNROLLED(i, kChunks) {
      const float* x = values.x + 4 * i;
      chunks_[i][lane_index()] = {x[0], x[1], x[2], x[3]};
    }
    filled_.arrive_as_warp();
  }

  // `index` counts those that came before.
  LEVATTN_INLINE Values take(uint32_t index) {
    filled_.wait(index % 2);
    Values values;
    LEVATTN_UNROLLED(i, kChunks) {
      const float4 chunk = chunks_[i][lane_index()];
      float* x = values.x + 4 * i;
      x[0] = chunk.x, x[1] = chunk.y, x[2] = chunk.z, x[3] = chunk.w;
    }
    return values;
  }

 private:
  float4 chunks_[kChunks][32];
  Barrier filled_;
};

}  // namespace levattn::cuda::hopper::split
