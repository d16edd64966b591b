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

// In a fixed order, as the schedule of a deterministic call depends on it.
LEVATTN_INLINE Totals sum_over_lanes(Totals own) {
  LEVATTN_UNROLLED(bit, 5) {
    own.tiles += __shfl_xor_sync(kAllLanes, own.tiles, 1 << bit);
    own.squared_tiles += __shfl_xor_sync(kAllLanes, own.squared_tiles, 1 << bit);
  }
  return own;
}

// A whole warp runs this. `visited(n)` counts a key tile's query tiles.
template <class Visited>
LEVATTN_INLINE Totals row_totals(int key_tiles, Visited visited) {
  Totals own{};
#pragma unroll 4
  for (int n = lane_index(); n < key_tiles; n += 32) {
    const float tiles = visited(n);
    own = {own.tiles + tiles, own.squared_tiles + tiles * tiles};
  }
  return sum_over_lanes(own);
}

// Of up to 32 rows, at equal steps. A whole warp runs this.
LEVATTN_INLINE Totals mean_totals(const Shape& shape, const Workspace& work) {
  const int rows = min(shape.batch, 32), lane = lane_index();
  const Totals sum =
      sum_over_lanes(lane < rows ? work.totals[shape.batch / rows * lane] : Totals{});
  return {__fdividef(sum.tiles, rows), __fdividef(sum.squared_tiles, rows)};
}

// A whole warp runs this.
LEVATTN_INLINE Schedule make_schedule(const Shape& shape, const Workspace& work, int blocks) {
  if (work.is_one_wave) return Schedule::of_one_wave(shape);
  return Schedule::of(shape, work, mean_totals(shape, work), blocks);
}

// Each quad of a warp takes a tile of its own. One block reads the whole row, so it needs many
// loads in flight.
LEVATTN_INLINE Hull hull_of_half(const Span* spans, int kv_len, int first_key) {
  Hull hull;
  LEVATTN_UNROLLED(i, kWarpgroupRows / 4) {
    hull.add(spans[min(first_key + 4 * i + lane_index() % 4, kv_len - 1)]);
  }
  LEVATTN_UNROLLED(bit, 2) {
    hull.add({__shfl_xor_sync(kAllLanes, hull.begin, 1 << bit),
              __shfl_xor_sync(kAllLanes, hull.end, 1 << bit)});
  }
  return first_key < kv_len ? hull : Hull{};
}

// A whole block runs this.
LEVATTN_INLINE void plan_visits(const Call& call, const Workspace& work, int tile_queries,
                                int64_t batch) {
  const int key_tiles = work.key_tiles, query_tiles = work.query_tiles, kv_len = call.shape.kv_len;
  Span* visits = work.visits + batch * key_tiles;
  for (int n = threadIdx.x / 4; n < ceil_div(key_tiles, 8) * 8; n += blockDim.x / 4) {
    Halves halves;
    LEVATTN_UNROLLED(half, 2) {
      const Hull hull = hull_of_half(call.plan.kv_spans + batch * kv_len, kv_len,
                                     n * kKeys + half * kWarpgroupRows);
      const Span tiles{hull.begin / tile_queries, ceil_div(hull.end, tile_queries)};
      halves.tiles[half] = hull.empty() ? Span{query_tiles, 0} : tiles;
    }
    if (n >= key_tiles) continue;
    const auto [low, high] = halves.tiles;
    visits[n] = {min(low.begin, high.begin), max(low.end, high.end)};
    work.halves[batch * key_tiles + n] = halves;
  }
  __syncthreads();
  if (warp_index() == 0) raise_ends(visits, key_tiles);
  if (warp_index() == 1) lower_begins(visits, key_tiles, query_tiles);
  __syncthreads();
  const RowVisits row{visits, key_tiles, query_tiles};
  for (int n = threadIdx.x; n < key_tiles; n += blockDim.x) visits[n].end = row.end_without_gap(n);
  __syncthreads();

  if (warp_index() == 1) {
    work.totals[batch] =
        row_totals(key_tiles, [&](int n) { return visits[n].end - visits[n].begin; });
  }
  bool any_slides = false;
  int* pivots = work.pivots + batch * key_tiles;
  for (int n = threadIdx.x; n < key_tiles; n += blockDim.x) {
    any_slides |= n + 1 < key_tiles && Pivots::slides(visits[n], visits[n + 1]);
    pivots[n] = visits[n].end;
  }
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
  const int64_t own_words = int64_t{lists.runs} * words;
  for (int64_t i = threadIdx.x; i < own_words; i += blockDim.x) {
    work.visitors[head_set * own_words + i] = 0;
  }
  __syncthreads();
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
  // A row's first heads stand for the others.
  if (head_set % lists.head_sets || warp_index() > 0) return;
  work.totals[head_set / lists.head_sets] =
      row_totals(work.key_tiles, [&](int n) { return lists.counts[first_list + n]; });
}

}  // namespace levattn::cuda::hopper::fused
