// Fills `BackwardArrays::stats`, at the speed of memory.
#pragma once

#include "call.h"
#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda {

inline constexpr int kStatsThreads = 256;

// Where a query's values lie in a head's row of stats. Each 16 are reordered so that the four
// which one thread needs as columns of a fragment are adjacent.
LEVATTN_INLINE int stats_place(int query) {
  return (query & ~14) | (query & 6) << 1 | (query & 8) >> 2;
}

// Of eight 16-bit values each.
template <class Left, class Right>
LEVATTN_INLINE float dot(uint4 a, uint4 b) {
  const uint32_t left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
  LEVATTN_UNROLLED(i, 4) {
    const float2 x = unpack_pair<Left>(left[i]), y = unpack_pair<Right>(right[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

// A block takes 32 positions of up to 4 heads: it reads runs of whole heads, and writes whole
// sectors of each head's row of results.
class QueryStats {
 public:
  QueryStats(const Shape& shape, const BackwardArrays& arrays) : shape_(shape), arrays_(arrays) {}

  int blocks() const {
    return checked_count(int64_t{shape_.batch} * position_blocks() * head_blocks());
  }

  // From the end, which the kernel before has left in L2, to the start, where the next one begins.
  template <class T>
  LEVATTN_INLINE void fill(int block) const {
    block = shape_.batch * position_blocks() * head_blocks() - 1 - block;
    const int first_head = block % head_blocks() * kHeads;
    block /= head_blocks();
    const int position = block % position_blocks() * kPositions + threadIdx.x / kLanes;
    const int64_t batch = block / position_blocks();
    const bool real = position < shape_.q_len;
    const int lane = threadIdx.x % kLanes, size = shape_.value_size;

    float sum[kHeads] = {};
    const int64_t start = ((batch * shape_.q_len + position) * shape_.heads + first_head) * size;
    const auto add_products = [&]<class Element>(const Element* outputs) {
      for (int column = 8 * lane; real && column < size; column += 8 * kLanes) {
        uint4 out[kHeads], d_out[kHeads];
        LEVATTN_UNROLLED(h, kHeads) {
          // Past the last head, read it again: unconditional loads can all be in flight at once.
          const int64_t at = start + min(h, shape_.heads - 1 - first_head) * size + column;
          out[h] = __ldcs(reinterpret_cast<const uint4*>(outputs + at));
          d_out[h] =
              __ldg(reinterpret_cast<const uint4*>(static_cast<const T*>(arrays_.d_out) + at));
        }
        LEVATTN_UNROLLED(h, kHeads) sum[h] += dot<Element, T>(out[h], d_out[h]);
      }
    };
    if (arrays_.out_rest) add_products(static_cast<const __nv_bfloat16*>(arrays_.out_rest));
    add_products(static_cast<const T*>(arrays_.out));

    float delta = 0.f;
    LEVATTN_UNROLLED(h, kHeads) {
      sum[h] = quad_sum(sum[h]);
      sum[h] += __shfl_xor_sync(kAllLanes, sum[h], 4);
      if (lane == h) delta = sum[h];
    }
    if (lane >= kHeads || first_head + lane >= shape_.heads) return;
    const int64_t row = batch * shape_.heads + first_head + lane;
    float* stats =
        arrays_.stats + stats_offset(shape_, batch, first_head + lane) + stats_place(position);
    stats[0] = real ? arrays_.log_sums[row * shape_.q_len + position] : INFINITY;
    if (real && arrays_.d_lse) delta -= arrays_.d_lse[row * shape_.q_len + position];
    stats[padded_length(shape_.q_len)] = delta;
  }

 private:
  static constexpr int kLanes = 8, kPositions = kStatsThreads / kLanes, kHeads = 4;

  __host__ __device__ int position_blocks() const {
    return padded_length(shape_.q_len) / kPositions;
  }
  __host__ __device__ int head_blocks() const { return ceil_div(shape_.heads, kHeads); }

  Shape shape_;
  BackwardArrays arrays_;
};

template <class T>
static __global__ void __launch_bounds__(kStatsThreads)
    query_stats(const __grid_constant__ QueryStats stats) {
  stats.fill<T>(blockIdx.x);
}

template <class T>
static void launch_query_stats(const Shape& shape, const BackwardArrays& arrays, Stream stream) {
  const QueryStats stats(shape, arrays);
  stream.launch(query_stats<T>, {stats.blocks(), kStatsThreads}, stats);
}

}  // namespace levattn::cuda
