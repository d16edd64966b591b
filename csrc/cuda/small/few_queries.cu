// The backward pass for a few queries on many keys, whose time goes on reading k and v and writing
// their gradients. A block holds all the queries of one key head, as rows that run over
// the group's heads first, and streams a part of the keys.
//
// Of each chunk a warp takes 16 keys, and finishes their dk and dv. It leaves the scores' gradient
// in shared memory, from which it then adds to dq for a strip of 16 rows.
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

constexpr int kWarps = kMostRows / kWarpRows, kChunkKeys = kWarps * kWarpRows;

struct Cut {
  int strips;
  GradientParts parts;

  Cut(Carver& carver, const Shape& s)
      : strips(ceil_div(s.q_len * (s.heads / s.kv_heads), kWarpRows)) {
    // A few waves of blocks, each long enough to pay for its queries.
    const int wanted =
        ceil_div<int64_t>(8 * kLargeGpu, checked_count(int64_t{s.batch} * s.kv_heads));
    parts = {carver, like_q(s, nullptr),
             std::max(std::min(wanted, s.kv_len / (2 * strips * kChunkKeys)), 1)};
  }
};

struct Row {
  int query, head;
  Span span;
  float lse, delta;
};

template <int kSize>
struct Shared {
  using Rows = Tile<kWarpRows, kSize>;
  struct Strip {
    Rows q, d_out;
    Square weights[kWarps], ds[kWarps];  // by the keys' warp
  };

  static constexpr int kStrips = most_rows(kSize) / kWarpRows;
  // dq still needs the keys when the next ones could load.
  static constexpr int kKeyStages = kSize <= 128 ? 2 : 1;

  Rows k[kKeyStages][kWarps], v[kWarps];
  Row rows[kMostRows];
  Strip strips[kStrips];  // only those in use have memory
};

template <int kSize, class Variant>
class Warp {
  using T = typename Variant::T;
  using Strip = typename Shared<kSize>::Strip;
  static constexpr int kStages = Shared<kSize>::kKeyStages;

 public:
  // Neighbouring blocks read neighbouring key heads, which lie side by side.
  LEVATTN_INLINE Warp(const BackwardParams& params, const Cut& cut)
      : p_(params),
        cut_(cut),
        shared_(shared_memory<Shared<kSize>>()),
        warp_(warp_index()),
        kv_head_(blockIdx.x % p_.k.heads),
        part_(blockIdx.x / p_.k.heads % cut.parts.count),
        batch_(blockIdx.x / p_.k.heads / cut.parts.count) {}

