// Works out which query tiles each key tile visits, for one batch row.
//
// The ranges are widened until both of their ends rise with the key tile and no query tile is left
// out. A query tile's visitors are then consecutive and there is at least one, which is what
// share.cuh relies on. Documents and bands need no widening.
#pragma once

#include "cuda/hopper/backward/fused/layout.cuh"

namespace levattn::cuda::hopper::fused {

// Replaces each lane's value by the extreme of those up to it, and of `carry`, which it updates.
template <class Extreme>
LEVATTN_INLINE int running(Extreme extreme, int value, int& carry) {
  LEVATTN_UNROLLED(bit, 5) value = extreme(value, __shfl_up_sync(kAllLanes, value, 1 << bit));
  value = extreme(value, carry);
  carry = __shfl_sync(kAllLanes, value, 31);
  return value;
}

LEVATTN_INLINE void raise_ends(Span* visits, int key_tiles) {
  for (int first = 0, carry = 0; first < key_tiles; first += 32) {
    const int n = first + lane_index();
    const int end =
        running([](int a, int b) { return max(a, b); }, n < key_tiles ? visits[n].end : 0, carry);
    if (n < key_tiles) visits[n].end = end;
  }
}

LEVATTN_INLINE void lower_begins(Span* visits, int key_tiles, int query_tiles) {
  for (int last = key_tiles - 1, carry = query_tiles; last >= 0; last -= 32) {
    const int n = last - lane_index();
    const int begin =
        running([](int a, int b) { return min(a, b); }, n >= 0 ? visits[n].begin : INT_MAX, carry);
    if (n >= 0) visits[n].begin = n > 0 ? begin : 0;
  }
}

// Each pivot depends on the one before, so the warp loads 32 visits at once and passes them round.
LEVATTN_INLINE void place_pivots(const Span* visits, int key_tiles, int* pivots) {
  Pivots placed;
  for (int last = key_tiles - 1; last >= 0; last -= 32) {
    const int n = last - lane_index();
    const Span own = n >= 0 ? visits[n] : Span{};
    int pivot = 0;
    LEVATTN_UNROLLED(lane, 32) {
      const int next = placed.next(
          {__shfl_sync(kAllLanes, own.begin, lane), __shfl_sync(kAllLanes, own.end, lane)});
      if (lane == lane_index()) pivot = next;
    }
    if (n >= 0) pivots[n] = pivot;
  }
}

LEVATTN_INLINE void add_totals(Totals& all, const Totals& own) {
  atomicAdd(&all.tiles, own.tiles);
  atomicAdd(&all.squared_tiles, own.squared_tiles);
}

// Each quad of a warp takes a tile of its own. One block reads the whole row, so it needs many
// loads in flight.
LEVATTN_INLINE Hull hull_of_tile(const Span* spans, int kv_len, int tile) {
  Hull hull;
#pragma unroll 16
  for (int i = 0; i < kKeys; i += 4) {
    hull.add(spans[min(tile * kKeys + i + lane_index() % 4, kv_len - 1)]);
  }
  LEVATTN_UNROLLED(bit, 2) {
    hull.add({__shfl_xor_sync(kAllLanes, hull.begin, 1 << bit),
              __shfl_xor_sync(kAllLanes, hull.end, 1 << bit)});
  }
  return hull;
}

// A whole block runs this.
LEVATTN_INLINE void plan_visits(const Call& call, const Workspace& work, int tile_queries,
                                int64_t batch) {
  const int key_tiles = work.key_tiles, query_tiles = work.query_tiles, kv_len = call.shape.kv_len;
  Span* visits = work.visits + batch * key_tiles;
  for (int n = threadIdx.x / 4; n < ceil_div(key_tiles, 8) * 8; n += blockDim.x / 4) {
    const Hull hull = hull_of_tile(call.plan.kv_spans + batch * kv_len, kv_len, n);
    const Span tiles{hull.begin / tile_queries, ceil_div(hull.end, tile_queries)};
    if (n < key_tiles) visits[n] = hull.empty() ? Span{query_tiles, 0} : tiles;
  }
  __syncthreads();
  if (warp_index() == 0) raise_ends(visits, key_tiles);
  if (warp_index() == 1) lower_begins(visits, key_tiles, query_tiles);
  __syncthreads();
  const RowVisits row{visits, key_tiles, query_tiles};
  for (int n = threadIdx.x; n < key_tiles; n += blockDim.x) visits[n].end = row.end_without_gap(n);
  __syncthreads();

  Totals own{};
  bool any_slides = false;
  int* pivots = work.pivots + batch * key_tiles;
  for (int n = threadIdx.x; n < key_tiles; n += blockDim.x) {
    const Totals tile = row.totals(n);
    own = {own.tiles + tile.tiles, own.squared_tiles + tile.squared_tiles};
    any_slides |= n + 1 < key_tiles && Pivots::slides(visits[n], visits[n + 1]);
    pivots[n] = visits[n].end;
  }
  if (own.tiles) add_totals(*work.totals, own);
  if (__syncthreads_or(any_slides) && warp_index() == 0) place_pivots(visits, key_tiles, pivots);
}

// The same for a row with lists, and one set of its heads. It ranks the lists' entries.
LEVATTN_INLINE void rank_listed_visits(const Workspace& work, int head_set) {
  const TileLists& lists = work.lists;
  const int first_list = head_set * work.key_tiles, words = work.visitor_words();
  const auto each_entry = [&](auto use) {
    for (int n = warp_index(); n < work.key_tiles; n += blockDim.x / 32) {
      const int runs = ceil_div(lists.counts[first_list + n], 1 << lists.run_bits);
      for (int i = lane_index(); i < runs; i += 32) {
        const int entry = (first_list + n) * lists.runs + i;
        const int run = TileEntry{lists.entries[entry]}.position() / lists.run_size();
        use(n, work.visitors + (int64_t{head_set} * lists.runs + run) * words, work.ranks[entry]);
      }
    }
  };
  each_entry([](int n, uint32_t* visitors, int&) { atomicOr(visitors + n / 32, 1u << n % 32); });
  __syncthreads();
  each_entry([&](int n, const uint32_t* visitors, int& ranked) {
    int before = 0, all = 0;
    for (int word = 0; word < words; ++word) {
      const uint32_t bits = __ldcg(visitors + word);
      before += __popc(bits & __funnelshift_lc(kAllLanes, 0, max(n - 32 * word, 0)));
      all += __popc(bits);
    }
    ranked = 2 * before + (before + 1 == all);
  });
  if (head_set % lists.head_sets) return;  // a row's first heads stand for the others
  for (int n = threadIdx.x; n < work.key_tiles; n += blockDim.x) {
    const unsigned long long tiles = lists.counts[first_list + n];
    add_totals(*work.totals, {tiles, tiles * tiles});
  }
}

}  // namespace levattn::cuda::hopper::fused
