// The forward pass. Keys and values have one buffer each, and one loads while the other is in use.
// That leaves room for a second block on the SM, whose products fill the time of this one's
// softmax.
#include "cuda/ampere/product.cuh"
#include "cuda/ampere/query_rows.cuh"
#include "cuda/attention/dropout.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/launch.h"

namespace levattn::cuda::ampere {
namespace forward_pass {

struct Size64 : QueryTiling<QuerySizes{.size = 64, .warps = 4, .stack = 2, .keys = 64}> {};
struct Size128 : QueryTiling<QuerySizes{.size = 128, .warps = 4, .stack = 2, .keys = 64}> {};
struct Size256 : QueryTiling<QuerySizes{.size = 256, .warps = 8, .stack = 1, .keys = 32}> {};

struct Params {
  Call call;
  Array q, k, v, out;
  ForwardArrays arrays;
  LogitScale scale;
  SectionOrder order;
};

template <class Tiles>
struct Shared {
  typename Tiles::Queries q;
  typename Tiles::Keys k, v;
};

template <class Tiles, class Variant>
class Block {
  using T = typename Variant::T;
  static constexpr int kStack = Tiles::kStack, kKeys = Tiles::kKeys, kThreads = Tiles::kThreads;

 public:
  LEVATTN_INLINE explicit Block(const Params& params) : p_(params), rows_(p_.call, p_.order) {}

  LEVATTN_INLINE void run() {
    auto& shared = shared_memory<Shared<Tiles>>();
    LEVATTN_UNROLLED(m, kStack) softmax_[m].clear(), out_[m].clear();
    if (!rows_.keys.empty()) {
      load_tile<kThreads>(shared.q, p_.q, rows_.block);
      load_tile<kThreads>(shared.k, p_.k, rows_.keys_from(rows_.keys.begin));
    }
    for (int key = rows_.keys.begin; key < rows_.keys.end; key += kKeys) {
      const bool reached = rows_.reach(key);
      Fragment<kKeys> scores[kStack];
      await_loads();
      load_tile<kThreads>(shared.v, p_.v, rows_.keys_from(key));
      if (reached) dots<T>(scores, left_operands(shared.q, rows_.first_row), shared.k);
      await_loads();
      if (key + kKeys < rows_.keys.end) {
        load_tile<kThreads>(shared.k, p_.k, rows_.keys_from(key + kKeys));
      }
      if (reached) {
        PackedFragment<T, kKeys> weights[kStack];
        LEVATTN_UNROLLED(m, kStack) weigh(m, key, scores[m], weights[m]);
        add_weighted(out_, weights, shared.v);
      }
    }
    LEVATTN_UNROLLED(m, kStack) store(m);
  }

 private:
  // There are no registers to keep the scores for a second try, so `try_extend` is of no use.
  LEVATTN_INLINE void weigh(int m, int key, Fragment<kKeys>& scores,
                            PackedFragment<T, kKeys>& weights) {
    const Call& call = p_.call;
    if (Variant::kExtras && p_.scale.capped()) p_.scale.cap(scores);
    rows_.masks[m].apply(scores, key, [&] {
      return RowIds::of_queries(call, rows_.block.batch, rows_.query(m), rows_.query(m) + 8);
    });
    float correction[2];
    if (softmax_[m].extend(scores, p_.scale.to_logit, weights, correction)) {
      out_[m].scale_rows(correction);
    }
    if (Variant::kExtras && call.dropout_seeds) {
      const Dropout dropout(call, rows_.block.batch, rows_.block.head);
      LEVATTN_UNROLLED(r, 2) dropout.apply(weights, r, rows_.query(m) + 8 * r, key);
    }
  }

  LEVATTN_INLINE void store(int m) {
    const Shape& shape = p_.call.shape;
    const int64_t head = int64_t{rows_.block.batch} * shape.heads + rows_.block.head;
    const float sink = p_.arrays.sinks ? p_.arrays.sinks[head] * kLog2E : -INFINITY;
    float gain[2];
    LEVATTN_UNROLLED(r, 2) {
      const auto row = softmax_[m].finish(r, sink);
      const int query = rows_.query(m) + 8 * r;
      if (lane_index() % 4 == 0 && query < shape.q_len) {
        p_.arrays.lse[head * shape.q_len + query] = row.lse;
      }
      gain[r] = row.gain * p_.call.dropout_gain;
    }
    out_[m].scale_rows(gain);
    store_rows<T>(p_.out, rows_.fragment(m), out_[m], 1.f);
  }

  const Params& p_;
  const QueryRows<Tiles> rows_;
  RunningSoftmax<T> softmax_[kStack];
  Fragment<Tiles::kValueSize> out_[kStack];
};

template <class Tiles, class Variant>
__global__ void __launch_bounds__(Tiles::kThreads) kernel(const __grid_constant__ Params params) {
  Block<Tiles, Variant>(params).run();
}

}  // namespace forward_pass

void forward(const Call& call, const ForwardArrays& arrays, cudaStream_t stream) {
  using namespace forward_pass;
  const Shape& s = call.shape;
  with_first_fit<Size64, Size128, Size256>(s, [&]<class Tiles>(Tiles) {
    const Params params{.call = call,
                        .q = like_q(s, call.q),
                        .k = like_k(s, call.k),
                        .v = like_v(s, call.v),
                        .out = like_out(s, arrays.out),
                        .arrays = arrays,
                        .scale = LogitScale::of(call),
                        .order = query_order(s, Tiles::kRows)};
    with_variant(call, [&]<class Variant>(Variant) {
      launch_blocks<Shared<Tiles>>(kernel<Tiles, Variant>, Tiles::kThreads, params, stream);
    });
  });
}

}  // namespace levattn::cuda::ampere
