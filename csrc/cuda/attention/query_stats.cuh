// Fills `BackwardArrays::stats`, at the speed of memory.
#pragma once

#include "call.h"
#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda {

inline constexpr int kStatsThreads = 256;
// On an SM. With more, a thread would lack the registers to have all its loads in flight.
inline constexpr int kStatsBlocks = 3;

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

LEVATTN_INLINE const uint4* piece_at(const void* array, int64_t element) {
  return reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(array) + element);
}

// Eight values of the output, and their remainders. Nothing reads them again.
struct OutputPiece {
  uint4 out, rest;

  static LEVATTN_INLINE OutputPiece load(const BackwardArrays& arrays, int64_t element) {
    return {__ldcs(piece_at(arrays.out, element)),
            arrays.out_rest ? __ldcs(piece_at(arrays.out_rest, element)) : uint4{}};
  }

  template <class T>
  LEVATTN_INLINE float dot_with(uint4 d_out) const {
    return dot<T, T>(out, d_out) + dot<__nv_bfloat16, T>(rest, d_out);
  }
};

// `kStatsThreads` threads take a chunk of 32 positions and up to 4 heads: they read runs of whole
// heads, and write whole sectors of each head's row of results. Chunks are in the order of memory.
class QueryStats {
 public:
  QueryStats(const Shape& shape, const BackwardArrays& arrays) : shape_(shape), arrays_(arrays) {}

  static int count(const Shape& s) {
    return checked_count(int64_t{s.batch} * position_blocks(s) * head_blocks(s));
  }
  // Those that hold a multiple of 32 positions of a row.
  static int count(const Shape& s, int positions) {
    return positions / kPositions * head_blocks(s);
  }
  __host__ __device__ int chunks() const {
    return shape_.batch * position_blocks(shape_) * head_blocks(shape_);
  }

  // From the end, which the kernel before has left in L2, to the start, where the next one begins.
  template <class T>
  LEVATTN_INLINE void fill_backwards(int index, int chunks) const {
    fill<T>(chunks - 1 - index);
  }

  template <class T>
  LEVATTN_INLINE void fill(int chunk) const {
    const int first_head = chunk % head_blocks(shape_) * kHeads;
    chunk /= head_blocks(shape_);
    const int position =
        chunk % position_blocks(shape_) * kPositions + threadIdx.x / kLanes % kPositions;
    const int64_t batch = chunk / position_blocks(shape_);
    const bool real = position < shape_.q_len;
    const int lane = threadIdx.x % kLanes, size = shape_.value_size;
    const bool writes = lane < kHeads && first_head + lane < shape_.heads;
    const int64_t query = (batch * shape_.heads + first_head + lane) * shape_.q_len + position;
    const float log_sum = real && writes ? arrays_.log_sums[query] : INFINITY;

    float sum[kHeads] = {};
    const int64_t start = ((batch * shape_.q_len + position) * shape_.heads + first_head) * size;
#pragma unroll 1
    for (int column = 8 * lane; real && column < size; column += 8 * kLanes) {
      OutputPiece pieces[kHeads];
      uint4 d_out[kHeads];
      LEVATTN_UNROLLED(h, kHeads) {
        // Past the last head, read it again: unconditional loads can all be in flight at once.
        const int64_t at = start + min(h, shape_.heads - 1 - first_head) * size + column;
        pieces[h] = OutputPiece::load(arrays_, at);
        d_out[h] = __ldg(piece_at(arrays_.d_out, at));
      }
      LEVATTN_UNROLLED(h, kHeads) sum[h] += pieces[h].dot_with<T>(d_out[h]);
    }

    float delta = 0.f;
    LEVATTN_UNROLLED(h, kHeads) {
      sum[h] = quad_sum(sum[h]);
      sum[h] += __shfl_xor_sync(kAllLanes, sum[h], 4);
      if (lane == h) delta = sum[h];
    }
    if (!writes) return;
    float* stats =
        arrays_.stats + stats_offset(shape_, batch, first_head + lane) + stats_place(position);
    stats[0] = log_sum;
    if (real && arrays_.d_lse) delta -= arrays_.d_lse[query];
    stats[padded_length(shape_.q_len)] = delta;
  }

 private:
  static constexpr int kLanes = 8, kPositions = kStatsThreads / kLanes, kHeads = 4;

  static __host__ __device__ int position_blocks(const Shape& s) {
    return padded_length(s.q_len) / kPositions;
  }
  static __host__ __device__ int head_blocks(const Shape& s) { return ceil_div(s.heads, kHeads); }

  Shape shape_;
  BackwardArrays arrays_;
};

template <class T>
static __global__ void __launch_bounds__(kStatsThreads, kStatsBlocks)
    query_stats(const __grid_constant__ QueryStats stats) {
  stats.fill_backwards<T>(blockIdx.x, gridDim.x);
}

template <class T>
static void launch_query_stats(const Shape& shape, const BackwardArrays& arrays, Stream stream) {
  stream.launch(query_stats<T>, {QueryStats::count(shape), kStatsThreads}, {shape, arrays});
}

}  // namespace levattn::cuda
