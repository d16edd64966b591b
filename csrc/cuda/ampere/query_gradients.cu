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

struct Params : Gradients {
  SectionOrder order;
};

template <class Tiles>
struct Shared {
  typename Tiles::Queries q, d_out;
  typename Tiles::Keys k, v;  // one loads while the other is in use
  Span spans[Tiles::kRows];
};

template <class Tiles, class Variant>
__global__ void __launch_bounds__(Tiles::kThreads) kernel(const __grid_constant__ Params p) {
  using T = typename Variant::T;
  constexpr int kStack = Tiles::kStack, kKeys = Tiles::kKeys, kThreads = Tiles::kThreads;
  auto& shared = shared_memory<Shared<Tiles>>();
  const QueryRows<Tiles, Variant> rows(p.call, p.order, p.query_lists, shared.spans);
  const Origin block = rows.block;
  if (rows.keys.count > 0) {
    load_tile<kThreads>(shared.q, p.q, block);
    load_tile<kThreads>(shared.d_out, p.d_out, block);
    rows.load(shared.v, p.v, 0);
  }
  RowStats stats[kStack];
  Fragment<Tiles::kHeadSize> dq[kStack] = {};
  LEVATTN_UNROLLED(m, kStack) {
    stats[m] = RowStats::read(p.stats, p.call.shape, block.batch, block.head, rows.query(m));
  }
  const int shifted = p.call.shifted_rows[block.batch] * RowMask::kShifted;

  for (int i = 0; i < rows.keys.count; ++i) {
    const Stop tile = rows.tile(i);
    const bool reached = rows.reach(tile.position);
    Fragment<kKeys> s[kStack], dp[kStack];
    await_loads();
    rows.load(shared.k, p.k, i);
    if (reached) dots<T>(dp, left_operands(shared.d_out, rows.first_row), shared.v);
    await_loads();
    rows.load(shared.v, p.v, i + 1);
    if (!reached) continue;

    dots<T>(s, left_operands(shared.q, rows.first_row), shared.k);
    PackedFragment<T, kKeys> ds[kStack];
    for_each_index<kStack>([&](auto m) {
      RowMask mask = rows.mask(m, tile);
      mask.care |= shifted;
      score_gradient<kKeys>(rows.logits_of(p.call, p.scale, m, mask, tile), stats[m],
                            p.query_factors)
          .compute(s[m], dp[m], [] {});
      ds[m].pack(dp[m].x);
    });
    add_weighted(dq, ds, shared.k);
  }
  LEVATTN_UNROLLED(m, kStack)
  store_gradient<T>(p.dq, rows.fragment(m), dq[m], p.call.scale);
}

}  // namespace query_pass

TileLists carve_query_lists(Carver& carver, const Demand& demand) {
  using namespace query_pass;
  return with_first_fit<Size64, Size128, Size256>(
      demand.shape, [&](auto tiles) { return tiles.carve_lists(carver, demand); });
}

void launch_query_gradients(const Gradients& gradients, Stream stream) {
  using namespace query_pass;
  const Shape& s = gradients.call.shape;
  fill_tile_lists(gradients.call, gradients.query_lists, stream);
  with_first_fit<Size64, Size128, Size256>(s, [&]<class Tiles>(Tiles) {
    const Params params{gradients, query_order(s, Tiles::kRows)};
    with_variant(gradients.call, [&]<class Variant>(Variant) {
      launch_blocks<Shared<Tiles>>(kernel<Tiles, Variant>, Tiles::kThreads, params, stream);
    });
  });
}

}  // namespace levattn::cuda::ampere
