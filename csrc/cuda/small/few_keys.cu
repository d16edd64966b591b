// The backward pass for up to 64 keys. A block holds those of one key head, and has only the warps
// that the lengths need. Its queries stream through, up to 64 of one head in a step.
//
// A warp first computes dq for 16 queries, and leaves their weights and the scores' gradient in
// shared memory. From those it then adds to dk and dv for 16 keys.
#include "cuda/ampere/block.cuh"
#include "cuda/ampere/differentiate.cuh"
#include "cuda/attention/gradient_parts.cuh"
#include "cuda/attention/key_parts.h"
#include "cuda/attention/own_stats.cuh"
#include "cuda/small/backward.cuh"
#include "cuda/small/spans.cuh"

namespace levattn::cuda::small {
namespace {

using namespace ampere;

constexpr int kMostWarps = kMostRows / kWarpRows;

LEVATTN_PORTABLE int steps_of(const Shape& s) {
  return ceil_div(s.q_len, kMostRows) * (s.heads / s.kv_heads);
}

// A few waves of blocks, each long enough to pay for its keys. None is left without a step.
int parts_of(const Shape& s) {
  constexpr int kLeastSteps = 4;
  checked_count(int64_t{s.q_len} * (s.heads / s.kv_heads), "queries for a key head");
  const int wanted = ceil_div(8 * kLargeGpu, checked_count(int64_t{s.batch} * s.kv_heads));
  return ceil_div(steps_of(s), std::max(ceil_div(steps_of(s), wanted), kLeastSteps));
}

// What one warp puts into shared memory.
template <int kSize>
struct Strip {
  Tile<kWarpRows, kSize> q, d_out, k, v;
  Square weights[kMostWarps], ds[kMostWarps];  // of its queries, by the keys' warp
};

template <int kSize, class Variant>
class Warp {
  using T = typename Variant::T;
  using Packed = PackedFragment<T, kWarpRows>;

 public:
  LEVATTN_INLINE Warp(const BackwardParams& params, const KeyGradientParts& parts)
      : p_(params),
        parts_(parts),
        strips_(&shared_memory<Strip<kSize>>()),
        warp_(warp_index()),
        own_(strips_[warp_]),
        keys_{int(blockIdx.x) / p_.k.heads / parts.dk.count, warp_ * kWarpRows,
              int(blockIdx.x) % p_.k.heads} {}

  LEVATTN_INLINE void run() {
    const int group = p_.q.heads / p_.k.heads, part = blockIdx.x / p_.k.heads % parts_.dk.count;
    const int steps = steps_of(p_.call.shape), each = ceil_div(steps, parts_.dk.count);
    const int first = part * each, end = min(first + each, steps);
    start_keys({first / group * kMostRows, ceil_div(end, group) * kMostRows});
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      take_step(step / group * kMostRows, keys_.head * group + step % group);
    }
    store_gradient<T>(parts_.dk.written(p_.gradients.dk, part), keys_, dk_[0], p_.call.scale);
    store_gradient<T>(parts_.dv.written(p_.gradients.dv, part), keys_, dv_[0],
                      p_.call.dropout_gain);
  }

 private:
  LEVATTN_INLINE void start_keys(Span queries) {
    mask_.care = p_.call.shifted_rows[keys_.batch] ? RowMask::kShifted : 0;
    const Hull seen = seen_keys(p_.call, keys_.batch, queries);
    load_tile<32>(own_.k, p_.k, keys_, seen.end);
    load_tile<32>(own_.v, p_.v, keys_, seen.end);
    dk_[0].clear();
    dv_[0].clear();
  }

