// The backward kernel in which a block owns 128 keys, and each warp 16 of them. Scores are computed
// with the keys as rows, so the weights and their gradient stay in registers for dk and dv. Only ds
// goes through shared memory, for dq, which is computed a step late so that a step needs one
// barrier.
#include "cuda/ampere/block.cuh"
#include "cuda/ampere/gradients.cuh"
#include "cuda/ampere/product.cuh"
#include "cuda/attention/score_gradient.cuh"

namespace levattn::cuda::ampere {
namespace key_pass {

constexpr int kKeys = kBlockKeys, kWarps = kKeys / kWarpRows, kThreads = 32 * kWarps;

enum class Results { kAll, kDkAlone, kDvAlone };

template <int kSize, Results kResults>
struct Tiling {
  static constexpr int kHeadSize = kSize, kValueSize = kSize;
  static constexpr int kQueries = 4096 / kSize;  // a dq tile is four squares of 32 x 32
  static constexpr bool kDk = kResults != Results::kDvAlone;
  static constexpr bool kDv = kResults != Results::kDkAlone;
  static constexpr bool kDq = kResults == Results::kAll;
};

using Size64 = Tiling<64, Results::kAll>;
using Size128 = Tiling<128, Results::kAll>;
// One gradient fills the registers.
using Size256Dk = Tiling<256, Results::kDkAlone>;
using Size256Dv = Tiling<256, Results::kDvAlone>;

struct Params : Gradients {
  SectionOrder order;
};

template <class Tiles>
struct Shared {
  Tile<kKeys, Tiles::kHeadSize> k;
  Tile<Tiles::kQueries, Tiles::kHeadSize> q[2], d_out[2];
  ColumnStats<Tiles::kQueries> stats[2];
  Square ds[Tiles::kDq ? 2 : 1][Tiles::kDq ? kWarps : 1][Tiles::kQueries / 16];  // keys by queries
};

// A warp's 16 values. They live in registers, as shared memory has no room for them.
template <int kSize>
struct OwnValues {
  Operand squares[kSize / 16];

  LEVATTN_INLINE void load(const Array& v, Origin at, int key_end) {
    LEVATTN_UNROLLED(r, 2) {
      const int key = at.position + fragment_row(r);
      const auto* row = reinterpret_cast<const uint32_t*>(v.row({at.batch, key, at.head}));
      LEVATTN_UNROLLED(i, kSize / 8) {
        const bool real = key < key_end && 8 * i < v.size;
        squares[i / 2].x[i % 2 * 2 + r] = real ? row[4 * i + lane_index() % 4] : 0;
      }
    }
  }
  LEVATTN_INLINE Operand at(int, int column) const { return squares[column]; }
};

template <class Tiles, class Variant>
class Block {
  using T = typename Variant::T;
  static constexpr int kQueries = Tiles::kQueries, kSize = Tiles::kHeadSize;
  using Packed = PackedFragment<T, kQueries>;

 public:
  LEVATTN_INLINE explicit Block(const Params& params)
      : p_(params), shared_(shared_memory<Shared<Tiles>>()), warp_(warp_index()) {
    const Shape& shape = p_.call.shape;
    const auto [head_set, tile] = p_.order.item(blockIdx.x);
    const int sets_per_row = shape.heads / p_.block_heads;
    first_head_ = head_set % sets_per_row * p_.block_heads;
    keys_ = {head_set / sets_per_row, tile * kKeys, first_head_ / (shape.heads / shape.kv_heads)};
  }

  LEVATTN_INLINE void run() {
    const int kv_len = p_.call.shape.kv_len;
    const Span* spans = p_.call.plan.kv_spans + int64_t{keys_.batch} * kv_len;
    const Walk queries =
        p_.key_lists.cover(p_.call.plan.rows[keys_.batch])
            ? Walk::listed(p_.key_lists, keys_.batch, first_head_, keys_.position)
            : Walk::over(gather_spans(spans, kv_len, keys_.position, kKeys), kQueries, kQueries);
    mask_ = RowMask::read<false>(p_.call, keys_.batch, key());
    dk_[0].clear();
    dv_[0].clear();
    if (queries.count > 0) visit(queries);
    if constexpr (Tiles::kDk) finish(dk_[0], p_.dk, p_.dk_sums, p_.call.scale);
    if constexpr (Tiles::kDv) finish(dv_[0], p_.dv, p_.dv_sums, p_.call.dropout_gain);
  }

