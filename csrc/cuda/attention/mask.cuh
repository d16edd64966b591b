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

// Whether any of `count` queries, or keys, is a stray. A whole warp runs this.
template <bool kOfQueries>
LEVATTN_INLINE bool any_stray(const Call& call, int64_t batch, int first, int count) {
  if (!call.plan.rows[batch].scattered) return false;
  const int q_len = call.shape.q_len, kv_len = call.shape.kv_len;
  const int* strays = call.plan.strays + batch * (q_len + kv_len) + (kOfQueries ? 0 : q_len);
  const int end = min(first + count, kOfQueries ? q_len : kv_len);
  bool found = false;
#pragma unroll 1
  for (int i = first + lane_index(); i < end; i += 32) found |= strays[i] != 0;
  return __any_sync(kAllLanes, found);
}

// What a thread's two rows can see.
struct RowMask {
  Span span[2];
  // Why every tile of the warp's rows needs a closer look. One value, as registers are scarce.
  int care;
  static constexpr int kStrays = 1;
  static constexpr int kShifted = 2;  // see `Logits::subtract_shifts`
  static constexpr int kLoose = 4;    // see `RowPlan`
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
    const bool strays = any_stray<kRowsAreQueries>(call, batch, first - fragment_row(0), kWarpRows);
    const bool loose = !kRowsAreQueries && plan.loose;
    return {{span(first), span(first + 8)},
            strays * kStrays + loose * kLoose + call.shifted_rows[batch] * kShifted};
  }

  // Whether any row of the warp may see some of these columns.
  LEVATTN_INLINE bool reaches(int first, int width) const {
    const auto meets = [&](Span s) { return s.begin < first + width && s.end > first; };
    return __any_sync(kAllLanes, meets(span[0]) || meets(span[1]));
  }

  // Whether the tile that starts at column `first` needs more than this one vote.
  template <int kWidth>
  LEVATTN_INLINE bool matters(int first, bool anyway) const {
    const bool cut =
        max(span[0].begin, span[1].begin) > first || min(span[0].end, span[1].end) < first + kWidth;
    return __any_sync(kAllLanes, cut || care || anyway);
  }

  // Calls `hide(r, c)` for each hidden score of a tile that matters. `locate()` gives the Place.
  //
  // `visible` has a bit for each column: the compiler moves seven bits into predicates with one
  // instruction, so a score costs one select where two comparisons would make it three.
  template <int kWidth, bool kIrregular, class Locate, class Hide>
  LEVATTN_INLINE void apply(const Call& call, int first, uint32_t (&visible)[2], Locate locate,
                            Hide hide) const {
    LEVATTN_UNROLLED(r, 2) {
      visible[r] &= columns_before<kWidth>(span[r].end - first) &
                    ~columns_before<kWidth>(span[r].begin - first);
    }
    if (kIrregular && (care & (kStrays | kLoose))) [[unlikely]] {
      const auto place = locate();
      if (care & kStrays) hide_other_ids<kWidth>(visible, call, place, first);
      if constexpr (!decltype(place)::kRowsAreQueries) {
        if (care & kLoose) hide_unseen<kWidth>(visible, call, place, first);
      }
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

  // Hides the pairs whose numbers in `Plan::strays` differ. It compares a bit of them at a time,
  // for all columns at once: the lanes load the columns in the order that makes their votes come
  // out like `visible`. Shuffles would queue behind the tensor cores' traffic.
  template <int kWidth, class PlaceType>
  LEVATTN_INLINE void hide_other_ids(uint32_t (&visible)[2], const Call& call,
                                     const PlaceType& place, int first) const {
    constexpr int kVotes = kWidth <= 32 ? 1 : kWidth <= 64 ? 2 : 4, kEach = 8 * kVotes;
    const uint32_t q_len = call.shape.q_len, kv_len = call.shape.kv_len;
    const int* numbers = call.plan.strays + uint64_t{q_len + kv_len} * uint32_t(place.batch);
    const auto number = [&](bool of_query, uint32_t token) {
      return __ldg(numbers + (of_query ? min(token, q_len - 1) : q_len + min(token, kv_len - 1)));
    };
    const uint32_t lane = fresh_thread_index() % 32, own_bits = lane % 4 * kEach;
    int of_row[2], of_column[kVotes];
    LEVATTN_UNROLLED(r, 2) of_row[r] = number(PlaceType::kRowsAreQueries, place.row[r]);
    LEVATTN_UNROLLED(vote, kVotes) {
      const uint32_t quad_lane = (32 * vote + lane) / kEach, c = lane % kEach;
      of_column[vote] =
          number(!PlaceType::kRowsAreQueries, first + c / 2 * 8 + quad_lane * 2 + c % 2);
    }
#pragma unroll 1
    for (int bit = 1 << (31 - __clz(__ldg(&call.plan.rows[place.batch].scattered))); bit;
         bit >>= 1) {
      uint32_t set = 0;
      LEVATTN_UNROLLED(vote, kVotes) {
        const uint32_t votes = __ballot_sync(kAllLanes, of_column[vote] & bit);
        if (own_bits / 32 == vote) set = votes >> own_bits % 32;
      }
      LEVATTN_UNROLLED(r, 2) visible[r] &= of_row[r] & bit ? set : ~set;
    }
  }

  // For rows that are keys: asks each query whether it sees them. The lanes load 32 queries at a
  // time, and pass them round. The loops stay rolled, as what they hold would otherwise spill the
  // registers of every call.
  template <int kWidth>
  LEVATTN_INLINE void hide_unseen(uint32_t (&visible)[2], const Call& call, const KeyPlace& place,
                                  int first) const {
    const uint32_t q_len = call.shape.q_len;
    const auto test = [&](const int* bounds, auto hides) {
#pragma unroll 1
      for (int bit = 0; bit < kWidth / 4; bit += 8) {
        const uint32_t query = min(uint32_t(first + 4 * bit + lane_index()), q_len - 1);
        const int own = __ldg(bounds + (uint64_t{q_len} * uint32_t(place.batch) + query) * 2);
#pragma unroll 2
        for (int pair = 0; pair < 4; ++pair) LEVATTN_UNROLLED(c, 2) {
            const int bound = __shfl_sync(kAllLanes, own, fragment_column(c) + pair * 8);
            LEVATTN_UNROLLED(r, 2)
            if (hides(place.row[r], bound)) visible[r] &= ~(1u << c << (bit + 2 * pair));
          }
      }
    };
    test(&call.plan.q_spans->begin, [](int key, int begin) { return key < begin; });
    test(&call.plan.q_spans->end, [](int key, int end) { return key >= end; });
  }
};

}  // namespace levattn::cuda