  LEVATTN_INLINE void take_step(int first_query, int head) {
    const Origin queries{keys_.batch, first_query + warp_ * kWarpRows, head};
    __syncthreads();  // all warps have read the previous step's
    load_tile<32>(own_.q, p_.q, queries);
    load_tile<32>(own_.d_out, p_.d_out, queries);
    LEVATTN_UNROLLED(r, 2)
    mask_.span[r] = span_of(p_.call, keys_.batch, queries.own_row(r).position);
    const RowStats stats = compute_stats<T, kSize>(p_.call.shape, p_.arrays, queries);
    store_stats(stats, p_.call.shape, p_.arrays.stats, queries, padded_length(p_.q.length));
    await_loads();
    if (queries.position < p_.q.length) differentiate(queries, stats);
    __syncthreads();
    if (keys_.position < p_.k.length) add_to_keys(min(p_.q.length - first_query, kMostRows));
  }

  LEVATTN_INLINE void differentiate(Origin queries, const RowStats& stats) {
    const auto place = QueryPlace::of(queries.batch, queries.head, queries.own_row(0).position);
    Fragment<kSize> dq[1] = {};
#pragma unroll 1
    for (int n = 0; n * kWarpRows < p_.k.length; ++n) {
      Packed weights{}, ds[1] = {};
      if (mask_.reaches(n * kWarpRows, kWarpRows)) {
        const auto gradient = score_gradient<kWarpRows>(
            logits<Variant>(p_.call, p_.scale, mask_, {n * kWarpRows}, [&] { return place; }),
            stats, p_.arrays.query_factors);
        ampere::differentiate(gradient, own_.q, own_.d_out, strips_[n].k, strips_[n].v, weights,
                              ds[0]);
        add_weighted(dq, ds, strips_[n].k);
      }
      own_.weights[n].store(weights.x);
      own_.ds[n].store(ds[0].x);
    }
    store_gradient<T>(p_.gradients.dq, queries, dq[0], p_.call.scale);
  }

  LEVATTN_INLINE void add_to_keys(int queries) {
#pragma unroll 1
    for (int m = 0; m * kWarpRows < queries; ++m) {
      add_weighted<T>(dv_, strips_[m].weights[warp_].transposed(), strips_[m].d_out);
      add_weighted<T>(dk_, strips_[m].ds[warp_].transposed(), strips_[m].q);
    }
  }

  const BackwardParams& p_;
  const KeyGradientParts& parts_;
  Strip<kSize>* const strips_;
  const int warp_;
  Strip<kSize>& own_;
  const Origin keys_;
  RowMask mask_;
  Fragment<kSize> dk_[1], dv_[1];
};

template <int kSize, class Variant>
__global__ void __launch_bounds__(32 * kMostWarps, kSize == 64 ? 3 : 2)
    kernel(const __grid_constant__ BackwardParams params,
           const __grid_constant__ KeyGradientParts parts) {
  Warp<kSize, Variant>(params, parts).run();
}

template <int kSize>
void launch(const BackwardParams& params, const KeyGradientParts& parts, Stream stream) {
  static_assert(kMostWarps * sizeof(Strip<kSize>) <= kMaxSharedBytes);
  const Shape& s = params.call.shape;
  const int warps = ceil_div(std::max(std::min(s.q_len, kMostRows), s.kv_len), kWarpRows);
  const Grid grid{checked_count(int64_t{s.batch} * s.kv_heads * parts.dk.count), 32 * warps,
                  warps * int{sizeof(Strip<kSize>)}};
  with_element<Level::kGeneral>(params.call, [&]<class Variant>(Variant) {
    stream.launch(kernel<kSize, Unplanned<typename Variant::T>>, grid, params, parts);
  });
  parts.add_up(params.gradients, params.call.dtype, stream);
}

}  // namespace

size_t few_keys_bytes(const Shape& shape) {
  Carver carver(nullptr);
  KeyGradientParts(carver, shape, parts_of(shape));
  return carver.bytes();
}

void few_keys_backward(const BackwardParams& params, void* workspace, Stream stream) {
  const Shape& s = params.call.shape;
  Carver carver(workspace);
  const KeyGradientParts parts(carver, s, parts_of(s));
  (size_of(s) <= 64 ? launch<64> : launch<kLargestForFewKeys>)(params, parts, stream);
}

}  // namespace levattn::cuda::small
