// The backward kernel in which a block owns a tile of queries. It repeats two of the products of
// the key kernel, and in return needs no atomics and no room beside dk and dv.
#include "cuda/ampere/gradients.cuh"
#include "cuda/ampere/product.cuh"
#include "cuda/ampere/query_rows.cuh"
#include "cuda/attention/score_gradient.cuh"

namespace levattn::cuda::ampere {
namespace query_pass {

struct Size64 : QueryTiling<QuerySizes{.size = 64, .warps = 4, .stack = 2, .keys = 32}> {};
struct Size128 : QueryTiling<QuerySizes{.size = 128, .warps = 4, .stack = 2, .keys = 32}> {};
struct Size256 : QueryTiling<QuerySizes{.size = 256, .warps = 4, .stack = 1, .keys = 32}> {};

struct Params : Backward {
  SectionOrder order;
};

template <class Tiles>
struct Shared {
  typename Tiles::Queries q, d_out;
  typename Tiles::Keys k, v;  // one loads while the other is in use
};

template <class Tiles, class Variant>
__global__ void __launch_bounds__(Tiles::kThreads) kernel(const __grid_constant__ Params p) {
  using T = typename Variant::T;
  constexpr int kStack = Tiles::kStack, kKeys = Tiles::kKeys, kThreads = Tiles::kThreads;
  auto& shared = shared_memory<Shared<Tiles>>();
  const QueryRows<Tiles> rows(p.call, p.order);
  const Origin block = rows.block;
  if (!rows.keys.empty()) {
    load_tile<kThreads>(shared.q, p.q, block);
    load_tile<kThreads>(shared.d_out, p.d_out, block);
    load_tile<kThreads>(shared.v, p.v, rows.keys_from(rows.keys.begin));
  }
  RowStats stats[kStack];
  Fragment<Tiles::kHeadSize> dq[kStack] = {};
  LEVATTN_UNROLLED(m, kStack) {
    stats[m] = RowStats::read(p.stats, p.call.shape, block.batch, block.head, rows.query(m));
  }

  for (int key = rows.keys.begin; key < rows.keys.end; key += kKeys) {
    const bool reached = rows.reach(key);
    Fragment<kKeys> s[kStack], dp[kStack];
    await_loads();
    load_tile<kThreads>(shared.k, p.k, rows.keys_from(key));
    if (reached) dots<T>(dp, left_operands(shared.d_out, rows.first_row), shared.v);
    await_loads();
    if (key + kKeys < rows.keys.end)
      load_tile<kThreads>(shared.v, p.v, rows.keys_from(key + kKeys));
    if (!reached) continue;

    dots<T>(s, left_operands(shared.q, rows.first_row), shared.k);
    PackedFragment<T, kKeys> ds[kStack];
    const auto differentiate = [&]<int m>(std::integral_constant<int, m>) {
      const auto place = [&] { return TilePlace<true>{block.batch, block.head, rows.query(m)}; };
      score_gradient<Variant::kExtras>(p.call, p.scale, rows.masks[m], key, place, stats[m])
          .compute(s[m], dp[m], [] {});
      ds[m].pack(dp[m].x);
    };
    // Spelt out, because the compiler will not unroll a loop over this.
    static_assert(kStack <= 2);
    differentiate(std::integral_constant<int, 0>{});
    if constexpr (kStack == 2) differentiate(std::integral_constant<int, 1>{});
    add_weighted(dq, ds, shared.k);
  }
  LEVATTN_UNROLLED(m, kStack) store_rows<T>(p.dq, rows.fragment(m), dq[m], p.call.scale);
}

}  // namespace query_pass

void launch_query_gradients(const Backward& backward, cudaStream_t stream) {
  using namespace query_pass;
  const Shape& s = backward.call.shape;
  with_first_fit<Size64, Size128, Size256>(s, [&]<class Tiles>(Tiles) {
    const Params params{backward, query_order(s, Tiles::kRows)};
    with_variant(backward.call, [&]<class Variant>(Variant) {
      launch_blocks<Shared<Tiles>>(kernel<Tiles, Variant>, Tiles::kThreads, params, stream);
    });
  });
}

}  // namespace levattn::cuda::ampere
