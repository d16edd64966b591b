// Passes fragments from one warp to another through shared memory, one at a time.
#pragma once

#include "cuda/hopper/ptx/barrier.cuh"

namespace levattn::cuda::hopper::split {

template <int kWidth>
class Handover {
  using Values = Fragment<kWidth>;
  static constexpr int kChunks = Values::kSize / 4;

 public:
  LEVATTN_INLINE void init() { ring_.init(1); }

  LEVATTN_INLINE void give(Cursor<1> at, const Values& values) {
    Barrier& filled = ring_.claim(at);
    LEVATTN_UNROLLED(i, kChunks) {
      const float* x = values.x + 4 * i;
      chunks_[i][lane_index()] = {x[0], x[1], x[2], x[3]};
    }
    filled.arrive_as_warp();
  }

  LEVATTN_INLINE Values take(Cursor<1> at) {
    ring_.wait(at);
    Values values;
    LEVATTN_UNROLLED(i, kChunks) {
      const float4 chunk = chunks_[i][lane_index()];
      float* x = values.x + 4 * i;
      x[0] = chunk.x, x[1] = chunk.y, x[2] = chunk.z, x[3] = chunk.w;
    }
    ring_.release(at);
    return values;
  }

 private:
  float4 chunks_[kChunks][32];
  Ring<1> ring_;
};

}  // namespace levattn::cuda::hopper::split
