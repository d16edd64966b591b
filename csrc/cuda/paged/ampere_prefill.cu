// The Ampere family's kernel for sequences that bring many queries. It has the training forward
// kernel's pipeline. As in decoding, its rows are a sequence's queries times the heads of a group.
#include "cuda/ampere/product.cuh"
#include "cuda/ampere/query_rows.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/launch.h"
#include "cuda/paged/slices.cuh"

namespace levattn::cuda::ampere {
namespace prefill {

// Two blocks of the first two fit an SM of every GPU.
struct Size64 : QueryTiling<QuerySizes{.size = 64, .warps = 4, .stack = 2, .keys = 64}> {};
struct Size128 : QueryTiling<QuerySizes{.size = 128, .warps = 4, .stack = 2, .keys = 32}> {};
struct Size256 : QueryTiling<QuerySizes{.size = 256, .warps = 8, .stack = 1, .keys = 32}> {};

template <class Tiles>
struct Shared {
  typename Tiles::Queries q;
  typename Tiles::Keys k, v;
  Span spans[Tiles::kRows];
};

template <class Tiles, class T>
class Block {
  static constexpr int kStack = Tiles::kStack, kKeys = Tiles::kKeys, kRows = Tiles::kRows;
  static constexpr int kChunks = Tiles::kHeadSize / 8, kRowsAtOnce = Tiles::kThreads / kChunks;

  // The cache's slots for a tile's keys, over the lanes. A key that no row sees has -1.
  struct Slots {
    int of[kKeys / 32];
  };

 public:
  LEVATTN_INLINE Block(const paged::Params& params, int index, int first_row)
      : p_(params),
        shared_(shared_memory<Shared<Tiles>>()),
        index_(index),
        first_row_(first_row),
        kv_head_(blockIdx.x % params.call.kv_heads) {}

  LEVATTN_INLINE void run() {
    const Span keys = start_queries();
    LEVATTN_UNROLLED(m, kStack) softmax_[m].clear(), out_[m].clear();
    Slots slots = slots_at(keys.begin, keys.end);
    start_loading(shared_.k, slots, 0);
    for (int first = keys.begin; first < keys.end; first += kKeys) {
      Fragment<kKeys> scores[kStack];
      await_loads();
      start_loading(shared_.v, slots, 1);
      slots = slots_at(first + kKeys, keys.end);
      dots<T>(scores, left_operands(shared_.q, warp_row(0)), shared_.k);
      await_loads();
      start_loading(shared_.k, slots, 0);
      PackedFragment<T, kKeys> weights[kStack];
      LEVATTN_UNROLLED(m, kStack) weigh(m, first, scores[m], weights[m]);
      add_weighted(out_, weights, shared_.v);
    }
    await_loads();
    LEVATTN_UNROLLED(m, kStack) store(m);
  }

 private:
  // Gives the keys that any row sees.
  LEVATTN_INLINE Span start_queries() {
    const PagedCall& call = p_.call;
    const Sequence sequence = call.sequence(index_);
    const int rows = min(sequence.tokens * call.group() - first_row_, kRows);
    const auto keys_of = [&](int row) {
      return sequence.keys_of((first_row_ + row) / call.group(), call.window);
    };
    if (threadIdx.x < kRows) shared_.spans[threadIdx.x] = keys_of(min(int(threadIdx.x), rows - 1));
    const Array q{call.q, 1, call.tokens, call.heads, call.size};
    const int chunk = threadIdx.x % kChunks;
    for (int row = threadIdx.x / kChunks; row < kRows; row += kRowsAtOnce) {
      copy_chunk(address(shared_.q, row, chunk), q.row(origin(sequence, row)) + 8 * chunk,
                 row < rows && 8 * chunk < call.size);
    }
    return {keys_of(0).begin, keys_of(rows - 1).end};
  }

  LEVATTN_INLINE Slots slots_at(int first, int end) const {
    Slots slots;
    LEVATTN_UNROLLED(i, kKeys / 32) {
      const int key = first + 32 * i + lane_index();
      slots.of[i] = key < end ? p_.call.slot_of(index_, key) : -1;
    }
    return slots;
  }

  // `half` is 0 for the keys and 1 for the values.
  LEVATTN_INLINE void start_loading(typename Tiles::Keys& tile, Slots slots, int half) const {
    const PagedCall& call = p_.call;
    const int thread = fresh_thread_index(), chunk = thread % kChunks;
    const T* head = static_cast<const T*>(call.cache) + (2 * kv_head_ + half) * call.size;
    LEVATTN_UNROLLED(i, kKeys / kRowsAtOnce) {
      const int row = i * kRowsAtOnce + thread / kChunks;
      const int slot = __shfl_sync(kAllLanes, slots.of[i * kRowsAtOnce / 32], row % 32);
      const T* source = head + int64_t{slot} * (2 * call.kv_heads * call.size) + 8 * chunk;
      copy_chunk(address(tile, row, chunk), source, slot >= 0 && 8 * chunk < call.size);
    }
  }

