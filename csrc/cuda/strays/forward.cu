// The forward pass for the strays that the plan has set apart.
#include "cuda/attention/outputs.cuh"
#include "cuda/launch.h"
#include "cuda/strays/tiles.cuh"

namespace levattn::cuda::strays {
namespace {

using namespace ampere;

struct Params {
  Call call;
  Array q, k, v;
  Outputs outputs;
  LogitScale scale;
  int blocks;  // for each batch row
};

template <int kSize>
struct Shared {
  using Tiles = SquareTiles<kSize>;
  typename Tiles::Strip q[Tiles::kWarps];
  typename Tiles::Keys k, v;
};

// From the last keys to the first, for the reason that `ForwardArrays::out_rest` gives.
template <class Variant, int kSize>
LEVATTN_INLINE void attend(const Params& p, const SquareTiles<kSize>& tiles, int first_row) {
  using T = typename Variant::T;
  constexpr int kSide = SquareTiles<kSize>::kSide, kStep = SquareTiles<kSize>::kStep;
  auto& shared = shared_memory<Shared<kSize>>();
  const auto rows = tiles.rows_from(first_row);
  const Hull seen = tiles.seen_from(first_row);
  const Walk walk = Walk::over(seen, kSide);
  RunningSoftmax<T> softmax;
  softmax.clear();
  Fragment<kSize> out[1] = {};
  if (walk.count > 0) rows.load(shared.q[tiles.warp], p.q);
  for (int first = walk.first + (walk.count - 1) * kSide; first >= walk.first; first -= kSide) {
    tiles.load_keys(shared.k, shared.v, p.k, p.v, first, seen.end);
    await_loads();
#pragma unroll 1
    for (int step = kSide / kStep - 1; step >= 0; --step) {
      if (!rows.mask.reaches(first + step * kStep, kStep)) continue;
      Fragment<kStep> scores[1];
      dots<T>(scores, left_operands(shared.q[tiles.warp], 0), shared.k[step]);
      logits<Variant>(p.call, p.scale, rows.mask, {first + step * kStep}, [&] {
        return rows.place();
      }).compute(scores[0]);
      PackedFragment<T, kStep> weights[1];
      float correction[2];
      if (softmax.extend(scores[0], p.scale, weights[0], correction)) out[0].scale_rows(correction);
      add_weighted(out, weights, shared.v[step]);
    }
    __syncthreads();
  }
  p.outputs.store<T>(p.call, p.scale, rows.at, softmax, out[0]);
}

// Under a causal mask the last queries have the most work, so they go first.
template <int kSize, class Variant>
__global__ void __launch_bounds__(32 * SquareTiles<kSize>::kWarps)
    kernel(const __grid_constant__ Params p) {
  constexpr int kSide = SquareTiles<kSize>::kSide;
  const int batch = blockIdx.x / p.blocks, kv_heads = p.k.heads;
  const Row tokens(p.call, batch);
  const int items = ceil_div(tokens.queries() * (p.q.heads / kv_heads), kSide) * kv_heads;
  for (int item = items - 1 - blockIdx.x % p.blocks; item >= 0; item -= p.blocks) {
    attend<Variant>(p, SquareTiles<kSize>{p.call, batch, item % kv_heads, tokens},
                    item / kv_heads * kSide);
  }
}

}  // namespace

void forward(const Call& call, const ForwardArrays& arrays, Stream stream) {
  const Shape& s = call.shape;
  const Params params{.call = call,
                      .q = like_q(s, call.q),
                      .k = like_k(s, call.k),
                      .v = like_v(s, call.v),
                      .outputs = {s, arrays},
                      .scale = LogitScale::of(call),
                      .blocks = blocks_for_each_row(s)};
  with_instance(call, [&]<class Variant>(auto size, Variant) {
    const Grid grid{s.batch * params.blocks, 32 * SquareTiles<size>::kWarps, sizeof(Shared<size>)};
    stream.launch(kernel<size, Variant>, grid, params);
  });
}

}  // namespace levattn::cuda::strays
