// The backward pass for the strays that the plan has set apart. An item is a tile of keys and gives
// dk and dv, or a tile of queries and gives dq. Both compute the scores, so no sum leaves a block.
#include "cuda/ampere/differentiate.cuh"
#include "cuda/attention/backward_params.cuh"
#include "cuda/launch.h"
#include "cuda/strays/tiles.cuh"

namespace levattn::cuda::strays {
namespace {

using namespace ampere;

template <int kSize>
struct Shared {
  using Tiles = SquareTiles<kSize>;
  typename Tiles::Strip q[Tiles::kWarps], d_out[Tiles::kWarps];
  typename Tiles::Keys k, v;
  // By the queries' warp, and then the keys'.
  Square weights[Tiles::kWarps][Tiles::kWarps], ds[Tiles::kWarps][Tiles::kWarps];
};

// The items of one key head. Those for keys come first, as they take longer.
template <int kSize>
struct Items {
  // dk and dv of a larger head do not fit in registers, so an item has a part of their columns.
  static constexpr int kColumns = std::min(kSize, 128), kParts = kSize / kColumns;
  static constexpr int kSide = SquareTiles<kSize>::kSide;

  int of_keys, all;

  LEVATTN_INLINE Items(const Shape& s, int queries, int keys)
      : of_keys(ceil_div(keys, kSide) * kParts),
        all(of_keys + ceil_div(queries * (s.heads / s.kv_heads), kSide)) {}
};

template <int kSize, class Variant>
class Block {
  using T = typename Variant::T;
  using Tiles = SquareTiles<kSize>;
  using Rows = typename Tiles::Rows;
  static constexpr int kSide = Tiles::kSide, kStep = Tiles::kStep;
  using Packed = PackedFragment<T, kStep>;

 public:
  LEVATTN_INLINE Block(const BackwardParams& params, const Tiles& tiles)
      : p_(params), tiles_(tiles), shared_(shared_memory<Shared<kSize>>()), warp_(tiles.warp) {}

  LEVATTN_INLINE void for_queries(int first_row) {
    const Hull seen = tiles_.seen_from(first_row);
    start_rows(first_row);
    Fragment<kSize> dq[1] = {};
    for (int first_key = seen.begin; first_key < seen.end; first_key += kSide) {
      __syncthreads();  // all warps have read the previous keys
      tiles_.load_keys(shared_.k, shared_.v, p_.k, p_.v, first_key, seen.end);
      await_loads();
#pragma unroll 1
      for (int step = 0; step < kSide / kStep; ++step) {
        Packed weights, ds[1];
        if (differentiate(first_key, step, weights, ds[0])) add_weighted(dq, ds, shared_.k[step]);
      }
    }
    store_gradient<T>(p_.gradients.dq, rows_.at, dq[0], p_.call.scale);
  }

  LEVATTN_INLINE void for_keys(int first_key, int part) {
    constexpr int kColumns = Items<kSize>::kColumns;
    const Row& tokens = tiles_.tokens;
    const auto [queries, seen] =
        tokens.meeting({0, tokens.queries()}, {first_key, first_key + kSide});
    tiles_.load_keys(shared_.k, shared_.v, p_.k, p_.v, first_key, seen.end);
    Fragment<kColumns> dk[1] = {}, dv[1] = {};
    const int end = queries.end * tiles_.group;
    for (int row = queries.empty() ? end : queries.begin * tiles_.group; row < end; row += kSide) {
      __syncthreads();  // all warps have read the previous rows
      start_rows(row);
      await_loads();
#pragma unroll 1
      for (int step = 0; step < kSide / kStep; ++step) leave_squares(first_key, step);
      __syncthreads();
      LEVATTN_UNROLLED(m, Tiles::kWarps) {
        add_weighted<T>(dv, shared_.weights[m][warp_].transposed(),
                        shared_.d_out[m].template columns<kColumns>(part));
        add_weighted<T>(dk, shared_.ds[m][warp_].transposed(),
                        shared_.q[m].template columns<kColumns>(part));
      }
    }
    const Origin at[2] = {tiles_.own_key(first_key, 0), tiles_.own_key(first_key, 1)};
    store_gradient<T>(p_.gradients.dk, at, dk[0], p_.call.scale, part * kColumns);
    store_gradient<T>(p_.gradients.dv, at, dv[0], p_.call.dropout_gain, part * kColumns);
  }

