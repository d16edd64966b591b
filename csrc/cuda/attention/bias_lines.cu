// Copies a bias into the order of a thread's registers, and its gradient out of it. As gathers and
// transposes, XLA takes several times as long.
#include "cuda/attention/query_stats.cuh"
#include "cuda/launch.h"

namespace levattn::cuda {
namespace {

constexpr int kSide = 64, kThreads = 256, kRowsAtOnce = kThreads / kSide;
static_assert(kSide % kLineStep == 0, "a square must hold all that an order mixes");

// Of each 32 columns, a thread holds four pairs that lie 8 apart.
LEVATTN_INLINE int column_in_line(int place) {
  return (place & ~30) | (place & 6) << 2 | (place & 24) >> 2;
}

// A block takes one square. Past the source's edges it reads the edge.
template <class From, class To>
__global__ void __launch_bounds__(kThreads) rearrange(const __grid_constant__ Rearrangement p) {
  __shared__ From square[kSide][kSide + 4 / sizeof(From)];
  const int across = ceil_div(p.to.columns, kSide), down = ceil_div(p.to.rows, kSide);
  const int64_t matrix = blockIdx.x / across / down;
  const int top = blockIdx.x / across % down * kSide, left = blockIdx.x % across * kSide;
  const int row = threadIdx.x / kSide, column = threadIdx.x % kSide;

  const bool transposes = p.order != BiasOrder::kQueryLines;
  const From* from = static_cast<const From*>(p.from.data) + matrix * p.from.rows * p.from.columns +
                     min((transposes ? top : left) + column, p.from.columns - 1);
  LEVATTN_UNROLLED(i, kSide / kRowsAtOnce) {
    const int own = row + i * kRowsAtOnce;
    const int64_t line = min((transposes ? left : top) + own, p.from.rows - 1);
    square[own][column] = from[line * p.from.columns];
  }
  __syncthreads();

  if (left + column >= p.to.columns) return;
  To* to = static_cast<To*>(p.to.data) + (matrix * p.to.rows + top) * p.to.columns + left + column;
  LEVATTN_UNROLLED(i, kSide / kRowsAtOnce) {
    const int own = row + i * kRowsAtOnce;
    const From x = p.order == BiasOrder::kQueryLines ? square[own][column_in_line(column)]
                   : p.order == BiasOrder::kKeyLines ? square[column_in_line(column)][own]
                                                     : square[column][stats_place(own)];
    if (top + own < p.to.rows) to[int64_t{own} * p.to.columns] = To(x);
  }
}

}  // namespace

void rearrange_bias(const Rearrangement& p, Stream stream) {
  const auto kernel = p.from.dtype != Dtype::kFloat32 ? rearrange<uint16_t, uint16_t>
                      : p.to.dtype == Dtype::kFloat32 ? rearrange<float, float>
                      : p.to.dtype == Dtype::kFloat16 ? rearrange<float, __half>
                                                      : rearrange<float, __nv_bfloat16>;
  const int64_t squares = int64_t{ceil_div(p.to.rows, kSide)} * ceil_div(p.to.columns, kSide);
  stream.launch(kernel, {checked_count(p.count * squares), kThreads}, p);
}

}  // namespace levattn::cuda