  LEVATTN_INLINE void run() {
    const int64_t chunks = ceil_div(p_.k.length, kChunkKeys);
    const int first = chunks * part_ / cut_.parts.count,
              end = chunks * (part_ + 1) / cut_.parts.count;
    const int key_end = seen_keys(p_.call, batch_, {0, kMostRows}).end;
    load_tile<32>(shared_.k[first % kStages][warp_], p_.k, own_keys(first), key_end);
    load_tile<32>(shared_.v[warp_], p_.v, own_keys(first), key_end);
    if (has_strip()) start_strip();
    Fragment<kSize> dq[1] = {};
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk) {
      const Origin keys = own_keys(chunk);
      const auto& k = shared_.k[chunk % kStages];
      const auto load_next = [&](auto& tiles, const Array& array) {
        if (chunk + 1 < end) load_tile<32>(tiles[warp_], array, own_keys(chunk + 1), key_end);
      };
      await_loads();
      if (kStages > 1) load_next(shared_.k[(chunk + 1) % kStages], p_.k);
#pragma unroll 1
      for (int m = 0; m < cut_.strips; ++m) differentiate(m, k[warp_], keys.position);
      __syncthreads();
      load_next(shared_.v, p_.v);
      LEVATTN_UNROLLED(n, kWarps) {
        if (has_strip()) add_weighted<T>(dq, shared_.strips[warp_].ds[n].as_stored(), k[n]);
      }
      if (kStages == 1) __syncthreads(), load_next(shared_.k[0], p_.k);
      finish_keys(p_.gradients.dv, keys, &Strip::weights, &Strip::d_out, p_.call.dropout_gain);
      finish_keys(p_.gradients.dk, keys, &Strip::ds, &Strip::q, p_.call.scale);
    }
    if (has_strip()) store_queries(dq[0]);
  }

 private:
  LEVATTN_INLINE bool has_strip() const { return warp_ < cut_.strips; }
  LEVATTN_INLINE Origin own_keys(int chunk) const {
    return {batch_, chunk * kChunkKeys + warp_ * kWarpRows, kv_head_};
  }
  // A row of the warp's strip.
  LEVATTN_INLINE Origin query_at(int row) const {
    const int group = p_.q.heads / p_.k.heads;
    row += warp_ * kWarpRows;
    return {batch_, row / group, kv_head_ * group + row % group};
  }

  LEVATTN_INLINE void start_strip() {
    const Origin at[2] = {query_at(fragment_row(0)), query_at(fragment_row(1))};
    LEVATTN_UNROLLED(r, 2) {
      load_row(shared_.strips[warp_].q, fragment_row(r), p_.q, at[r]);
      load_row(shared_.strips[warp_].d_out, fragment_row(r), p_.d_out, at[r]);
    }
    const Shape& shape = p_.call.shape;
    const RowStats stats = compute_stats<T, kSize>(shape, p_.arrays, at);
    LEVATTN_UNROLLED(r, 2) {
      const auto [batch, query, head] = at[r];
      if (lane_index() % 4 != r) continue;
      shared_.rows[warp_ * kWarpRows + fragment_row(r)] = {
          query, head, span_of(p_.call, batch, query), stats.lse_of[r], stats.delta_of[r]};
      if (part_ == 0 && query < shape.q_len) {
        store_stats(shape, p_.arrays.stats, at[r], stats.lse_of[r], stats.delta_of[r]);
      }
    }
  }

  // For strip `m` and the warp's keys.
  LEVATTN_INLINE void differentiate(int m, const Tile<kWarpRows, kSize>& k, int first_key) {
    Strip& strip = shared_.strips[m];
    const Row upper = shared_.rows[m * kWarpRows + fragment_row(0)];
    const Row lower = shared_.rows[m * kWarpRows + fragment_row(1)];
    const RowMask mask{{upper.span, lower.span}, care_};
    PackedFragment<T, kWarpRows> weights{}, ds{};
    if (mask.reaches(first_key, kWarpRows)) {
      const QueryPlace place{batch_, {upper.head, lower.head}, {upper.query, lower.query}};
      const auto gradient = score_gradient<kWarpRows>(
          logits<Variant>(p_.call, p_.scale, mask, {first_key}, [&] { return place; }),
          RowStats{{upper.lse, lower.lse}, {upper.delta, lower.delta}}, p_.arrays.query_factors);
      ampere::differentiate(gradient, strip.q, strip.d_out, k, shared_.v[warp_], weights, ds);
    }
    strip.weights[warp_].store(weights.x);
    strip.ds[warp_].store(ds.x);
  }

  // Stores the sum over the strips of squares^T . rows. A panel at a time leaves dq its registers.
  template <class Squares, class Rows>
  LEVATTN_INLINE void finish_keys(const Array& array, Origin keys, Squares Strip::* squares,
                                  Rows Strip::* rows, float factor) const {
#pragma unroll 1
    for (int panel = 0; panel < Rows::kPanels; ++panel) {
      Fragment<kPanelColumns> sum[1] = {};
#pragma unroll 1
      for (int m = 0; m < cut_.strips; ++m) {
        const Strip& strip = shared_.strips[m];
        add_weighted<T>(sum, (strip.*squares)[warp_].transposed(),
                        (strip.*rows).template columns<kPanelColumns>(panel));
      }
      store_gradient<T>(array, keys, sum[0], factor, panel * kPanelColumns);
    }
  }

  LEVATTN_INLINE void store_queries(Fragment<kSize>& dq) const {
    const Origin at[2] = {query_at(fragment_row(0)), query_at(fragment_row(1))};
    store_gradient<T>(cut_.parts.written(p_.gradients.dq, part_), at, dq, p_.call.scale);
  }

  const BackwardParams& p_;
  const Cut& cut_;
  Shared<kSize>& shared_;
  const int warp_, kv_head_, part_, batch_;
  const int care_ = p_.call.shifted_rows[batch_] ? RowMask::kShifted : 0;
};

template <int kSize, class Variant>
__global__ void __launch_bounds__(32 * kWarps, kSize == 64    ? 4
                                               : kSize == 128 ? 3
                                                              : 2)
    kernel(const __grid_constant__ BackwardParams params, const __grid_constant__ Cut cut) {
  Warp<kSize, Variant>(params, cut).run();
}

template <int kSize, class Variant>
void launch(const BackwardParams& params, const Cut& cut, Stream stream) {
  using Memory = Shared<kSize>;
  static_assert(sizeof(Memory) <= kMaxSharedBytes);
  const Shape& s = params.call.shape;
  const int bytes =
      sizeof(Memory) - (Memory::kStrips - cut.strips) * sizeof(typename Memory::Strip);
  const int blocks = checked_count(int64_t{s.batch} * s.kv_heads * cut.parts.count);
  stream.launch(kernel<kSize, Variant>, {blocks, 32 * kWarps, bytes}, params, cut);
  cut.parts.add_up(params.gradients.dq, params.call.dtype, stream);
}

}  // namespace

size_t few_queries_bytes(const Shape& shape) {
  Carver carver(nullptr);
  Cut(carver, shape);
  return carver.bytes();
}

void few_queries_backward(const BackwardParams& params, void* workspace, Stream stream) {
  Carver carver(workspace);
  const Cut cut(carver, params.call.shape);
  with_element<Level::kGeneral>(params.call, [&]<class Variant>(Variant) {
    with_size(params.call.shape, [&](auto size) {
      launch<size, Unplanned<typename Variant::T>>(params, cut, stream);
    });
  });
}

}  // namespace levattn::cuda::small