 private:
  // Last to first, so that under a causal mask neighbouring blocks share their reads in L2.
  LEVATTN_INLINE void visit(const Walk& queries) {
    const int key_end = p_.call.plan.rows[keys_.batch].key_end;
    int index = queries.count - 1;
    Stop tile = queries.at(index, kQueries, p_.key_lists);
    Origin at{keys_.batch, tile.position, first_head_}, before = at;
    load_tile<kThreads>(shared_.k, p_.k, keys_, key_end);
    if (side() == 0) load_queries(0, at);
    if constexpr (Tiles::kDk) values_.load(p_.v, own_keys(), key_end);

    for (int step = 0;; ++step) {
      const bool done = index < 0, partial = tile.partial;
      Origin next = at;
      if (++next.head == first_head_ + p_.block_heads) {
        tile = queries.at(max(--index, 0), kQueries, p_.key_lists);
        next = {at.batch, tile.position, first_head_};
      }
      await_loads();
      // Half of the warps start on the previous step's dq while the others start the next one's
      // loads, so that the tensor cores do not idle after the barrier. They swap every step.
      if (side() == (step & 1)) {
        if (index >= 0) load_queries(~step & 1, next);
      } else if constexpr (Tiles::kDq) {
        if (p_.dq_sums.data && step > 0) add_dq(~step & 1, before);
      }
      if (done) return;
      take_step(step & 1, at, partial);
      before = at;
      at = next;
    }
  }

  LEVATTN_INLINE void load_queries(int slot, Origin at) {
    load_tile<kThreads / 2>(shared_.q[slot], p_.q, at);
    load_tile<kThreads / 2>(shared_.d_out[slot], p_.d_out, at);
    const uint32_t thread = threadIdx.x % (kThreads / 2);
    constexpr int kChunks = kQueries / 4;
    if (thread < 2 * kChunks) {
      const Shape& shape = p_.call.shape;
      const float* row = p_.stats + stats_offset(shape, at.batch, at.head) +
                         thread / kChunks * padded_length(shape.q_len);
      copy_chunk(shared_address(&shared_.stats[slot]) + 16 * thread,
                 row + at.position + thread % kChunks * 4);
    }
  }

  LEVATTN_INLINE void take_step(int slot, Origin at, bool partial) {
    if (!mask_.reaches(at.position, kQueries)) return share_ds(slot, Packed{});
    using Stats = typename ColumnStats<kQueries>::template View<0, 0>;
    const auto gradient = score_gradient<kQueries>(
        logits<WithShifts<Variant>>(p_.call, p_.scale, mask_, {at.position, partial},
                                    [&] { return KeyPlace::of(at.batch, at.head, key()); }),
        Stats(shared_.stats[slot], mask_.column), p_.query_factors);

    Fragment<kQueries> s[1], dp[1];
    Packed weights[1], ds[1];
    dots<T>(s, left_operands(shared_.k, warp_ * kWarpRows), shared_.q[slot]);
    if constexpr (Tiles::kDk) {
      gradient.compute(s[0], dp[0], [&] { dots<T>(dp, values_, shared_.d_out[slot]); });
      ds[0].pack(dp[0].x);
    } else {
      gradient.compute_weights(s[0]);
    }
    if constexpr (Tiles::kDv) {
      weights[0].pack(s[0].x);
      add_weighted(dv_, weights, shared_.d_out[slot]);
    }
    if constexpr (Tiles::kDk) {
      add_weighted(dk_, ds, shared_.q[slot]);
      share_ds(slot, ds[0]);
    }
  }

