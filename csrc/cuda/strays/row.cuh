// The strays that the plan has set apart in one batch row. Their queries and keys are numbered in
// order, and a span holds such numbers.
#pragma once

#include "cuda/attention/mask.cuh"

namespace levattn::cuda::strays {

class Row {
 public:
  struct Query {
    int position;
    Span keys;
  };

  LEVATTN_INLINE Row(const Call& call, int batch)
      : call_(call), batch_(batch), counts_(call.plan.apart.counts[batch]) {}

  LEVATTN_INLINE int queries() const { return counts_.queries; }
  LEVATTN_INLINE int keys() const { return counts_.keys; }

  // Past the last one, these two give a position past the row's end.
  LEVATTN_INLINE Query query(int number) const {
    if (number >= queries()) return {call_.shape.q_len, {}};
    const Stray own = stray(number);
    return {own.position, {keys_before(own.begin), keys_before(own.end)}};
  }
  LEVATTN_INLINE int key_position(int number) const {
    if (number >= keys()) return call_.shape.kv_len;
    return stray(queries() + number).position;
  }

  // Which of some queries see any of some keys, and all that those see. A whole warp runs this.
  struct Meeting {
    Hull queries, keys;
  };
  LEVATTN_INLINE Meeting meeting(Span among, Span keys) const {
    Meeting found;
#pragma unroll 4
    for (int number = among.begin + lane_index(); number < among.end; number += 32) {
      const Span seen = query(number).keys;
      if (max(seen.begin, keys.begin) >= min(seen.end, keys.end)) continue;
      found.queries.add({number, number + 1});
      found.keys.add(seen);
    }
    found.queries.merge_lanes();
    found.keys.merge_lanes();
    return found;
  }

 private:
  LEVATTN_INLINE Stray stray(int index) const {
    const Shape& s = call_.shape;
    return call_.plan.apart.strays[int64_t{batch_} * Apart::room(s.q_len, s.kv_len) + index];
  }
  LEVATTN_INLINE int keys_before(int position) const {
    const Shape& s = call_.shape;
    const int64_t first_key = int64_t{batch_} * (s.q_len + s.kv_len) + s.q_len;
    return call_.plan.strays[first_key + position - 1] - queries();
  }

  const Call& call_;
  const int batch_;
  const Apart::Counts counts_;
};

}  // namespace levattn::cuda::strays
