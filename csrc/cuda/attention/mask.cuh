// Applies the plan's spans to a tile of scores. The rows are queries and the columns keys, or the
// other way round: the code is the same.
#pragma once

#include <climits>

#include "cuda/attention/place.cuh"

namespace levattn::cuda {

// The smallest span that holds all the non-empty ones added to it.
struct Hull {
  int begin = INT_MAX, end = 0;

  LEVATTN_INLINE void add(Span span) {
    if (span.begin < span.end) {
      begin = min(begin, span.begin);
      end = max(end, span.end);
    }
  }
  LEVATTN_INLINE void merge_lanes() {
    begin = __reduce_min_sync(kAllLanes, begin);
    end = __reduce_max_sync(kAllLanes, end);
  }
  LEVATTN_INLINE bool empty() const { return begin >= end; }
};

// The hull of `count` spans of one batch row, which a whole warp reads. They go to `copy` too, if
// given. Positions past the row's end see nothing.
LEVATTN_INLINE Hull gather_spans(const Span* row, int length, int first, int count,
                                 Span* copy = nullptr) {
  Hull hull;
#pragma unroll 2
  for (int i = lane_index(); i < count; i += 32) {
    const Span span = first + i < length ? row[first + i] : Span{0, 0};
    hull.add(span);
    if (copy) copy[i] = span;
  }
  hull.merge_lanes();
  return hull;
}

// What a thread's two rows can see.
struct RowMask {
  Span span[2];
  // Why every tile of these rows needs a closer look. One value, as registers are scarce.
  int care;
  static constexpr int kInexact = 1;  // the spans include pairs that are hidden
  static constexpr int kShifted = 2;  // see `Logits::subtract_shifts`
  // The thread's first column. On Hopper it goes through a shuffle so that it keeps a register:
  // ptxas would otherwise read the thread's number again, which queues behind the tensor cores'
  // traffic. The Ampere kernels have none to spare.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  int column = __shfl_sync(kAllLanes, fragment_column(0), lane_index());
#else
  int column = fragment_column(0);
#endif

  // In backward, for the rows `first` and `first + 8`.
  template <bool kRowsAreQueries>
  static LEVATTN_INLINE RowMask read(const Call& call, int64_t batch, int first) {
    const Span* spans = kRowsAreQueries ? call.plan.q_spans : call.plan.kv_spans;
    const int length = kRowsAreQueries ? call.shape.q_len : call.shape.kv_len;
    const RowPlan& plan = call.plan.rows[batch];
    const auto span = [&](int row) { return row < length ? spans[batch * length + row] : Span{}; };
    const bool inexact = kRowsAreQueries ? plan.scattered : plan.loose;
    return {{span(first), span(first + 8)},
            inexact * kInexact + call.shifted_rows[batch] * kShifted};
  }

  // Whether any row of the warp may see some of these columns.
  LEVATTN_INLINE bool reaches(int first, int width) const {
    const auto meets = [&](Span s) { return s.begin < first + width && s.end > first; };
    return __any_sync(kAllLanes, meets(span[0]) || meets(span[1]));
  }

  // Whether the tile that starts at column `first` needs more than this one vote.
  template <int kWidth>
  LEVATTN_INLINE bool matters(int first) const {
    const bool cut =
        max(span[0].begin, span[1].begin) > first || min(span[0].end, span[1].end) < first + kWidth;
    return __any_sync(kAllLanes, cut || care);
  }

  // Calls `hide(r, c)` for each hidden score of a tile that matters. `locate()` gives the Place.
  template <int kWidth, class Locate, class Hide>
  LEVATTN_INLINE void apply(const Call& call, int first, Locate locate, Hide hide) const {
    // One bit a column: the compiler moves seven bits into predicates with one instruction, so a
    // score costs one select where two comparisons would make it three.
    uint32_t visible[2];
    LEVATTN_UNROLLED(r, 2) {
      visible[r] = columns_before<kWidth>(span[r].end - first) &
                   ~columns_before<kWidth>(span[r].begin - first);
    }
    if (care & kInexact) {
      const auto place = locate();
      LEVATTN_UNROLLED(r, 2) visible[r] = confirm(visible[r], call, place, r, first);
    }
    LEVATTN_UNROLLED(r, 2) LEVATTN_UNROLLED(c, Fragment<kWidth>::kColumns) {
      if (!(visible[r] & (1u << c))) hide(r, c);
    }
  }

 private:
  // A bit for each of this thread's columns that lies before `limit`.
  template <int kWidth>
  LEVATTN_INLINE uint32_t columns_before(int limit) const {
    static_assert(Fragment<kWidth>::kColumns <= 32);
    const int reach = min(max(limit - column, 0), kWidth);
    return __funnelshift_lc(kAllLanes, 0, reach / 8 * 2 + min(reach % 8, 2));
  }

  // Tests the candidates one by one. They lie inside a span, so every read is in bounds.
  template <class PlaceType>
  static LEVATTN_INLINE uint32_t confirm(uint32_t candidates, const Call& call,
                                         const PlaceType& place, int r, int first) {
    const Plan& plan = call.plan;
    const int64_t batch = place.batch;
    uint32_t confirmed = 0;
#pragma unroll 1
    for (; candidates; candidates &= candidates - 1) {
      const int c = __ffs(candidates) - 1, column = first + fragment_column(c);
      const int key = place.key(r, column);
      const int64_t query = batch * call.shape.q_len + place.query(r, column);
      bool visible = true;
      if constexpr (!PlaceType::kRowsAreQueries) {
        const Span keys = plan.q_spans[query];
        visible = keys.begin <= key && key < keys.end;
      }
      if (plan.q_ids) visible &= plan.q_ids[query] == plan.kv_ids[batch * call.shape.kv_len + key];
      confirmed |= uint32_t{visible} << c;
    }
    return confirmed;
  }
};

}  // namespace levattn::cuda