  LEVATTN_INLINE void weigh(int m, int first, Fragment<kKeys>& scores,
                            PackedFragment<T, kKeys>& weights) {
    if (p_.scale.capped) p_.scale.cap(scores);
    const Span* spans = shared_.spans + warp_row(m);
    // Neither end of the spans falls from one row to the next.
    if (spans[kWarpRows - 1].begin > first || spans[0].end < first + kKeys) {
      LEVATTN_UNROLLED(r, 2) {
        const Span own = spans[fragment_row(r)];
        LEVATTN_UNROLLED(c, scores.kColumns) {
          const int key = first + fragment_column(c);
          if (key < own.begin || key >= own.end) scores(r, c) = -INFINITY;
        }
      }
    }
    float correction[2];
    softmax_[m].extend(scores, p_.scale, weights, correction);
    out_[m].scale_rows(correction);
  }

  LEVATTN_INLINE void store(int m) {
    const PagedCall& call = p_.call;
    const Sequence sequence = call.sequence(index_);
    Origin rows[2];
    float gain[2];
    LEVATTN_UNROLLED(r, 2) {
      rows[r] = origin(sequence, warp_row(m) + fragment_row(r));
      const float sink = call.sinks ? call.sinks[rows[r].head] * kLog2E : -INFINITY;
      gain[r] = softmax_[m].finish(r, sink, p_.scale).gain;
    }
    out_[m].scale_rows(gain);
    const Array out{call.out, 1, sequence.first_token + sequence.tokens, call.heads, call.size};
    store_two_rows<T>(out, rows, out_[m], 1.f);
  }

  LEVATTN_INLINE Origin origin(Sequence sequence, int row) const {
    const int group = p_.call.group(), own = first_row_ + row;
    return {0, sequence.first_token + own / group, kv_head_ * group + own % group};
  }

  template <class TileType>
  static LEVATTN_INLINE uint32_t address(const TileType& tile, int row, int chunk) {
    return tile.address(chunk / 8, row) + (chunk ^ row) % 8 * 16;
  }

  static LEVATTN_INLINE int warp_row(int m) { return (warp_index() * kStack + m) * kWarpRows; }

  const paged::Params& p_;
  Shared<Tiles>& shared_;
  const int index_, first_row_, kv_head_;
  RunningSoftmax<T> softmax_[kStack];
  Fragment<Tiles::kValueSize> out_[kStack];
};

// Blocks run over the key heads first, then over a sequence's tiles from last to first.
template <class Tiles, class T>
__global__ void __launch_bounds__(Tiles::kThreads) kernel(const __grid_constant__ paged::Params p) {
  if (!p.summary->left_out) return;
  const auto tiles = [&](Sequence of) {
    const int rows = of.tokens * p.call.group();
    return rows > p.most_rows ? ceil_div(rows, Tiles::kRows) : 0;
  };
  const int unit = blockIdx.x / p.call.kv_heads;
  const paged::Found found = paged::find_unit(p.call, unit, tiles);
  if (found.index >= p.call.used_sequences()) return;
  const int tile = tiles(p.call.sequence(found.index)) - 1 - (unit - int(found.before));
  Block<Tiles, T>(p, found.index, tile * Tiles::kRows).run();
}

}  // namespace prefill

void paged_attention(const PagedCall& call, void* workspace, Stream stream) {
  using namespace prefill;
  const int rows = call.tokens * call.group();
  const bool prefills = call.dtype != Dtype::kFloat32 && rows > paged::kMostDecodedRows;
  const auto params =
      paged::start_decoding(call, prefills ? paged::kMostDecodedRows : INT_MAX, workspace, stream);
  paged::start_merging(params, stream);
  if (!prefills) return;
  with_first_fit<Size64, Size128, Size256>(call.as_one_row().shape, [&]<class Tiles>(Tiles) {
    static_assert(sizeof(Shared<Tiles>) <= kMaxSharedBytes);
    const int most_tiles =
        rows / Tiles::kRows + std::min(call.sequences, rows / (paged::kMostDecodedRows + 1));
    with_element<Level::kPlain>(call.as_one_row(), [&]<class Variant>(Variant) {
      stream.launch(kernel<Tiles, typename Variant::T>,
                    {most_tiles * call.kv_heads, Tiles::kThreads, sizeof(Shared<Tiles>)}, params);
    });
  });
}

}  // namespace levattn::cuda::ampere
