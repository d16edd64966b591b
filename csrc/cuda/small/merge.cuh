// How warps that had the same rows and other keys merge their results, through shared memory: first
// within a block, and then between the blocks of a cluster.
#pragma once

#include "cuda/attention/partial_sum.cuh"

namespace levattn::cuda::small {

// What a warp leaves for the merge. The first one's then takes its block's result.
template <int kSize>
class Handover {
 public:
  enum Level { kOfWarp, kOfBlock };

  // In a decoding step most rows are not real, and would cost most of the time.
  template <class Softmax>
  LEVATTN_INLINE void write(const Softmax& softmax, Fragment<kSize>& out, int real_rows) {
    LEVATTN_UNROLLED(r, 2) {
      const int row = fragment_row(r);
      states_[kOfWarp][row] = softmax.state(r);
      if (row >= real_rows) continue;
      LEVATTN_UNROLLED(i, kSize / 8) {
        reinterpret_cast<float2*>(&values_[row][i])[lane_index() % 4] = {out(r, 2 * i),
                                                                         out(r, 2 * i + 1)};
      }
    }
  }

  LEVATTN_INLINE PartialSum read(Level level, int row, int piece) const {
    const float2 state = states_[level][row];
    return {state.x, state.y, values_[row][piece]};
  }

  LEVATTN_INLINE void write_for_block(const PartialSum& sum, int row, int piece) {
    if (piece == 0) states_[kOfBlock][row] = {sum.shift, sum.weights};
    values_[row][piece] = sum.values;
  }

 private:
  Columns<float> values_[kWarpRows][kSize / 8 + 1];  // padded, to spread the rows over the banks
  float2 states_[2][kWarpRows];
};

}  // namespace levattn::cuda::small