  LEVATTN_INLINE void share_ds(int slot, const Packed& ds) {
    if (Tiles::kDq && p_.dq_sums.data) {
      LEVATTN_UNROLLED(i, kQueries / 16) shared_.ds[slot][warp_][i].store(ds.x + 4 * i);
    }
  }

  // Four warps take 32 x 32 of dq each. That reads a third less from shared memory than 32 x 16 for
  // all eight would.
  LEVATTN_INLINE void add_dq(int slot, Origin at) {
    constexpr int kWide = 2, kAcross = kSize / 16 / kWide, kBusy = kWarps / kWide;
    const int first_column = warp_ % kAcross * kWide, first_row = warp_ % kBusy / kAcross * 2;
    const Operands<Role::kRightColumns, Tile<kKeys, kSize>> keys(shared_.k);
    Fragment<16 * kWide> dq[2] = {};
    LEVATTN_UNROLLED(k, kWarps) {
      Operand ds[2];
      LEVATTN_UNROLLED(m, 2) ds[m] = shared_.ds[slot][k][first_row + m].transposed();
      LEVATTN_UNROLLED(n, kWide) {
        const Operand right = keys.at(k, first_column + n);
        LEVATTN_UNROLLED(m, 2) multiply_add<T>(dq[m].x + 8 * n, ds[m].x, right);
      }
    }
    LEVATTN_UNROLLED(m, 2) {
      p_.dq_sums.add({at.batch, at.position + 16 * (first_row + m), at.head}, dq[m],
                     16 * first_column);
    }
  }

  LEVATTN_INLINE void finish(Fragment<kSize>& rows, const Array& array, const FloatSums& sums,
                             float factor) const {
    if (Tiles::kDq && sums.data) return sums.add(own_keys(), rows);
    store_gradient<T>(array, own_keys(), rows, factor);
  }

  LEVATTN_INLINE Origin own_keys() const {
    return {keys_.batch, keys_.position + warp_ * kWarpRows, keys_.head};
  }
  LEVATTN_INLINE int side() const { return warp_ / (kWarps / 2); }
  LEVATTN_INLINE int key() const { return own_keys().position + fragment_row(0); }

  const Params& p_;
  Shared<Tiles>& shared_;
  const int warp_;
  Origin keys_;
  int first_head_;
  RowMask mask_;
  OwnValues<kSize> values_;
  Fragment<kSize> dk_[1], dv_[1];
};

template <class Tiles, class Variant>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Params params) {
  Block<Tiles, Variant>(params).run();
}

template <class Tiles>
void launch(const Params& params, Stream stream) {
  with_variant(params.call, [&]<class Variant>(Variant) {
    launch_blocks<Shared<Tiles>>(kernel<Tiles, Variant>, kThreads, params, stream);
  });
}

}  // namespace key_pass

TileLists carve_key_lists(Carver& carver, const Demand& demand) {
  using namespace key_pass;
  const Shape& s = demand.shape;
  return with_first_fit<Size64, Size128, Size256Dk>(s, [&](auto tiles) {
    return TileLists::carve(carver, demand, false, kKeys, tiles.kQueries, s.heads / s.kv_heads);
  });
}

void launch_key_gradients(const Gradients& gradients, Stream stream) {
  using namespace key_pass;
  const Shape& s = gradients.call.shape;
  const int heads = gradients.block_heads;
  const Params params{gradients, SectionOrder::within_cache(int64_t{s.batch} * s.heads / heads,
                                                            ceil_div(s.kv_len, kKeys), 1,
                                                            heads * streamed_bytes(s))};
  fill_tile_lists(gradients.call, gradients.key_lists, stream);
  if (fits<Size64>(s)) return launch<Size64>(params, stream);
  if (fits<Size128>(s)) return launch<Size128>(params, stream);
  launch<Size256Dk>(params, stream);
  launch<Size256Dv>(params, stream);
}

}  // namespace levattn::cuda::ampere
