// The forward pass. Keys and values have one buffer each, and one loads while the other is in use.
// That leaves room for a second block on the SM, whose products fill the time of this one's
// softmax.
#include <cstdlib>

#include "cuda/ampere/product.cuh"
#include "cuda/ampere/query_rows.cuh"
#include "cuda/attention/dropout.cuh"
#include "cuda/attention/key_parts.h"
#include "cuda/attention/softmax.cuh"
#include "cuda/launch.h"

namespace levattn::cuda::ampere {
namespace forward_pass {

struct Size64 : QueryTiling<QuerySizes{.size = 64, .warps = 4, .stack = 2, .keys = 64}> {};
struct Size128 : QueryTiling<QuerySizes{.size = 128, .warps = 4, .stack = 2, .keys = 64}> {};
// For sm_86, sm_89 and sm_12x, whose SMs have room for two blocks of this and for one of the last.
struct Lean128 : QueryTiling<QuerySizes{.size = 128, .warps = 4, .stack = 2, .keys = 32}> {};
struct Size256 : QueryTiling<QuerySizes{.size = 256, .warps = 8, .stack = 1, .keys = 32}> {};

struct Params {
  Call call;
  Array q, k, v, out, out_rest;
  ForwardArrays arrays;
  LogitScale scale;
  SectionOrder order;
  TileLists lists;
  int part_bits;  // see key_parts.h
};

template <class Tiles>
struct Shared {
  typename Tiles::Queries q;
  typename Tiles::Keys k, v;
  Span spans[Tiles::kRows];
};

template <class Tiles, class Variant>
class Block {
  using T = typename Variant::T;
  static constexpr int kStack = Tiles::kStack, kKeys = Tiles::kKeys, kThreads = Tiles::kThreads;

 public:
  LEVATTN_INLINE explicit Block(const Params& params)
      : p_(params),
        rows_(p_.call, p_.order, p_.lists, shared_memory<Shared<Tiles>>().spans, p_.out_rest.data,
              p_.part_bits) {}

  LEVATTN_INLINE void run() {
    auto& shared = shared_memory<Shared<Tiles>>();
    LEVATTN_UNROLLED(m, kStack) softmax_[m].clear(), out_[m].clear();
    if (rows_.keys.count > 0) load_tile<kThreads>(shared.q, p_.q, rows_.block);
    rows_.load(shared.k, p_.k, 0);
    for (int i = 0; i < rows_.keys.count; ++i) {
      const Stop tile = rows_.tile(i);
      const bool reached = rows_.reach(tile.position);
      Fragment<kKeys> scores[kStack];
      await_loads();
      rows_.load(shared.v, p_.v, i);
      if (reached) dots<T>(scores, left_operands(shared.q, rows_.first_row), shared.k);
      await_loads();
      rows_.load(shared.k, p_.k, i + 1);
      if (reached) {
        PackedFragment<T, kKeys> weights[kStack];
        for_each_index<kStack>([&](auto m) { weigh(m, tile, scores[m], weights[m]); });
        add_weighted(out_, weights, shared.v);
      }
    }
    LEVATTN_UNROLLED(m, kStack) store(m);
  }

 private:
  LEVATTN_INLINE void weigh(int m, Stop tile, Fragment<kKeys>& scores,
                            PackedFragment<T, kKeys>& weights) {
    const Call& call = p_.call;
    const RowMask mask = rows_.mask(m, tile);
    // A dense mask or a bias is loaded all at once, and size 128 has registers for only half.
    constexpr int kPart = Variant::kGeneral && Tiles::kHeadSize == 128 ? 32 : kKeys;
    for_each_index<kKeys / kPart>([&](auto i) {
      const Stop part{tile.position + i * kPart, tile.partial};
      rows_.logits_of(call, p_.scale, m, mask, part).compute(scores.template part<kPart>(i));
    });
    float correction[2];
    softmax_[m].extend(scores, p_.scale, weights, correction);
    out_[m].scale_rows(correction);  // even by 1: a branch costs more, and a register
    if (Variant::kExtras && call.dropout_seeds) {
      const Dropout dropout(call, rows_.block.batch, rows_.block.head);
      LEVATTN_UNROLLED(r, 2) dropout.apply(weights, r, rows_.query(m) + 8 * r, tile.position);
    }
  }

