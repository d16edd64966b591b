#include <algorithm>
#include <bit>

#include "cuda/attention/gradient_parts.cuh"

namespace levattn::cuda {
namespace {

constexpr int kThreads = 128;

struct Sum {
  GradientParts parts;
  Array whole;
};

// Each `lanes` adjacent lanes share four elements, and take other parts.
template <class T>
LEVATTN_INLINE void add_parts(const Sum& sum, int lanes, int block) {
  const auto& [parts, whole] = sum;
  const int thread = block * kThreads + threadIdx.x, jobs = parts.elements / 4;
  const int job = min(thread / lanes, jobs - 1);
  float x[4] = {};
#pragma unroll 8
  for (int part = thread % lanes; part < parts.count; part += lanes) {
    const float4 own = reinterpret_cast<const float4*>(parts.data + part * parts.elements)[job];
    x[0] += own.x, x[1] += own.y, x[2] += own.z, x[3] += own.w;
  }
  for (int far = 1; far < lanes; far *= 2) {
    LEVATTN_UNROLLED(i, 4) x[i] += __shfl_xor_sync(kAllLanes, x[i], far);
  }
  if (thread != job * lanes) return;
  if (whole.floats) {
    whole.row<float4>({})[job] = {x[0], x[1], x[2], x[3]};
  } else {
    whole.row<uint2>({})[job] = {pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3])};
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    kernel(Sum first, Sum second, int first_blocks, int lanes) {
  if (blockIdx.x < first_blocks) return add_parts<T>(first, lanes, blockIdx.x);
  add_parts<T>(second, lanes, blockIdx.x - first_blocks);
}

// The second may have no elements.
void launch(const Sum& first, const Sum& second, Dtype dtype, Stream stream) {
  if (first.parts.count == 1) return;
  const int lanes = std::clamp<int>(std::bit_floor(first.parts.count / 8u), 1, 32);
  const auto blocks = [&](const Sum& sum) {
    return ceil_div(checked_count(sum.parts.elements / 4 * lanes), kThreads);
  };
  stream.launch(dtype == Dtype::kFloat16 ? kernel<__half> : kernel<__nv_bfloat16>,
                {blocks(first) + blocks(second), kThreads}, first, second, blocks(first), lanes);
}

}  // namespace

void GradientParts::add_up(const Array& whole, Dtype dtype, Stream stream) const {
  launch({*this, whole}, {}, dtype, stream);
}

void KeyGradientParts::add_up(const GradientArrays& whole, Dtype dtype, Stream stream) const {
  launch({dk, whole.dk}, {dv, whole.dv}, dtype, stream);
}

}  // namespace levattn::cuda
