#include "cuda/attention/mask.cuh"
#include "cuda/attention/tile_lists.h"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda {
namespace {

constexpr int kWarps = 4, kStretch = 32 * 32;

// A bit for each of the 32 positions from `first` on that lies in the span.
__device__ uint32_t bits_of(Span span, int first) {
  const auto before = [&](int limit) {
    return __funnelshift_lc(kAllLanes, 0, max(limit - first, 0));
  };
  return before(span.end) & ~before(span.begin);
}

// The bits of all the cells that a tile touches.
__device__ int summarise(const Call& call, int batch, Span heads, Span queries, Span keys) {
  const Dense<const uint8_t>& cells = call.mask_cells;
  // Along an axis that broadcasts, one cell stands for all.
  const auto touched = [](Span positions, int length, int stride) {
    const Span all{positions.begin / kCellSize, ceil_div(min(positions.end, length), kCellSize)};
    return stride ? all : Span{0, 1};
  };
  const Span rows = touched(queries, call.shape.q_len, cells.query_stride);
  const Span columns = touched(keys, call.shape.kv_len, cells.key_stride);
  int bits = 0;
  for (int head = heads.begin; head < (cells.head_stride ? heads.end : heads.begin + 1); ++head) {
    for (int row = rows.begin; row < rows.end; ++row) {
      const uint8_t* line = cells.row(batch, head, row);
#pragma unroll 8
      for (int column = columns.begin; column < columns.end; ++column) bits |= line[column];
    }
  }
  return bits;
}

// A Bloom filter of 1,024 bits, with a word in each lane. A false hit only costs a masked tile.
class IdSet {
 public:
  // Each lane offers one id, or asks for one.
  __device__ void add(int id, bool real) {
    const uint32_t own = hash(id);
    for (uint32_t lanes = __ballot_sync(kAllLanes, real); lanes;) {
      const uint32_t bit = __shfl_sync(kAllLanes, own, __ffs(lanes) - 1);
      if (bit / 32 == lane_index()) word_ |= 1u << bit % 32;
      lanes &= __ballot_sync(kAllLanes, own != bit);
    }
  }
  __device__ bool may_hold(int id) const {
    return __shfl_sync(kAllLanes, word_, hash(id) / 32) >> hash(id) % 32 & 1;
  }

 private:
  static __device__ uint32_t hash(int id) { return id * 0x9E3779B1u >> 22; }

  uint32_t word_ = 0;
};

// One side of a batch row.
struct Tokens {
  int length;
  const Span* spans;
  const int* ids;

  __device__ Tokens(const Call& call, int64_t batch, bool queries)
      : length(queries ? call.shape.q_len : call.shape.kv_len),
        spans((queries ? call.plan.q_spans : call.plan.kv_spans) + batch * length),
        ids((queries ? call.plan.q_ids : call.plan.kv_ids) + batch * length) {}
};

// A warp makes one list.
class Lister {
 public:
  __device__ Lister(const Call& call, const TileLists& lists, int index, int batch)
      : call_(call),
        lists_(lists),
        batch_(batch),
        head_(index / lists.own_tiles % lists.head_sets * lists.heads_per_list),
        own_tile_(index % lists.own_tiles),
        own_{own_tile_ * lists.own_size, (own_tile_ + 1) * lists.own_size},
        own_side_(call, batch, lists.owns_queries),
        other_side_(call, batch, !lists.owns_queries),
        hull_(gather_spans(own_side_.spans, own_side_.length, own_.begin, lists.own_size)),
        entries_(lists.entries + index * lists.runs) {}

  // Gives the number of tiles.
  __device__ int run() {
    if (lists_.dense) {
      list_by_mask();
    } else {
      list_by_ids();
    }
    __syncwarp();
    for (int i = lane_index(); i < count_ / 2; i += 32) {  // both went from last to first
      const int high = entries_[i];
      entries_[i] = entries_[count_ - 1 - i];
      entries_[count_ - 1 - i] = high;
    }
    __syncwarp();
    if (count_ == 0) return 0;
    const int room = other_side_.length - TileEntry{entries_[count_ - 1]}.position();
    return ((count_ - 1) << lists_.run_bits) +
           ceil_div(min(room, lists_.run_size()), lists_.streamed_size);
  }