  LEVATTN_INLINE void store(int m) {
    const Shape& shape = p_.call.shape;
    Origin at = rows_.fragment(m);
    at.batch = at.batch << p_.part_bits | (blockIdx.x & ((1 << p_.part_bits) - 1));
    const int64_t head = int64_t{at.batch} * shape.heads + at.head;
    const float sink = p_.arrays.sinks ? p_.arrays.sinks[head] * kLog2E : -INFINITY;
    float gain[2];
    LEVATTN_UNROLLED(r, 2) {
      const auto row = softmax_[m].finish(r, sink, p_.scale);
      const int query = rows_.query(m) + 8 * r;
      if (lane_index() % 4 == 0 && query < shape.q_len) {
        row.store(p_.arrays, p_.scale, at.batch, head * shape.q_len + query);
      }
      gain[r] = row.gain * p_.call.dropout_gain;
    }
    out_[m].scale_rows(gain);
    store_rows<T>(p_.out, at, out_[m], 1.f);
    if (!p_.out_rest.data) return;
    keep_remainder<T>(out_[m]);
    store_rows<__nv_bfloat16>(p_.out_rest, at, out_[m], 1.f);
  }

  const Params& p_;
  const QueryRows<Tiles, Variant> rows_;
  RunningSoftmax<T> softmax_[kStack];
  Fragment<Tiles::kValueSize> out_[kStack];
};

template <class Tiles, class Variant>
__global__ void __launch_bounds__(Tiles::kThreads) kernel(const __grid_constant__ Params params) {
  Block<Tiles, Variant>(params).run();
}

// LEVATTN_LEAN_TILES lets a test run those tiles on any GPU.
bool needs_lean_tiles() {
  constexpr int kTwoBlocks = 2 * (sizeof(Shared<Size128>) + 1024), kSmallestSm = 100 * 1024;
  static_assert(2 * (sizeof(Shared<Lean128>) + 1024) <= kSmallestSm, "CUDA keeps 1 KiB a block");
  return device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) < kTwoBlocks ||
         std::getenv("LEVATTN_LEAN_TILES");
}

struct Workspace {
  Carver carver;
  KeyParts parts;
  TileLists lists;

  template <class Tiles>
  Workspace(Tiles, const Demand& demand, void* memory)
      : carver(memory),
        parts(carver, demand.shape,
              KeyParts::bits_for(demand.shape, query_order(demand.shape, Tiles::kRows).count(),
                                 2 * kLargeGpu)),
        lists(Tiles::carve_lists(carver, demand)) {}
};

}  // namespace forward_pass

size_t forward_bytes(const Demand& demand) {
  using namespace forward_pass;
  // Either tiling may need more: the lean one has longer lists, and so gives them up sooner.
  const auto bytes = [&](auto tiles) { return Workspace(tiles, demand, nullptr).carver.bytes(); };
  return std::max(with_first_fit<Size64, Lean128, Size256>(demand.shape, bytes),
                  with_first_fit<Size64, Size128, Size256>(demand.shape, bytes));
}

void forward(const Call& call, const ForwardArrays& whole, void* workspace, Stream stream) {
  using namespace forward_pass;
  const Shape& s = call.shape;
  clear_shifted_rows(call, whole, stream);
  const auto launch = [&]<class Tiles>(Tiles tiles) {
    const Workspace work(tiles, demand_of(call), workspace);
    const ForwardArrays& arrays = work.parts.written(whole);
    const Params params{.call = call,
                        .q = like_q(s, call.q),
                        .k = like_k(s, call.k),
                        .v = like_v(s, call.v),
                        .out = like_out(work.parts.written(s), arrays.out),
                        .out_rest = like_out(work.parts.written(s), arrays.out_rest),
                        .arrays = arrays,
                        .scale = LogitScale::of(call),
                        .order = query_order(s, Tiles::kRows),
                        .lists = work.lists,
                        .part_bits = work.parts.bits};
    fill_tile_lists(call, params.lists, stream);
    with_variant(call, [&]<class Variant>(Variant) {
      // At size 128, ptxas spills in a plain kernel and not between the branches of the extras.
      constexpr bool kRaised = std::is_same_v<Tiles, Size128> && !Variant::kExtras;
      using Instance = std::conditional_t<kRaised, WithExtras<typename Variant::T>, Variant>;
      launch_blocks<Shared<Tiles>>(kernel<Tiles, Instance>, Tiles::kThreads, params, stream,
                                   params.part_bits);
    });
    work.parts.merge(call, whole, stream);
  };
  if (needs_lean_tiles()) return with_first_fit<Size64, Lean128, Size256>(s, launch);
  with_first_fit<Size64, Size128, Size256>(s, launch);
}

}  // namespace levattn::cuda::ampere