 private:
  LEVATTN_INLINE void start_rows(int first_row) {
    rows_ = tiles_.rows_from(first_row);
    rows_.mask.care = p_.call.shifted_rows[tiles_.batch] ? RowMask::kShifted : 0;
    rows_.load(shared_.q[warp_], p_.q);
    rows_.load(shared_.d_out[warp_], p_.d_out);
    LEVATTN_UNROLLED(r, 2) {  // the family's pass has left them
      const auto [batch, query, head] = rows_.at[r];
      const float* lse =
          p_.arrays.stats + stats_offset(p_.call.shape, batch, head) + stats_place(query);
      stats_.lse_of[r] = lse[0], stats_.delta_of[r] = lse[padded_length(p_.q.length)];
    }
  }

  // For the warp's rows and one step of the tile's keys. It returns false if they see none.
  LEVATTN_INLINE bool differentiate(int first_key, int step, Packed& weights, Packed& ds) const {
    first_key += step * kStep;
    if (!rows_.mask.reaches(first_key, kStep)) return false;
    const auto gradient = score_gradient<kStep>(
        logits<Variant>(p_.call, p_.scale, rows_.mask, {first_key}, [&] { return rows_.place(); }),
        stats_, p_.arrays.query_factors);
    ampere::differentiate(gradient, shared_.q[warp_], shared_.d_out[warp_], shared_.k[step],
                          shared_.v[step], weights, ds);
    return true;
  }

  LEVATTN_INLINE void leave_squares(int first_key, int step) {
    constexpr int kSquares = kStep / kWarpRows;
    Packed weights{}, ds{};
    differentiate(first_key, step, weights, ds);
    LEVATTN_UNROLLED(n, kSquares) {
      shared_.weights[warp_][step * kSquares + n].store(weights.x + 4 * n);
      shared_.ds[warp_][step * kSquares + n].store(ds.x + 4 * n);
    }
  }

  const BackwardParams& p_;
  const Tiles& tiles_;
  Shared<kSize>& shared_;
  const int warp_;
  Rows rows_;
  RowStats stats_;
};

// `blocks` take each batch row. Under a causal mask the first keys and the last queries have the
// most work, so they go first.
template <int kSize, class Variant>
__global__ void __launch_bounds__(32 * SquareTiles<kSize>::kWarps, kSize == 64 ? 3 : 2)
    kernel(const __grid_constant__ BackwardParams p, int blocks) {
  const int batch = blockIdx.x % p.k.batch, kv_heads = p.k.heads;
  const Row tokens(p.call, batch);
  const Items<kSize> items(p.call.shape, tokens.queries(), tokens.keys());
  for (int index = blockIdx.x / p.k.batch; index < items.all * kv_heads; index += blocks) {
    const SquareTiles<kSize> tiles{p.call, batch, index % kv_heads, tokens};
    Block<kSize, Variant> block(p, tiles);
    if (const int item = index / kv_heads; item < items.of_keys) {
      block.for_keys(item / items.kParts * items.kSide, item % items.kParts);
    } else {
      block.for_queries((items.all - 1 - item) * items.kSide);
    }
    await_loads();  // an item that sees nothing has not waited for its own
  }
}

}  // namespace

void backward(const Call& call, const BackwardArrays& arrays, Stream stream) {
  const BackwardParams params(call, arrays);
  const Shape& s = call.shape;
  with_instance(params.call, [&]<class Variant>(auto size, Variant) {
    static_assert(sizeof(Shared<size>) <= kMaxSharedBytes);
    const int blocks = blocks_for_each_row(s);
    const Grid grid{s.batch * blocks, 32 * SquareTiles<size>::kWarps, sizeof(Shared<size>)};
    stream.launch(kernel<size, Variant>, grid, params, blocks);
  });
}

}  // namespace levattn::cuda::strays