 private:
  // The positions whose runs this list holds in any case. They follow the diagonal, where there
  // nearly always is something to see.
  __device__ Span duty() const {
    if (!lists_.exhaustive) return {};
    const auto first_of = [&](int64_t tile) {
      return int(ceil_div(tile * lists_.runs, lists_.own_tiles)) * lists_.run_size();
    };
    return {first_of(own_tile_), first_of(own_tile_ + 1)};
  }

  // Each lane looks at one tile at a time.
  __device__ void list_by_mask() {
    const Span heads{head_, head_ + lists_.heads_per_list}, owed = duty();
    const int size = lists_.streamed_size;
    Hull all = hull_;
    all.add(owed);
    for (int last = ceil_div(all.end, size) - 1; last >= all.begin / size; last -= 32) {
      const Span other{(last - lane_index()) * size, (last - lane_index() + 1) * size};
      const bool inside = other.end > hull_.begin && other.begin < hull_.end;
      const int bits = !inside               ? kSomeHidden
                       : lists_.owns_queries ? summarise(call_, batch_, heads, own_, other)
                                             : summarise(call_, batch_, heads, other, own_);
      const bool wanted =
          (bits & kSomeVisible) || (owed.begin <= other.begin && other.begin < owed.end);
      const uint32_t listed = __ballot_sync(kAllLanes, wanted);
      const int place = count_ + __popc(listed & ((1u << lane_index()) - 1));
      if (wanted) entries_[place] = TileEntry::of(other.begin, bits & kSomeHidden).bits;
      count_ += __popc(listed);
    }
  }

  // It reads a stretch of tokens at once, as the time goes on waiting for loads.
  __device__ void list_by_ids() {
    const IdSet ids = own_ids();
    const Span owed = duty();
    const int size = lists_.run_size();
    Hull all = hull_;
    all.add(owed);
    for (int end = min(all.end, other_side_.length); end > all.begin;) {
      const int stretch = end - kStretch, own = stretch + 32 * lane_index();
      const uint32_t wanted =
          (with_ids(ids, stretch) & bits_of({hull_.begin, hull_.end}, own)) | bits_of(owed, own);
      while (end > stretch) {
        const uint32_t left = wanted & bits_of({0, end}, own);
        const int last = __reduce_max_sync(kAllLanes, left ? own + 31 - __clz(left) : -1);
        end = last < 0 ? stretch : lists_.unaligned ? last + 1 - size : last / size * size;
        if (last >= 0) entries_[count_++] = TileEntry::of(end, true).bits;
      }
    }
  }

  // A bit for each token from `first` on that may have one of the ids. A lane gets 32 in a row.
  __device__ uint32_t with_ids(const IdSet& ids, int first) const {
    int found[32];
    LEVATTN_UNROLLED(i, 32) found[i] = other_side_.ids[max(first + 32 * i + lane_index(), 0)];
    uint32_t own = 0;
    LEVATTN_UNROLLED(i, 32) {
      const uint32_t votes = __ballot_sync(kAllLanes, ids.may_hold(found[i]));
      if (i == lane_index()) own = votes;
    }
    return own;
  }

  __device__ IdSet own_ids() const {
    IdSet ids;
    const int end = min(own_.end, own_side_.length);
    for (int first = own_.begin; first < end; first += 32) {
      const int token = min(first + lane_index(), end - 1);
      ids.add(own_side_.ids[token], own_side_.spans[token].end > 0);
    }
    return ids;
  }

  const Call& call_;
  const TileLists& lists_;
  const int batch_, head_, own_tile_;
  const Span own_;
  const Tokens own_side_, other_side_;
  const Hull hull_;
  int* const entries_;
  int count_ = 0;
};

__global__ void __launch_bounds__(32 * kWarps)
    list_tiles(const __grid_constant__ Call call, const __grid_constant__ TileLists lists) {
  const int index = blockIdx.x * kWarps + warp_index();
  const int batch = index / lists.own_tiles / lists.head_sets;
  if (batch >= call.shape.batch || !lists.cover(call.plan.rows[batch])) return;
  lists.counts[index] = Lister(call, lists, index, batch).run();
}

}  // namespace

void fill_tile_lists(const Call& call, const TileLists& lists, Stream stream) {
  if (!lists.counts) return;
  const int count = call.shape.batch * lists.head_sets * lists.own_tiles;
  stream.launch(list_tiles, {ceil_div(count, kWarps), 32 * kWarps}, call, lists);
}

}  // namespace levattn::cuda
