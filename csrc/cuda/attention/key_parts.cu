// Merges the parts of a forward pass. The time goes on waiting for loads, so up to a warp's lanes
// share eight columns of one row, and each takes other parts.
#include <algorithm>

#include "cuda/attention/key_parts.h"
#include "cuda/attention/partial_sum.cuh"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda {
namespace {

constexpr int kThreads = 128, kColumns = PartialSum::kColumns;

// `stats` and `columns` are the places in the parts' arrays.
template <class T>
LEVATTN_INLINE PartialSum read_part(const ForwardArrays& parts, int64_t stats, int64_t columns) {
  const float apart = parts.shifts[stats], log_sum = parts.log_sums[stats];
  const Columns<T> out = static_cast<const Columns<T>*>(parts.out)[columns];
  Columns<__nv_bfloat16> rest{};
  if (sizeof(T) == 2) rest = static_cast<const decltype(rest)*>(parts.out_rest)[columns];
  const bool empty = log_sum == INFINITY;
  PartialSum part{empty          ? -FLT_MAX
                  : apart != 0.f ? apart
                                 : log_sum,
                  empty          ? 0.f
                  : apart != 0.f ? fast_exp2(log_sum)
                                 : 1.f};
  LEVATTN_UNROLLED(c, kColumns)
  part.values.x[c] = part.weights * (float(out.x[c]) + float(rest.x[c]));
  return part;
}

// Over each `lanes` adjacent lanes.
LEVATTN_INLINE void add_neighbours(PartialSum& sum, int lanes) {
  float top = sum.shift;
  for (int far = 1; far < lanes; far *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, far));
  sum.make_room(top);
  for (int far = 1; far < lanes; far *= 2) {
    sum.weights += __shfl_xor_sync(kAllLanes, sum.weights, far);
    LEVATTN_UNROLLED(c, kColumns)
    sum.values.x[c] += __shfl_xor_sync(kAllLanes, sum.values.x[c], far);
  }
}

struct Params {
  Shape shape;
  LogitScale scale;
  ForwardArrays parts, whole;
  int bits, lane_bits, jobs;
};

template <class T>
__global__ void __launch_bounds__(kThreads) merge_parts(const __grid_constant__ Params p) {
  const Shape& s = p.shape;
  const int thread = blockIdx.x * kThreads + threadIdx.x, lanes = 1 << p.lane_bits;
  const int job = min(thread >> p.lane_bits, p.jobs - 1), each_row = s.value_size / kColumns;
  const int rows = s.q_len * s.heads, batch = job / (rows * each_row);
  const int columns = job % (rows * each_row), row = columns / each_row, head = row % s.heads;
  const int stats = head * s.q_len + row / s.heads;
  PartialSum sum;
#pragma unroll 4
  for (int part = thread & (lanes - 1); part < 1 << p.bits; part += lanes) {
    const int64_t first = int64_t{batch << p.bits | part} * rows;
    sum.add(read_part<T>(p.parts, first + stats, first * each_row + columns));
  }
  add_neighbours(sum, lanes);
  if (thread != job << p.lane_bits) return;
  sum.finish<T>(s, p.whole, p.scale, {batch, row / s.heads, head}, columns % each_row * kColumns,
                1.f);
}

}  // namespace

void KeyParts::merge(const Call& call, const ForwardArrays& whole, Stream stream) const {
  if (bits == 0) return;
  const Shape& s = call.shape;
  const int lane_bits = std::clamp(bits - 1, 0, 5);
  const int64_t jobs = int64_t{s.batch} * s.q_len * s.heads * (s.value_size / kColumns);
  const auto kernel = call.dtype == Dtype::kFloat32   ? merge_parts<float>
                      : call.dtype == Dtype::kFloat16 ? merge_parts<__half>
                                                      : merge_parts<__nv_bfloat16>;
  stream.launch(kernel, {ceil_div(checked_count(jobs << lane_bits), kThreads), kThreads},
                {s, LogitScale::of(call), parts, whole, bits, lane_bits, int(jobs)});
}

}  // namespace levattn::cuda
