// Chooses between the two forms of the backward pass, and runs the passes around them.
//
// The faster form adds up dq with atomics, and dk and dv too if several blocks share a group. The
// other gives a block the whole group and leaves dq to a kernel of its own. That one is
// deterministic, and the only one with room for head sizes above 128.
#include "cuda/ampere/gradients.cuh"
#include "cuda/attention/query_stats.cuh"
#include "cuda/attention/variants.cuh"
#include "cuda/launch.h"
#include "cuda/primitives/carver.h"
#include "cuda/primitives/section_order.h"

namespace levattn::cuda::ampere {
namespace {

constexpr int kRoundingWarps = 8;

// A warp takes 16 rows of one head.
template <class T>
__global__ void __launch_bounds__(32 * kRoundingWarps)
    round_sums(FloatSums sums, Array result, float factor) {
  const int64_t strip = int64_t{blockIdx.x} * kRoundingWarps + warp_index();
  const int64_t head = strip / sums.rows;
  const Origin at{static_cast<int>(head / sums.heads), static_cast<int>(strip % sums.rows * 16),
                  static_cast<int>(head % sums.heads)};
  if (at.batch >= result.batch) return;
  const float* in = sums.data + strip * sums.columns * FloatSums::kSquare + lane_index();
  for (int first = 0; first < sums.columns; first += 4) {
    Fragment<64> rows;
    LEVATTN_UNROLLED(i, rows.kSize) {
      rows.x[i] = first + i / 8 < sums.columns ? in[first * FloatSums::kSquare + 32 * i] : 0.f;
    }
    store_gradient<T>(result, at, rows, factor, 16 * first);
  }
}

template <class T>
void launch_rounding(const FloatSums& sums, const Array& result, float factor, Stream stream) {
  if (!sums.data) return;
  const int64_t strips = int64_t{result.batch} * sums.heads * sums.rows;
  stream.launch(round_sums<T>,
                {checked_count(ceil_div(strips, kRoundingWarps)), 32 * kRoundingWarps}, sums,
                result, factor);
}

// The more heads a block takes, the fewer atomics dk and dv need, and with the whole group none.
// But its queries must stay in L2, and there must be blocks enough to even out their lengths.
int fastest_block_heads(const Shape& s) {
  constexpr int kLeastBlocks = 2048;  // about 16 for each SM of a large GPU
  const int64_t one_head_blocks = int64_t{s.batch} * s.heads * ceil_div(s.kv_len, kBlockKeys);
  const int group = s.heads / s.kv_heads;
  const int64_t most = std::min(kCacheBytes / streamed_bytes(s), one_head_blocks / kLeastBlocks);
  int heads = std::clamp<int64_t>(most, 1, group);
  while (group % heads) --heads;
  return heads;
}

// Chooses the form, and gives sums to the gradients that need them.
void carve_sums(Carver& carver, const Demand& demand, Gradients& gradients) {
  const Shape& s = demand.shape;
  const auto take = [&](const Array& array) {
    FloatSums sums = FloatSums::like(array);
    sums.data = carver.take<float>(sums.floats(s.batch));
    return sums;
  };
  const int group = s.heads / s.kv_heads;
  gradients.block_heads = group;
  if (demand.deterministic || s.head_size > 128 || s.value_size > 128) return;
  gradients.block_heads = fastest_block_heads(s);
  gradients.dq_sums = take(like_q(s, nullptr));
  if (gradients.block_heads < group) {
    gradients.dk_sums = take(like_k(s, nullptr));
    gradients.dv_sums = take(like_v(s, nullptr));
  }
}

// Returns the bytes of the sums, which come first.
size_t carve(Carver& carver, const Demand& demand, Gradients& gradients) {
  carve_sums(carver, demand, gradients);
  const size_t sum_bytes = carver.bytes();
  gradients.key_lists = carve_key_lists(carver, demand);
  if (sum_bytes == 0) gradients.query_lists = carve_query_lists(carver, demand);
  return sum_bytes;
}

}  // namespace

size_t backward_bytes(const Demand& demand) {
  Carver carver(nullptr);
  Gradients unused;
  carve(carver, demand, unused);
  return carver.bytes();
}

void backward(const Call& call, const BackwardArrays& arrays, const Demand& demand, void* workspace,
              Stream stream) {
  const Shape& s = call.shape;
  const auto [dq, dk, dv] = GradientArrays(call, arrays);
  Gradients b{.call = call,
              .q = like_q(s, call.q),
              .k = like_k(s, call.k),
              .v = like_v(s, call.v),
              .d_out = like_out(s, arrays.d_out),
              .dq = dq,
              .dk = dk,
              .dv = dv,
              .stats = arrays.stats,
              .query_factors = arrays.query_factors,
              .scale = LogitScale::of(call)};
  Carver carver(workspace);
  if (const size_t bytes = carve(carver, demand, b)) {
    stream.clear(workspace, bytes);
  }
  with_variant(call, [&]<class Variant>(Variant) {
    using T = typename Variant::T;
    launch_query_stats<T>(s, arrays, stream);
    launch_key_gradients(b, stream);
    if (!b.dq_sums.data) launch_query_gradients(b, stream);
    launch_rounding<T>(b.dq_sums, b.dq, call.scale, stream);
    launch_rounding<T>(b.dk_sums, b.dk, call.scale, stream);
    launch_rounding<T>(b.dv_sums, b.dv, call.dropout_gain, stream);
  });
}

}  // namespace levattn::cuda::ampere
